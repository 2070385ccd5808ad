//! From linker names to the names people wrote.

use std::path::Path;

/// What GCC and LLVM append to the name of a function that they split, copied or renamed.
const CLONE_MARKS: [&str; 8] =
    [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", ".llvm.", ".localalias", ".__uniq."];

/// Stands first in a path where debug info does not name the crate, as it does in Rust itself.
const UNNAMED_CRATE: &str = "crate";

/// A linker name without its symbol version and its marks of compiler-made copies.
pub(super) fn original(name: &str) -> &str {
    let marks = CLONE_MARKS.iter().chain(&["@"]).filter_map(|mark| {
        // In a mangled Rust name `..` stands for `::`, as in `$LT$app..cold..Store$GT$`.
        let mut places = name.match_indices(mark).map(|(place, _)| place);
        places.find(|&place| place > 0 && !name[..place].ends_with('.'))
    });
    &name[..marks.min().unwrap_or(name.len())]
}

/// Demangles Rust (without the hash) and C++. Any other name comes back as it is.
pub(crate) fn demangle(name: &str) -> String {
    let name = original(name);
    if is_rust(name) {
        return format!("{:#}", rustc_demangle::demangle(name));
    }
    let cpp = || cpp_demangle::Symbol::new(name.as_bytes()).ok()?.demangle().ok();
    name.starts_with("_Z").then(cpp).flatten().unwrap_or_else(|| name.to_owned())
}

pub(super) fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

pub(super) fn is_rust(name: &str) -> bool {
    is_mangled(name) && rustc_demangle::try_demangle(name).is_ok()
}

/// The crate that a unit of debug info was compiled for.
pub(super) struct RustCrate {
    name: String,
    /// The path of `lib.rs` or `main.rs`.
    root: String,
}

impl RustCrate {
    /// `rustc` names a unit `src/lib.rs/@/my_nif.1a2b3c-cgu.0`, or by a bare hash if incremental.
    pub fn of_unit(unit_name: &str, directory: &str) -> Option<Self> {
        let (root, unit) = unit_name.split_once("/@/")?;
        let root = Path::new(directory).join(root).to_string_lossy().into_owned();
        let name = unit.split_once('.').map_or(UNNAMED_CRATE, |(name, _)| name);
        Some(Self { name: name.to_owned(), root })
    }
}

/// Puts the module of `file` before the name of a Rust function.
///
/// With `debug = "line-tables-only"` an inlined function has its bare name and nothing else. Its
/// file gives its module, though not an `impl` or an inline `mod` within that file.
pub(super) fn qualify(name: &str, file: Option<&str>, unit: Option<&RustCrate>) -> String {
    let name = name.split_once('<').map_or(name, |(name, _arguments)| name);
    match file.and_then(|file| module_of(file, unit)) {
        Some(module) => format!("{module}::{name}"),
        None => name.to_owned(),
    }
}

/// Names the crate in `path`, given the two names of a function from the same unit: the one that
/// [`qualify`] made, and the linker's.
pub(super) fn name_crate(path: &str, qualified: &str, linker_name: &str) -> Option<String> {
    let in_unnamed = |path: &str| path.split("::").next() == Some(UNNAMED_CRATE);
    let demangled = is_rust(linker_name).then(|| demangle(linker_name))?;
    let (name, _) = demangled.split_once("::").filter(|_| !demangled.starts_with('<'))?;
    (in_unnamed(path) && in_unnamed(qualified)).then(|| path.replacen(UNNAMED_CRATE, name, 1))
}

fn module_of(file: &str, unit: Option<&RustCrate>) -> Option<String> {
    let own = |unit: &RustCrate| {
        let (directory, _) = unit.root.rsplit_once('/')?;
        let inside = file.strip_prefix(directory)?.strip_prefix('/')?;
        Some((unit.name.clone(), if file == unit.root { "lib.rs" } else { inside }))
    };
    let (mut path, inside) = published(file).or_else(|| unit.and_then(own))?;
    let inside = inside.strip_suffix(".rs")?;
    for module in inside.split('/').filter(|&module| module != "mod" && inside != "lib") {
        if !module.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
            return None;
        }
        path = format!("{path}::{module}");
    }
    Some(path)
}

/// The crate of a file in the standard library or from a registry, and the path below its `src`.
fn published(file: &str) -> Option<(String, &str)> {
    let (package, inside) = file.rsplit_once("/src/")?;
    let (parent, package) = package.rsplit_once('/')?;
    let name = if parent.ends_with("/library") && parent.contains("/rust") {
        package
    } else if parent.contains("/registry/src/") || parent == "/rust/deps" {
        package.split_once('.')?.0.rsplit_once('-')?.0
    } else {
        return None;
    };
    Some((name.replace('-', "_"), inside))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_what_it_knows_and_keeps_the_rest() {
        for (linker, shown) in [
            ("_ZN6my_nif10store_cell17h0123456789abcdefE", "my_nif::store_cell"),
            ("_ZN6my_nif4walk17h0123456789abcdefE.llvm.123", "my_nif::walk"),
            ("_ZN20$LT$a..cold..Map$GT$3get17h0123456789abcdefE", "<a::cold::Map>::get"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("_ZN4lean2ir11interpreter4callEi.cold", "lean::ir::interpreter::call(int)"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("parse.isra.0", "parse"),
            ("l_List_map___redArg", "l_List_map___redArg"),
            ("i", "i"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(demangle(linker), shown);
        }
    }

    #[test]
    fn an_inlined_function_gets_the_module_of_its_file() {
        let unit = RustCrate::of_unit("src/lib.rs/@/my_nif.1a2b-cgu.0", "/app");
        for (file, shown) in [
            ("/app/src/lib.rs", "my_nif::put"),
            ("/app/src/store/mod.rs", "my_nif::store::put"),
            ("/app/src/store/cell.rs", "my_nif::store::cell::put"),
            ("/rustc/5980/library/core/src/ptr/mod.rs", "core::ptr::put"),
            ("/h/.cargo/registry/src/index-1/my-dep-0.3.1-rc.1/src/lib.rs", "my_dep::put"),
            ("/app/src/../generated.rs", "put"),
            ("/elsewhere/src/lib.rs", "put"),
        ] {
            assert_eq!(qualify("put<u32>", Some(file), unit.as_ref()), shown);
        }
    }
}
