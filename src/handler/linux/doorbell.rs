//! The handler of the snapshot signal. It only wakes the thread that takes snapshots.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::os::{self, syscall};
use crate::handler::dispositions;

static RUNG: AtomicU32 = AtomicU32::new(0);
/// The process that has the waiting thread.
pub(crate) static LISTENER: AtomicU32 = AtomicU32::new(0);

pub(crate) extern "C" fn ring(signal: i32) {
    let errno = os::errno();
    if LISTENER.load(SeqCst) == os::process_id() {
        RUNG.store(1, SeqCst);
        syscall!(SYS_futex, RUNG.as_ptr(), libc::FUTEX_WAKE, 1).ok();
    } else {
        // A forked child has no such thread, so there the signal does what it would without us.
        dispositions::set_default(signal);
        syscall!(SYS_tgkill, os::process_id(), os::thread_id(), signal).ok();
    }
    os::set_errno(errno);
}

/// Returns once the signal has come since the last return. Several count as one.
pub(crate) fn wait() {
    while RUNG.swap(0, SeqCst) == 0 {
        syscall!(SYS_futex, RUNG.as_ptr(), libc::FUTEX_WAIT, 0, 0).ok();
    }
}
