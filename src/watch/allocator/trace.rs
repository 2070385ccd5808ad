//! The stack of a sampled allocation.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::handler::cpu;
use crate::handler::walk::{self, Reach};

/// Bounds the time spent in a deep recursion, whose repeated frames take no room.
const MOST_STEPS: usize = 256;

static STOPPED: AtomicBool = AtomicBool::new(false);

/// Ends sampling for good: no report will show it.
pub(crate) fn stop() {
    STOPPED.store(true, Relaxed);
}

pub(super) fn is_stopped() -> bool {
    STOPPED.load(Relaxed)
}

/// Fills `frames` with the return addresses above the frame that holds `own_frame`, innermost first.
/// Returns how many there are; `frames.len()` means that there may be more.
pub(super) fn callers(own_frame: usize, frames: &[AtomicU64]) -> usize {
    let all = walk::frames(&cpu::current_registers(), Reach::Safe);
    store(all.skip_while(|frame| frame.sp.0 <= own_frame as u64).map(|frame| frame.pc.0), frames)
}

/// A direct recursion is stored once.
pub(super) fn store(addresses: impl Iterator<Item = u64>, frames: &[AtomicU64]) -> usize {
    let mut last = 0;
    let distinct = addresses.take(MOST_STEPS).filter(|&it| std::mem::replace(&mut last, it) != it);
    frames.iter().zip(distinct).map(|(slot, address)| slot.store(address, Relaxed)).count()
}
