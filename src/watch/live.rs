//! A report of a process that lives on.

use crate::handler::cpu;
use crate::handler::incident::{Incident, PathText, Trigger};
use crate::handler::turn::Turn;
use crate::report::Kind;

/// Returns the report's directory, or why there is none. It allocates nothing in this process.
/// A snapshot by signal marks the stuck or busiest thread and tells standard error, since it has no caller.
#[inline(never)]
pub(crate) fn report(
    turn: Turn,
    reason: &[u8],
    is_by_signal: bool,
) -> Result<PathText, &'static str> {
    let registers = cpu::current_registers();
    let mut outcome = Err("the reporting thread faulted");
    let describe = |incident: &mut Incident, _: &_| {
        (incident.kind, incident.announce) = (Kind::Snapshot, is_by_signal);
        incident.marked_thread = if is_by_signal { 0 } else { incident.thread };
        incident.message.push(reason);
    };
    turn.report(Trigger::Live, &registers, describe, |dir| {
        outcome = dir.copied().map_err(|failure| failure.reason())
    });
    turn.give_back();
    outcome
}
