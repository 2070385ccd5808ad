//! The reporter's side of the search for a stuck thread.

use super::Target;
use crate::analysis::Subject;
use crate::handler::cause::Fault;
use crate::handler::incident::{Incident, Trigger};
use crate::process::Memory;
use crate::report::{Kind, Report};

/// Whether another process sent the signal, and to no thread in particular.
pub(crate) fn is_for_the_process(fault: &Fault) -> bool {
    /// Linux 6.1, include/uapi/asm-generic/siginfo.h. The others are a fault, or aim at one thread.
    const SI_USER_OR_QUEUE: [i32; 2] = [0, -1];
    fault.signal != 0 && !fault.raised && SI_USER_OR_QUEUE.contains(&fault.code)
}

/// The process is stopped.
pub(super) fn subject(incident: &Incident, memory: &dyn Memory) -> Subject {
    let was_sent = is_for_the_process(&incident.fault);
    match incident.kind {
        Kind::Hang => {
            let [overdue, waiting] = [true, false].map(|it| hung_threads(incident, memory, it));
            Subject::Hung { overdue, waiting }
        }
        Kind::Snapshot if !incident.announce => Subject::Asker,
        Kind::Snapshot => Subject::Stuck,
        _ if was_sent && incident.trigger != Trigger::Live => Subject::Stuck,
        _ => Subject::Crashed,
    }
}

/// Whether the calls of a hang all ended while the reporter started. Their threads would show other work.
pub(super) fn has_ended(incident: &Incident, memory: &dyn Memory) -> bool {
    incident.kind == Kind::Hang && hung_threads(incident, memory, true).is_empty()
}

fn hung_threads(incident: &Incident, memory: &dyn Memory, is_overdue: bool) -> Vec<u64> {
    let suspects = incident.suspects.iter().flatten();
    let still = suspects.filter(|it| it.is_overdue == is_overdue && it.call.goes_on(memory));
    still.map(|suspect| suspect.thread.into()).collect()
}

/// Has the dump mark the thread that the analysis chose, and says what the awaited descriptors are.
pub(super) fn adopt(facts: &mut Report, incident: &mut Incident, target: &Target) {
    incident.marked_thread = facts.crashed_thread().map_or(incident.marked_thread, |it| it.id);
    let waits = facts.stuck.iter_mut().flat_map(|it| it.chain.iter_mut().chain(&mut it.others));
    for wait in waits {
        wait.file_type =
            wait.descriptor.and_then(|number| target.file_type(number)).map(Into::into);
    }
}
