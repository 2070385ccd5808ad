//! Settles whether memory ran out, and ties the limit that was captured to that cause.

use crate::report::{Bytes, Kind, Report, Rung};

pub(crate) const RUST_FAILURE: &str = "an allocation failed";
/// From `abort`, the function that gave up is within this many frames.
pub(crate) const DEEPEST: usize = 20;

pub(crate) fn is_rust_error_handler(function: &str) -> bool {
    matches!(function, "alloc::alloc::handle_alloc_error" | "std::alloc::rust_oom")
}

/// The reporter would have seen this. The signal handler has no names to go by.
pub(super) fn find_failure_in_raw_record(report: &mut Report) {
    let frames = report.crashed_thread().into_iter().flat_map(|thread| &thread.frames);
    let mut proved = frames.take_while(|frame| !frame.guess).filter(|it| !it.inlined).take(DEEPEST);
    if (report.kind, report.written_by) == (Kind::Abort, Rung::Handler)
        && proved.any(|frame| frame.function.as_deref().is_some_and(is_rust_error_handler))
    {
        (report.kind, report.message) = (Kind::OutOfMemory, RUST_FAILURE.to_owned());
    }
}

/// A host may be the one to say that memory ran out, so this runs after the hosts.
pub(super) fn name_limit(report: &mut Report) {
    match (report.kind, &report.memory.limit) {
        (Kind::OutOfMemory, Some(limit)) if !report.message.contains(&limit.name) => {
            report.message += &format!(" ({} allows {})", limit.name, Bytes(limit.bytes));
        }
        (Kind::OutOfMemory | Kind::MemoryPressure | Kind::Snapshot, _) => {}
        _ => report.memory.limit = None,
    }
}
