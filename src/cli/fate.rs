//! What became of the process that a report is about.

use serde::Serialize;

use crate::report::{KillCounter, Kind, Report};

#[derive(Clone, Copy, PartialEq, Serialize)]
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
#[cfg_attr(not(backend), allow(dead_code))]
fn after_pressure(report: &Report) -> State {
    let counters = &report.memory.kill_counters;
    match counters.iter().find_map(|counter| Some((counter, has_risen(report, counter)?))) {
        Some((_, false)) => State::Ended,
        Some((counter, true)) if counter.file != "/proc/vmstat" => State::Killed,
        None if !counters.is_empty() => State::Unknown,
        _ => State::ProbablyKilled,
    }
}

/// `None` if the counter is not there any more: after a reboot, or in a new cgroup of the same name.
#[cfg(backend = "linux")]
fn has_risen(report: &Report, then: &KillCounter) -> Option<bool> {
    use crate::handler::kernel_files::FixedPath;

    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    report.process.instance.as_ref()?.strip_prefix(boot.trim())?;
    // The path comes from a file that anyone may have written.
    let is_counter = ["/memory.events", "/memory.oom_control", "/proc/vmstat"]
        .iter()
        .any(|it| then.file.ends_with(it));
    (is_counter && std::fs::metadata(&then.file).ok()?.is_file()).then_some(())?;
    let now = crate::handler::limits::kill_counter(&FixedPath::new(&then.file))?;
    (now.inode == then.inode).then_some(now.kills > then.kills)
}

#[cfg(not(backend = "linux"))]
fn has_risen(_: &Report, _: &KillCounter) -> Option<bool> {
    None
}
