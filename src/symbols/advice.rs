//! Says why names or lines are missing, and how to get them: one line for each cause.

use std::path::Path;

use super::debug_map::DebugMap;
use super::lookup::Lookup;
use super::object_file::ObjectFile;
use crate::report::{Missing, SymbolGap, is_plugin};

/// Libraries below these belong to the operating system, and nobody expects lines from them.
const SYSTEM_DIRS: [&str; 9] = [
    "/lib",
    "/lib64",
    "/bin",
    "/sbin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/bin",
    "/usr/sbin",
    "/System",
];
/// How many modules one line names.
const MAX_NAMED: usize = 6;

/// What is missing, and why, with the fix. Modules with the same two share a line.
type Gap = (&'static str, String);

pub(super) fn missing<'a>(lookups: impl Iterator<Item = &'a Lookup>) -> Vec<Missing> {
    let mut groups: Vec<SymbolGap> = Vec::new();
    for lookup in lookups {
        let gap = obstacle(lookup).map(|gap| (gap, false)).or_else(|| absence(lookup));
        let Some(((what, why), refused_file)) = gap else { continue };
        let name = lookup.files.module.name();
        match groups.iter_mut().find(|group| group.what == what && group.why == why) {
            Some(group) if group.modules.len() == MAX_NAMED => group.more_modules += 1,
            Some(group) => group.modules.push(name),
            None => {
                let (what, modules) = (what.into(), vec![name]);
                groups.push(SymbolGap { what, modules, more_modules: 0, why, refused_file });
            }
        }
    }
    groups.into_iter().map(Missing::Symbols).collect()
}

/// Why debug info that was found gave less than it holds.
pub(super) fn obstacle(lookup: &Lookup) -> Option<Gap> {
    let shortfall = lookup.shortfall.borrow();
    let info = lookup.debug_info.get().and_then(Option::as_ref);
    let map = lookup.files.debug_map_if_read();
    let in_objects = map.into_iter().flat_map(DebugMap::opened).map(|object| &object.debug_info);
    let damage = info.into_iter().chain(in_objects).find_map(|info| info.damage.get());
    if shortfall.time {
        let why = "reading them would have kept the process waiting; `lastgasp show` adds them";
        Some(("some lines", why.into()))
    } else if let Some(reason) = shortfall.unreadable {
        Some(("lines", format!("the debug info was not read, because {reason}")))
    } else if let Some(why) = map.and_then(|map| map.obstacle.get()) {
        Some(("some lines", why.clone()))
    } else if let Some(error) = damage {
        Some(("some lines", format!("the debug info is damaged ({error})")))
    } else {
        let lost = info.and_then(|info| info.lost_split_file.get());
        let path = lost.or(shortfall.shared_file.as_ref())?;
        let why = "is absent or from another build; pass its directory to `--symbols`";
        Some(("inlined calls", format!("{} {why}", path.display())))
    }
}

/// The last file that was turned down, or else the server that failed.
pub(super) fn refusal(lookup: &Lookup, is_system: bool) -> Option<String> {
    refused_file(lookup, is_system).or_else(|| lookup.files.download_error.get().cloned())
}

fn refused_file(lookup: &Lookup, is_system: bool) -> Option<String> {
    let (files, refused) = (&lookup.files, lookup.files.refused.borrow());
    // On another machine every system library differs, which is not worth a line each.
    let last = refused.iter().rfind(|(path, _)| !is_system || *path != files.module.path);
    last.map(|(path, why)| format!("{} was not used, because {why}", path.display()))
}

/// Why a module has no debug info, and whether that is because a file was turned down.
fn absence(lookup: &Lookup) -> Option<(Gap, bool)> {
    let (files, shortfall) = (&lookup.files, lookup.shortfall.borrow());
    if !shortfall.names && !shortfall.lines {
        return None;
    }
    let (module, binary) = (&files.module, files.binary());
    let is_rust = binary.is_some_and(ObjectFile::is_rust);
    let is_system = !is_rust && SYSTEM_DIRS.iter().any(|dir| module.path.starts_with(dir));
    // Stubs and the kernel's own code (the vDSO) have no names to find.
    let is_complete = files.has_debug_info() && !shortfall.lines;
    if is_complete || binary.is_none() && is_vdso(&module.path) {
        return None;
    }
    // Its frames are folded, and how it was built is not the user's to mend.
    let is_ours = module.path.file_name().is_some_and(|name| is_plugin(&name.to_string_lossy()));
    let what = if shortfall.names { "names and lines" } else { "lines" };
    let why = if let Some(refusal) = refusal(lookup, is_system) {
        refusal
    } else if (is_system && !shortfall.names) || is_ours {
        return None;
    } else if let Err(reason) = files.embedded() {
        reason.into()
    } else if is_system && is_apples(&module.path) {
        "Apple's libraries have no file to read; pass copies from that release of macOS to `--symbols`"
            .into()
    } else if is_system {
        "install the system's debug packages, or set DEBUGINFOD_URLS, then run `lastgasp show`"
            .into()
    } else if binary.is_none() && module.build_id.is_empty() {
        "no build id proves which file was loaded; link with `-Wl,--build-id`".into()
    } else if binary.is_none() {
        "the file was not found; pass a directory with a copy to `lastgasp show --symbols`".into()
    } else {
        let fix = match binary {
            Some(object) if object.is_mach_o => {
                "build with `-g` or Cargo's `debug = \"line-tables-only\"`, and either do not strip \
                 or keep the dSYM beside it"
            }
            _ if is_rust => {
                "set `debug = \"line-tables-only\"` and no `strip` under [profile.release]"
            }
            _ => "build with `-g` and do not strip",
        };
        format!("no debug info; {fix}, or pass its debug file to `lastgasp show --symbols`")
    };
    Some(((what, why), refused_file(lookup, is_system).is_some()))
}

fn is_apples(system_library: &Path) -> bool {
    system_library.starts_with("/System")
        || system_library.ends_with("dyld")
        || system_library.extension().is_some_and(|it| it == "dylib")
}

fn is_vdso(path: &Path) -> bool {
    let name = path.to_string_lossy();
    ["[vdso]", "linux-vdso", "linux-gate"].iter().any(|prefix| name.starts_with(prefix))
}
