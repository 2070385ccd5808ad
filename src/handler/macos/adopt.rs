//! Alternate stacks for the threads that were there first. Only a thread can set its own, so it is
//! sent a signal. A signal carries no value here, so the threads that were asked are listed.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use super::os;
use crate::base::once::Once;
use crate::handler::signal_stacks::{KEY, replacement_for};

pub(crate) const CARRIER: i32 = libc::SIGSYS;
/// The ids of the threads that have yet to answer, among zeros.
pub(crate) static ASKED: Once<&[AtomicU64]> = Once::new();

/// Serves the signal if it is our request, and says whether it was.
pub(super) fn answer(signal: i32) -> bool {
    let Some(asked) = ASKED.get().filter(|_| signal == CARRIER) else { return false };
    let (thread, errno) = (os::thread_id(), os::errno());
    let was_asked = asked.iter().any(|id| id.compare_exchange(thread, 0, SeqCst, SeqCst).is_ok());
    let has_key = KEY.load(SeqCst) != u32::MAX;
    // Unlike Linux, the return from the signal does not undo this.
    if was_asked && let Some(stack) = replacement_for(&os::signal_stack(), has_key) {
        // SAFETY: the stack is this thread's until it ends.
        unsafe { os::sigaltstack(&stack, core::ptr::null_mut()) }.ok();
    }
    os::set_errno(errno);
    was_asked
}
