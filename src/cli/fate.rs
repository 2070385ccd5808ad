//! What became of the process that a report is about.

use serde::Serialize;

use crate::report::{Kind, Report};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(not(backend), allow(dead_code))]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Crashed,
    Running,
    /// It is gone, and the kernel has killed for memory in its cgroup since the report.
    Killed,
    /// It is gone, and the kernel has killed for memory somewhere on the machine.
    #[serde(rename = "killed")]
    ProbablyKilled,
    /// It is gone, and not for lack of memory.
    Ended,
    Unknown,
}

#[cfg_attr(not(backend), allow(unused_variables))]
pub(super) fn of(report: &Report) -> State {
    if !matches!(report.kind, Kind::MemoryPressure | Kind::Snapshot | Kind::Hang) {
        return State::Crashed;
    }
    #[cfg(backend)]
    match (crate::reporter::process_instance(report.process.id), &report.process.instance) {
        // A raw record may have no instance, so another process may have its id by now.
        (Some(_), None) => {}
        (Some(now), Some(then)) if now == *then => return State::Running,
        _ if report.kind == Kind::MemoryPressure => return after_pressure(report),
        _ => return State::Ended,
    }
    State::Unknown
}

/// A report that stands proves no kill: SIGTERM with no handler cannot withdraw it either.
#[cfg(backend)]
fn after_pressure(report: &Report) -> State {
    let counters = &report.memory.kill_counters;
    match crate::reporter::kills_since(report.process.instance.as_deref(), counters) {
        Some((_, false)) => State::Ended,
        Some((counter, true)) if counter.file != "/proc/vmstat" => State::Killed,
        None if !counters.is_empty() => State::Unknown,
        _ => State::ProbablyKilled,
    }
}
