//! Exits that are deaths: a host's fatal error, or its signal handler giving up.

use std::sync::atomic::Ordering::SeqCst;

use crate::handler::incident::{Incident, Trigger};
use crate::handler::stage0::{self, Turn};
use crate::handler::{cpu, dispositions, os, pressure, signals};
use crate::hosts::FATAL_EXITS;
use crate::report::Kind;
use crate::sys::loaded;

/// A host's fatal function is within this many frames of `exit`, and so is its signal handler's caller.
const DEEPEST: usize = 64;
const FATAL_ERROR: &[u8] = b"the host exited after a fatal error";

pub(super) fn install() {
    // SAFETY: our library is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

extern "C" fn at_exit() {
    if dispositions::OWNER.load(SeqCst) != os::process_id() {
        return;
    }
    stage0::wait_if_dying();
    pressure::withdraw_at_exit();
    let mut hosts = FATAL_EXITS.iter();
    let is_host_dying = hosts.any(|host| {
        let callers: Vec<_> =
            host.callers.iter().filter_map(|name| loaded::exported(name)).collect();
        !callers.is_empty() && (host.deadly)() && is_called_from(&callers)
    });
    if is_host_dying || is_inside_host_handler() {
        report(Kind::Abort, FATAL_ERROR);
    }
}

/// Stands in for `_exit`. Children of `vfork` and signal handlers come here, so it is quick to leave.
pub(crate) extern "C" fn host_exit_now(status: i32) -> ! {
    if dispositions::OWNER.load(SeqCst) == os::process_id() {
        stage0::wait_if_dying();
        pressure::withdraw_at_exit();
        if is_inside_host_handler() {
            report(Kind::Abort, FATAL_ERROR);
        }
    }
    os::exit(status)
}

fn is_inside_host_handler() -> bool {
    signals::OPEN_OFFERS.load(SeqCst) > 0
        && is_called_from(&[signals::offer_to_host as *const () as usize])
}

/// The C runtime's unwinder is used because it knows libraries that were loaded after `init`.
fn is_called_from(functions: &[usize]) -> bool {
    let (mut found, mut depth) = (false, 0);
    // SAFETY: on this platform the unwinder needs no outside lock, and no symbol is resolved.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            (found, depth) = (functions.contains(&loaded::function_of(frame)), depth + 1);
            !found && depth < DEEPEST
        });
    }
    found
}

/// Reports a death that no signal will tell of. The host then goes on to its end.
#[inline(never)]
pub(crate) fn report(kind: Kind, message: &[u8]) {
    let registers = cpu::current_registers();
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut Incident, _: &_| {
            incident.kind = kind;
            incident.message.push(message);
        };
        turn.report(Trigger::Exit, &registers, describe, |_| {});
        stage0::stand_down(turn);
    }
}
