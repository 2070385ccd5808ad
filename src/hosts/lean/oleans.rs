//! The imported `.olean` files that could explain a fault. Lean maps them and trusts what they hold.

use super::name::Part;
use super::objects::{Object, words};
use super::runtime::is_toolchain_module;
use crate::process::{Mapping, Memory, Process};
use crate::report::Fact;

/// The size of `olean_header` in library/module.cpp (4.33). It ends with the address to map the file at.
const HEADER_WORDS: usize = 11;
const LARGEST_FILE: u64 = 1 << 32;
const MOST_IMPORTS: u64 = 256;
const MOST_COMPARED: usize = 2000;

/// `cut_olean`, or else `stale_olean` and the `newer_olean` that it imports, or nothing.
pub(super) fn suspects(process: &Process<'_>) -> Vec<Fact> {
    let memory = process.memory;
    let files: Vec<_> = process.mappings.iter().filter(|mapping| is_olean(mapping)).collect();
    let fact = |name, file: &Mapping| Fact::new(name, file.name.to_string_lossy());
    if let Some(file) = files.iter().find(|file| is_cut(memory, file)) {
        return vec![fact("cut_olean", file)];
    }
    // The dates of the toolchain's files and of a dependency's are those of their download.
    let is_built_here = |file: &&Mapping| {
        !is_toolchain_module(&file.name)
            && !file.name.to_string_lossy().contains("/.lake/packages/")
            && file.name.extension().is_some_and(|extension| extension == "olean")
    };
    let own: Vec<_> = files.into_iter().filter(is_built_here).take(MOST_COMPARED).collect();
    let written = |file: &Mapping| file.name.metadata().and_then(|it| it.modified()).ok();
    let stale = own.iter().find_map(|file| {
        let date = written(file)?;
        let newer = imports(memory, file)?.into_iter().find_map(|import| {
            let ends_so = |it: &&&Mapping| {
                it.name.as_os_str().as_encoded_bytes().ends_with(import.as_bytes())
            };
            let shortest = own.iter().filter(ends_so).min_by_key(|it| it.name.as_os_str().len());
            shortest.filter(|it| written(it) > Some(date))
        })?;
        Some(vec![fact("stale_olean", file), fact("newer_olean", newer)])
    });
    stale.unwrap_or_default()
}

fn is_olean(mapping: &Mapping) -> bool {
    let name = mapping.name.file_name().unwrap_or_default().to_string_lossy();
    let endings = [".olean", ".olean.server", ".olean.private", ".ir"];
    mapping.file_offset == 0 && mapping.readable && endings.iter().any(|end| name.ends_with(end))
}

/// The address of the file's root object, which follows the header, or a size after the header.
/// `None` for a format that keeps it elsewhere.
fn root(memory: &dyn Memory, file: &Mapping) -> Option<u64> {
    let start = file.range.start;
    let words = words(memory, start, (HEADER_WORDS as u64 + 2) * 8);
    let (header, after) = words.split_at_checked(HEADER_WORDS)?;
    (header[0].to_le_bytes().starts_with(b"olean") && header.last() == Some(&start.0))
        .then_some(())?;
    after.iter().copied().find(|word| word.checked_sub(start.0).is_some_and(|at| at < LARGEST_FILE))
}

/// The root is written last. Past a file's end, the rest of its last page reads as zeros.
fn is_cut(memory: &dyn Memory, file: &Mapping) -> bool {
    let is_gone = |root| Object::new(memory, root).shape().is_none_or(|shape| shape == (0, 0));
    root(memory, file).is_some_and(is_gone)
}

/// How the paths of the modules that `file` imports end. `ModuleData` starts with an array of `Import`.
fn imports(memory: &dyn Memory, file: &Mapping) -> Option<Vec<String>> {
    let imports = Object::new(memory, root(memory, file)?).field(0)?;
    let paths = (0..imports.length()?.min(MOST_IMPORTS)).filter_map(|index| {
        let parts =
            imports.element(index)?.field(0)?.name()?.0.into_iter().map(|part| match part {
                Part::Text(text) => Some(format!("/{text}")),
                Part::Number(_) => None,
            });
        Some(parts.collect::<Option<String>>()? + ".olean")
    });
    Some(paths.collect())
}
