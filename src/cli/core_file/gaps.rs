//! What a core file and the files at hand could not give, and why.

use std::path::Path;

use super::memory::Restored;
use super::modules::Finder;
use crate::analysis::Evidence;
use crate::process::{self, Module};
use crate::report::Bytes;

const SUPPLY: &str = "pass a directory with a copy to `--symbols`";
/// How many files one line names.
const MOST_NAMED: usize = 4;

/// `damage` is the error that ended a compressed core early.
pub(super) fn all(
    finder: &Finder<'_>,
    memory: &Restored<'_>,
    modules: &[Module],
    evidence: &Evidence,
    damage: Option<String>,
) -> Vec<String> {
    let Finder { core, symbols, path } = *finder;
    let mut gaps = Vec::new();
    if core.size < core.whole_size {
        let cause = damage.map_or(
            "as by `ulimit -c`, systemd's ExternalSizeMax or a full disk".into(),
            |error| format!("where its compression breaks off ({error})"),
        );
        let (size, whole) = (Bytes(core.size), Bytes(core.whole_size));
        gaps.push(format!("some memory: the core file is cut off at {size} of {whole}, {cause}"));
    } else if let Some(error) = damage {
        gaps.push(format!("a proof that the core is whole: its compression is damaged ({error})"));
    }
    let is_left_out = |file: &process::Mapping| {
        let is_dumped = core.segment_at(file.range.start).is_some_and(|it| it.dumped > 0);
        !is_dumped && file.name.as_os_str() == "/memfd:vmem (deleted)"
    };
    if core.notes.files.iter().any(is_left_out) {
        gaps.push("the JIT's code: coredump_filter left shared memory out; set its bit 1".into());
    }
    if core.notes.files.is_empty() && modules.iter().all(|it| it.mapped_file.is_none()) {
        gaps.push(format!("the libraries: only the program's file leads to them; {SUPPLY}"));
    }

    let frames = evidence.stacks.values().flat_map(|stack| &stack.frames);
    let is_used = |module: &&Module| {
        module.path != Path::new("[vdso]")
            && frames.clone().any(|frame| module.range().contains(&frame.code_address()))
    };
    let (found, lost): (Vec<&Module>, Vec<_>) =
        modules.iter().filter(is_used).partition(|it| symbols.binary(it).is_some());
    let (other, absent): (Vec<_>, Vec<_>) = lost.into_iter().partition(|it| it.path.is_file());
    let unproved = found.into_iter().filter(|it| !finder.has_header(it.base));
    let lean_files = memory.lean_files.borrow();
    let changed = |file: &Path| file.metadata().and_then(|it| it.modified()).ok();
    let lean_absent = lean_files.iter().filter(|(_, copy)| copy.is_none()).map(|(it, _)| &**it);
    let lean_newer = lean_files.values().flatten().filter(|it| changed(it) > changed(path));
    let rows: [(&str, Vec<&Path>, String); 5] = [
        (
            "the code and symbols of",
            absent.iter().map(|it| &*it.path).collect(),
            format!("not found on this machine; {SUPPLY}"),
        ),
        (
            "the code and symbols of",
            other.iter().map(|it| &*it.path).collect(),
            format!("the file here is another build than was loaded; {SUPPLY}"),
        ),
        (
            "a check of",
            unproved.filter_map(|it| it.mapped_file.as_deref()).collect(),
            "the core lacks the build id, so the names are wrong if this is another build".into(),
        ),
        (
            "the Lean names in",
            lean_absent.collect(),
            format!("not found on this machine; {SUPPLY}"),
        ),
        (
            "a check of",
            lean_newer.map(|it| &**it).collect(),
            "newer than the core, so the Lean names are wrong if it was rebuilt".into(),
        ),
    ];
    for (what, files, why) in rows.into_iter().filter(|(_, files, _)| !files.is_empty()) {
        let named = files.iter().take(MOST_NAMED).map(|file| file.display().to_string());
        let more = (files.len() > MOST_NAMED).then(|| format!("{} more", files.len() - MOST_NAMED));
        gaps.push(format!("{what} {}: {why}", named.chain(more).collect::<Vec<_>>().join(", ")));
    }
    gaps
}
