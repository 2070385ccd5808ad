//! Exits that are deaths: a host's fatal error, or its signal handler giving up.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::handler::incident::{Incident, Trigger};
use crate::handler::stage0::{self, Turn};
use crate::handler::{cpu, dispositions, os, pressure, signals};
use crate::hosts::LEAN_INTERNAL_PANIC;
use crate::report::Kind;
use crate::sys::loaded;

/// A host's fatal function is within this many frames of `exit`, and so is its signal handler's caller.
const DEEPEST: usize = 64;
const FATAL_ERROR: &[u8] = b"the host exited after a fatal error";

/// Where Lean's library has its fatal function, or 0.
static LEAN_PANIC: AtomicUsize = AtomicUsize::new(0);

/// The C library's `exit`, once ours stands in for it.
pub(crate) static REAL_EXIT: AtomicUsize = AtomicUsize::new(0);

pub(super) fn install() {
    unsafe extern "C" {
        fn __cxa_atexit(hook: extern "C" fn(usize, i32), argument: usize, library: usize) -> i32;
    }
    LEAN_PANIC.store(loaded::exported(LEAN_INTERNAL_PANIC).unwrap_or(0), SeqCst);
    // `atexit` ties the hook to our library. In a preloaded one it then runs from a destructor that
    // has no unwind table, and cannot see who called `exit`.
    // SAFETY: our library is never unloaded.
    unsafe { __cxa_atexit(at_exit, 0, 0) };
}

/// Only glibc passes the status.
extern "C" fn at_exit(_: usize, status: i32) {
    if dispositions::OWNER.load(SeqCst) != os::process_id() {
        return;
    }
    stage0::wait_if_dying();
    pressure::withdraw_at_exit();
    // Lean's panic exits with 1. Any other exit is spared the walk of its stack.
    let may_be_lean = status == 1 || !cfg!(target_env = "gnu");
    if (may_be_lean && is_lean_panicking()) || is_inside_host_handler() {
        report(Kind::Abort, FATAL_ERROR);
    }
}

/// Stands in for `exit`. Only one thread runs [`at_exit`], and a second would end the process under it.
#[cfg(backend = "linux")]
pub(crate) unsafe extern "C-unwind" fn host_exit(status: i32) {
    if dispositions::OWNER.load(SeqCst) == os::process_id() {
        stage0::wait_if_dying();
        if is_inside_host_handler() {
            report(Kind::Abort, FATAL_ERROR);
        }
    }
    type Exit = crate::handler::host_fn!((i32));
    // SAFETY: the real function was stored before we stood in for it.
    unsafe { std::mem::transmute::<usize, Exit>(REAL_EXIT.load(SeqCst))(status) }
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

/// The heap may be full, so this allocates nothing.
fn is_lean_panicking() -> bool {
    let (exported, mut callee) = (LEAN_PANIC.load(SeqCst), 0);
    any_caller(|function| {
        let exits = [libc::exit as *const () as usize, REAL_EXIT.load(SeqCst)];
        let calls_exit = callee != 0 && exits.contains(&callee);
        callee = function;
        match exported {
            // A compiled Lean program exports nothing.
            0 => {
                calls_exit
                    && loaded::is_named_in_executable(function, LEAN_INTERNAL_PANIC) == Some(true)
            }
            _ => function == exported,
        }
    })
}

fn is_inside_host_handler() -> bool {
    signals::OPEN_OFFERS.load(SeqCst) > 0
        && any_caller(|function| function == signals::offer_to_host as *const () as usize)
}

/// The C runtime's unwinder is used because it knows libraries that were loaded after `init`.
fn any_caller(mut test: impl FnMut(usize) -> bool) -> bool {
    let (mut found, mut depth) = (false, 0);
    // SAFETY: on this platform the unwinder needs no outside lock, and no symbol is resolved.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            (found, depth) = (test(loaded::function_of(frame)), depth + 1);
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
