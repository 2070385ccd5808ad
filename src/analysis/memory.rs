//! Decides whether memory ran out, and keeps the captured limit only where it is relevant.

use crate::report::{Bytes, Kind, Report, WrittenBy};

pub(crate) const RUST_FAILURE: &str = "an allocation failed";
/// From `abort`, the function that gave up is within this many frames.
pub(crate) const DEEPEST: usize = 20;

pub(crate) fn is_rust_error_handler(function: &str) -> bool {
    matches!(function, "alloc::alloc::handle_alloc_error" | "std::alloc::rust_oom")
}

/// Recognises a failed allocation in the handler's report. The handler could not, having no function names.
pub(super) fn find_failure_in_raw_record(report: &mut Report) {
    let frames = report.crashed_thread().into_iter().flat_map(|thread| &thread.frames);
    let mut proved = frames.take_while(|frame| !frame.guess).filter(|it| !it.inlined).take(DEEPEST);
    if (report.kind, report.written_by) == (Kind::Abort, WrittenBy::Handler)
        && proved.any(|frame| frame.function.as_deref().is_some_and(is_rust_error_handler))
    {
        (report.kind, report.message) = (Kind::OutOfMemory, RUST_FAILURE.to_owned());
    }
}

/// Adds the limit to an out-of-memory message, or drops it from a report of another kind.
/// It runs after the hosts, since they may change the kind.
pub(super) fn name_limit(report: &mut Report) {
    match (report.kind, &report.memory.limit) {
        (Kind::OutOfMemory, Some(limit)) if !report.message.contains(&limit.name) => {
            report.message += &format!(" ({} allows {})", limit.name, Bytes(limit.bytes));
        }
        (Kind::OutOfMemory | Kind::MemoryPressure | Kind::Snapshot, _) => {}
        _ => report.memory.limit = None,
    }
}
