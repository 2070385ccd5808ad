//! Ties the limit that was captured to the cause that was settled on.

use crate::report::{Bytes, Kind, Report};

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
