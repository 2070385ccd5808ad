//! Lets us see a fault inside the host's own handler.
//!
//! The handler mostly runs with SIGSEGV blocked, and the kernel kills for a blocked fault without calling
//! anyone. So while it runs, another bit of the mask stands for SIGSEGV's. A mask is saved and restored
//! whole, so the bit ends with the handler however that leaves. Before the host looks at its mask or
//! passes it on, the real bit is put back.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use libc::{SIG_BLOCK, SIG_SETMASK};

use super::machine::Context;
use super::os;

/// The C library keeps this signal for itself, and lets no program block it.
const SUBSTITUTE: u64 = os::bit(32);
const SEGV: u64 = os::bit(libc::SIGSEGV);

/// How many threads may have the substitute. One that left its handler by `longjmp` stays counted.
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Puts the substitute in place of SIGSEGV, if that is blocked. [`end`] must follow.
pub(super) fn begin() {
    IN_USE.fetch_add(1, SeqCst);
    let mask = os::mask_signals(SIG_BLOCK, 0);
    if mask & (SEGV | SUBSTITUTE) == SEGV {
        os::mask_signals(SIG_SETMASK, mask ^ (SEGV | SUBSTITUTE));
    }
}

/// The return from the signal restores the mask.
pub(super) fn end() {
    IN_USE.fetch_sub(1, SeqCst);
}

/// Gives this thread the mask that it would have without us.
#[inline(never)]
pub(crate) fn make_real() {
    if IN_USE.load(SeqCst) > 0 {
        let mask = os::mask_signals(SIG_BLOCK, 0);
        if is_substituted(mask) {
            os::mask_signals(SIG_SETMASK, mask ^ (SEGV | SUBSTITUTE));
        }
    }
}

/// Does so for interrupted code, and says whether that had SIGSEGV blocked.
pub(super) fn make_real_in(context: &mut Context) -> bool {
    let is_substituted = IN_USE.load(SeqCst) > 0 && is_substituted(context.mask);
    if is_substituted {
        context.mask ^= SEGV | SUBSTITUTE;
    }
    is_substituted
}

/// Whether a thread with this mask may be handling `signal`.
pub(super) fn suggests_handler(mask: u64, signal: i32) -> bool {
    mask & (os::bit(signal) | SUBSTITUTE) != 0
}

fn is_substituted(mask: u64) -> bool {
    mask & (SEGV | SUBSTITUTE) == SUBSTITUTE
}
