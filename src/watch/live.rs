//! A report of a process that lives on.

use crate::handler::cpu;
use crate::handler::incident::{Incident, PathText, Trigger};
use crate::handler::turn::Turn;
use crate::report::Kind;

pub(crate) struct Request<'a> {
    pub kind: Kind,
    pub message: &'a [u8],
    /// The thread to mark as crashed; by default the calling one, and for 0 the busiest.
    pub thread: Option<u64>,
    /// Whether standard error is told.
    pub announce: bool,
}

/// Returns the report's directory, or why there is none. It allocates nothing in this process.
#[inline(never)]
pub(crate) fn report(turn: Turn, request: &Request<'_>) -> Result<PathText, &'static str> {
    let registers = cpu::current_registers();
    let mut outcome = Err("the reporting thread faulted");
    let describe = |incident: &mut Incident, _: &_| {
        (incident.kind, incident.announce) = (request.kind, request.announce);
        incident.marked_thread = request.thread.unwrap_or(incident.thread);
        incident.message.push(request.message);
    };
    turn.report(Trigger::Live, &registers, describe, |dir| {
        outcome = dir.copied().map_err(|failure| failure.reason())
    });
    turn.give_back();
    outcome
}
