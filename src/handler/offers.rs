//! Calls of the host's own signal handlers. Each may recover, or end the process, or never return.
//!
//! A handler may leave by `longjmp` or an exception, so these frames hold nothing to drop, and an offer
//! that looks open is only believed once its frame is found on the thread's stack.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use libc::siginfo_t;

use super::dispositions::{self, Disposition};
use super::machine::Context;
use super::turn::Turn;
use super::walk::{self, Reach};
use super::{cpu, guard};
use crate::base::{Address, Registers};

/// How many offers have not returned. While there are none, no `exit` is a death by signal.
static OPEN: AtomicUsize = AtomicUsize::new(0);

pub(super) fn make(host: Disposition, signal: i32, info: *mut siginfo_t, context: *mut Context) {
    if host.is_one_shot() {
        dispositions::spend(signal);
    }
    OPEN.fetch_add(1, SeqCst);
    // SAFETY: the host installed this handler. One that takes a single argument ignores the others.
    unsafe { cpu::call_handler(signal, info.cast(), context.cast(), host.handler()) };
    OPEN.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1)).ok();
    dispositions::reclaim(signal);
}

/// A child that the host's handler forks has not crashed.
pub(super) fn forget() {
    OPEN.store(0, SeqCst);
}

pub(super) fn any_open() -> bool {
    OPEN.load(SeqCst) > 0
}

/// Whether the calling thread, which has these registers, is inside a handler of the host's.
pub(super) fn is_inside(registers: &Registers) -> bool {
    any_open() && Turn::ask(|_| innermost(registers).is_some())
}

/// The stack pointer of the innermost offer on a stack. Must run inside [`Turn::run`].
pub(super) fn innermost(registers: &Registers) -> Option<Address> {
    const DEEPEST: usize = 256;
    let (start, mut found) = (Address::of(cpu::call_handler as *const ()), None);
    guard::attempt(|| {
        let mut frames = walk::frames(registers, Reach::Guarded).take(DEEPEST);
        found =
            frames.find(|frame| frame.pc - start < cpu::CALL_HANDLER_SIZE).map(|frame| frame.sp);
    });
    found
}
