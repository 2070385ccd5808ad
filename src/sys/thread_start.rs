//! What a healthy thread does for itself, so that its faults reach our handler.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::handler::{dispositions, os, signal_stacks};

/// For our handler and the host's. The rest of a stack is for this CPU's signal frames.
const HANDLER_ROOM: usize = 128 << 10;

/// Serves the calling thread. It must run before anything else here.
pub(super) fn prepare(frame_size: usize) {
    let mut key = 0;
    // SAFETY: `key` outlives the call, and our library is never unloaded.
    let has_key = unsafe { libc::pthread_key_create(&mut key, Some(signal_stacks::release)) == 0 };
    let size = (HANDLER_ROOM + 4 * frame_size).next_multiple_of(signal_stacks::GUARD);
    signal_stacks::MAPPING_SIZE.store(signal_stacks::GUARD + size, SeqCst);
    if has_key {
        signal_stacks::KEY.store(key as _, SeqCst);
    }
    serve_this_thread();
}

fn serve_this_thread() {
    let has_key = signal_stacks::KEY.load(SeqCst) != u32::MAX;
    if let Some(stack) =
        has_key.then(|| signal_stacks::replacement_for(&os::signal_stack(), true)).flatten()
    {
        os::restore_signal_stack(&stack);
    }
}

/// [`serve_this_thread`], for one that has yet to run the host's code.
pub(super) fn serve_new_thread() {
    serve_this_thread();
    // Hosts set their signals up before they start their threads. Looking costs a system call for each
    // signal, a twentieth of a thread's start, so a host that starts many is spared it after a while.
    static LOOKS_LEFT: AtomicU32 = AtomicU32::new(256);
    if LOOKS_LEFT.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
        os::FATAL_SIGNALS.into_iter().for_each(dispositions::reclaim);
    }
    // The kernel kills for a blocked fault without calling any handler. Where the host has none, letting
    // the signal in ends the process in the same way.
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE].into_iter();
    let unhandled = faults.filter(|&signal| dispositions::of(signal).handler() == libc::SIG_DFL);
    os::mask_signals(libc::SIG_UNBLOCK, unhandled.fold(0, |set, signal| set | os::bit(signal)));
}
