//! The stack of a sampled allocation, where taking it is safe.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::handler::os;

/// Bounds the time spent in a deep recursion, whose repeated frames take no room.
const MOST_STEPS: usize = 256;

static STOPPED: AtomicBool = AtomicBool::new(false);
/// The process that may unwind. The system's unwinder can need the loader's lock, which a thread that
/// did not survive a `fork` may hold for ever.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Threads that are unwinding now, each at its id modulo the length.
static UNWINDING: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Ends sampling for good: no report will show it.
pub(crate) fn stop() {
    STOPPED.store(true, Relaxed);
}

pub(super) fn is_stopped() -> bool {
    STOPPED.load(Relaxed)
}

/// Allows stacks in this process even if it came from a `fork`. Whoever can call `init` can use the
/// loader.
pub(crate) fn allow() {
    OWNER.store(os::process_id(), Relaxed);
}

/// Fills `frames` with the return addresses above the frame that holds `own_frame`, innermost first.
/// Returns how many there are; `frames.len()` means that there may be more.
pub(super) fn callers(own_frame: usize, frames: &[AtomicU64]) -> usize {
    let process = os::process_id();
    if OWNER.compare_exchange(0, process, Relaxed, Relaxed).is_err_and(|owner| owner != process) {
        return 0;
    }
    let thread = os::thread_id();
    let mark = &UNWINDING[thread as usize % UNWINDING.len()];
    let marked = mark.compare_exchange(0, thread, Relaxed, Relaxed);
    if marked == Err(thread) {
        // The unwinder allocated, or a signal handler did while it ran.
        return 0;
    }
    let depth = unwind(own_frame, frames);
    if marked.is_ok() {
        mark.store(0, Relaxed);
    }
    depth
}

fn unwind(own_frame: usize, frames: &[AtomicU64]) -> usize {
    let (mut depth, mut steps, mut last) = (0, 0, 0);
    let visit = |frame: &backtrace::Frame| {
        let address = frame.ip().addr() as u64;
        let is_ours = depth == 0 && frame.sp().addr() <= own_frame;
        if !is_ours
            && address != last
            && address != 0
            && let Some(slot) = frames.get(depth)
        {
            slot.store(address, Relaxed);
            (depth, last) = (depth + 1, address);
        }
        steps += 1;
        depth < frames.len() && steps < MOST_STEPS
    };
    // SAFETY: the lock that this skips is for Windows' unwinder; the one on Unix is thread-safe.
    unsafe { backtrace::trace_unsynchronized(visit) };
    depth
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unwinder_is_not_entered_from_inside_itself() {
        let frames = [const { AtomicU64::new(0) }; 4];
        assert_eq!(callers(0, &frames), 4);
        let thread = os::thread_id();
        UNWINDING[thread as usize % UNWINDING.len()].store(thread, Relaxed);
        assert_eq!(callers(0, &frames), 0);
    }
}
