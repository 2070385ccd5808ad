//! What happens around each call to the wrapped allocator. The common case is a few instructions;
//! the rest is kept out of line, so that it costs the common case no saved registers.

use std::alloc::Layout;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use super::pace::{self, Pace};
use super::sampler::{Sampler, candidate_weight, is_candidate};
use super::table::{Index, Profile};
use super::trace;
use crate::handler::notes::NOTES;
use crate::handler::os;

/// All that is kept for one profile. It starts as zeros, which take no memory until they are written.
pub(super) struct Ledger {
    pub profile: Profile,
    pub index: Index,
    sampler: Sampler,
    pace: Pace,
}

/// Whose allocations are counted.
pub(super) trait Source {
    fn ledger() -> &'static Ledger;
    /// Tells the reporter where the profile is, if it may not know.
    fn publish() {}
    /// As [`trace::callers`].
    fn callers(own_frame: usize, frames: &[AtomicU64]) -> usize;
}

/// The library or program that declares [`Allocator`](super::Allocator).
struct Rust;

impl Source for Rust {
    #[inline(always)]
    fn ledger() -> &'static Ledger {
        static LEDGER: Ledger = Ledger {
            profile: Profile::new(),
            index: Index::new(),
            sampler: Sampler::new(),
            pace: Pace::new(),
        };
        &LEDGER
    }

    fn publish() {
        let profile = &Self::ledger().profile;
        if profile.stamp() {
            NOTES.header.heap_profile.store(std::ptr::from_ref(profile).addr(), Release);
        }
    }

    fn callers(own_frame: usize, frames: &[AtomicU64]) -> usize {
        trace::callers(own_frame, frames)
    }
}

/// Counts a new block, or a failure, and returns `block`.
#[inline(always)]
pub(super) fn allocated(block: *mut u8, size: usize) -> *mut u8 {
    if is_candidate(block.addr(), size) { count_rust(block, size) } else { block }
}

#[cold]
#[inline(never)]
fn count_rust(block: *mut u8, size: usize) -> *mut u8 {
    count::<Rust>(block, size);
    block
}

/// Forgets `block` before it is freed, since another thread may get its address at once.
#[inline(always)]
pub(super) fn free(block: *mut u8, layout: Layout, free: impl FnOnce(*mut u8, Layout)) {
    #[cold]
    #[inline(never)]
    fn free_candidate(block: *mut u8, layout: Layout, free: impl FnOnce(*mut u8, Layout)) {
        Rust::ledger().forget(block.addr());
        free(block, layout);
    }
    match is_candidate(block.addr(), layout.size()) {
        true => free_candidate(block, layout, free),
        false => free(block, layout),
    }
}

#[inline(always)]
pub(super) fn resize(block: *mut u8, size: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
    match is_candidate(block.addr(), size) {
        true => Rust::ledger().resize(block.addr(), resize),
        false => resize(),
    }
}

/// Counts a candidate. Stacks begin above the frame that this is inlined into.
#[inline(always)]
pub(super) fn count<S: Source>(block: *mut u8, size: usize) {
    let Ledger { profile, sampler, pace, .. } = S::ledger();
    let lane = Sampler::lane_number(stack_address(), size);
    let is_large = size as u64 >= pace.last_interval();
    if block.is_null() {
        S::publish();
        profile.note_failure(os::thread_id(), size as u64);
    } else if is_large || !sampler.lane(lane).passes(candidate_weight(size)) {
        sample::<S>(block.addr(), size, lane, is_large, stack_address());
    }
}

/// A large block stands for itself, and any other for what its lane says.
#[inline(never)]
fn sample<S: Source>(
    block: usize,
    size: usize,
    lane_number: usize,
    is_large: bool,
    own_frame: usize,
) {
    if trace::is_stopped() {
        return;
    }
    S::publish();
    let ledger @ Ledger { profile, sampler, pace, .. } = S::ledger();
    let (start, lane) = (pace::now(), sampler.lane(lane_number));
    let interval = pace.interval(start, profile.live(), lane.wish());
    let bytes = candidate_weight(size);
    let weight = if is_large { bytes } else { lane.weigh(bytes, interval, start) };
    if weight == 0 {
        return;
    }
    match profile.claim() {
        Some((number, sample)) => {
            let depth = S::callers(own_frame, &sample.frames);
            sample.complete(block, size as u64, weight, depth);
            sampler.note_taken(number, lane_number, weight);
            ledger.keep(block, number);
        }
        None => profile.note_dropped(),
    }
    pace.charge(start, pace::now());
}

impl Ledger {
    pub fn forget(&self, block: usize) {
        if let Some(number) = self.index.remove(block, &self.profile) {
            self.release(number);
        }
    }

    /// Keeps `block` in the profile until `resize` has succeeded: a buffer that cannot double is often
    /// the very one that holds the memory.
    #[cold]
    #[inline(never)]
    pub fn resize(&self, block: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
        let number = self.index.remove(block, &self.profile);
        let resized = resize();
        match number {
            Some(number) if resized.is_null() => self.keep(block, number),
            Some(number) => self.release(number),
            None => {}
        }
        resized
    }

    fn release(&self, number: usize) {
        self.sampler.note_freed(number, self.profile.release(number));
    }

    fn keep(&self, block: usize, number: usize) {
        if !self.index.insert(block, number) {
            self.profile.release(number);
            self.profile.note_dropped();
        }
    }
}

/// An address in the caller's stack frame.
#[inline(always)]
fn stack_address() -> usize {
    let local = std::mem::MaybeUninit::<u8>::uninit();
    local.as_ptr().addr()
}
