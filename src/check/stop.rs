//! Ends the process with a report of what a check found.

use std::fmt;

use libc::SIGABRT;

use super::origin::Origin;
use super::stacks;
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::handler::cause::Fault;
use crate::handler::incident::{CHECK_NOTES, Incident, RelatedStack, Trigger};
use crate::handler::turn::Turn;
use crate::handler::{cpu, os};

/// Reports the calling thread, and ends the process by SIGABRT. `related` has up to three stacks, each
/// with its role, such as `allocated`; one that is not known is left out.
#[cold]
#[inline(never)]
pub(crate) fn stop(kind: Kind, message: fmt::Arguments<'_>, related: &[(&str, Origin)]) -> ! {
    let registers = cpu::current_registers();
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut Incident, _: &_| {
            let (code, detail) = (libc::SI_TKILL, incident.pid as i32);
            incident.fault =
                Fault { signal: SIGABRT, code, raised: true, detail, ..Fault::default() };
            describe(incident, kind, message, related);
        };
        turn.report(Trigger::Signal, &registers, describe, |_| {});
        turn.finish_dying();
    }
    // Not `abort`: a handler of the host's might carry on.
    os::set_default_action(SIGABRT);
    os::mask_signals(libc::SIG_UNBLOCK, os::bit(SIGABRT));
    os::signal_thread(os::process_id(), os::thread_id(), SIGABRT).ok();
    os::exit(128 + SIGABRT)
}

/// It is safe in a signal handler.
pub(super) fn describe(
    incident: &mut Incident,
    kind: Kind,
    message: fmt::Arguments<'_>,
    related: &[(&str, Origin)],
) {
    (incident.kind, incident.message) = (kind, Text::formatted(message));
    let known = related.iter().filter(|(_, origin)| origin.thread != 0);
    for (slot, (role, origin)) in incident.related.iter_mut().zip(known) {
        *slot = RelatedStack {
            role: Text::of(role.as_bytes()),
            thread: origin.thread.into(),
            erlang_process: origin.erlang_process,
            frames: stacks::frames(origin.stack),
        };
    }
}

/// Has every later report say what the checks lack, and why. The first four distinct notes are kept.
#[cold]
pub(crate) fn note(text: &'static str) {
    for slot in &CHECK_NOTES {
        slot.set(text);
        if slot.get().is_none_or(|kept| *kept == text) {
            return;
        }
    }
}
