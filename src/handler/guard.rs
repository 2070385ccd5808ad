//! Steps that may fault. One that does is abandoned, and the next goes on.

use core::ffi::c_void;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use super::{cpu, machine, os};
use crate::base::{Address, Memory};

/// The thread inside [`attempt`]. Only the thread whose turn it is to report gets there.
static THREAD: AtomicU64 = AtomicU64::new(0);
/// The stack pointer to give up to.
static ESCAPE: AtomicUsize = AtomicUsize::new(0);

/// Runs `step`, and says whether it finished. Nothing in it is dropped if it did not.
pub(crate) fn attempt(mut step: impl FnMut()) -> bool {
    // SAFETY: the stack stays the same.
    unsafe { attempt_on(0, &mut step) }
}

/// [`attempt`], on another stack.
///
/// # Safety
/// `stack_top` is 0 or the aligned end of a stack that nothing else uses.
#[inline(never)]
pub(crate) unsafe fn attempt_on(stack_top: usize, mut step: &mut dyn FnMut()) -> bool {
    unsafe extern "C" fn call(step: *mut c_void) {
        // SAFETY: `attempt_on` passes its own `step`, which outlives the call.
        unsafe { (*step.cast::<&mut dyn FnMut()>())() }
    }
    let (outer_thread, outer_escape) = (THREAD.load(SeqCst), ESCAPE.load(SeqCst));
    if stack_top != 0 || outer_thread == 0 {
        THREAD.store(os::thread_id(), SeqCst);
    }
    // SAFETY: the caller vouches for the stack.
    let finished =
        unsafe { cpu::call_recoverably(call, (&raw mut step).cast(), stack_top, ESCAPE.as_ptr()) };
    ESCAPE.store(outer_escape, SeqCst);
    THREAD.store(outer_thread, SeqCst);
    finished
}

/// Whether this thread is inside [`attempt`].
pub(super) fn is_active() -> bool {
    let thread = THREAD.load(SeqCst);
    thread != 0 && thread == os::thread_id()
}

/// If this thread is inside [`attempt`], makes the return from the signal leave it.
pub(super) fn recover(context: &mut machine::Context) -> bool {
    let ours = is_active();
    if ours {
        machine::redirect(context, cpu::give_up as *const () as usize, ESCAPE.load(SeqCst));
    }
    ours
}

/// This process's memory, read directly: a seccomp filter may kill for `process_vm_readv`.
/// Only for use inside [`attempt_on`].
pub(crate) struct OwnMemory;

impl Memory for OwnMemory {
    #[inline(never)]
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        /// No page is smaller, so a piece is readable whole or not at all.
        const PIECE: usize = 4096;
        let (mut done, mut rest) = (0usize, buffer);
        while !rest.is_empty() {
            let from = (address + done as u64).0 as usize;
            let count = PIECE.wrapping_sub(from % PIECE).min(rest.len());
            // SAFETY: `rest` has room for `count` bytes, and a fault on the source is recovered from.
            let copy = || unsafe {
                libc::memmove(
                    rest.as_mut_ptr().cast(),
                    core::hint::black_box(from) as *const c_void,
                    count,
                );
            };
            if from < PIECE || !attempt(copy) {
                break;
            }
            done = done.wrapping_add(count);
            rest = rest.get_mut(count..).unwrap_or_default();
        }
        done
    }
}
