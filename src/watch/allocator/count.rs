//! What happens around each call to the wrapped allocator. The common case is a few instructions;
//! the rest is kept out of line, so that it costs the common case no saved registers.

use std::alloc::Layout;
use std::sync::atomic::Ordering::Release;

use super::sampler::{Sampler, candidate_weight, is_candidate};
use super::table::{Index, Profile};
use super::{pace, trace};
use crate::handler::notes::NOTES;
use crate::handler::os;

// All zeros, so they take no room in the file, and no memory until they are written.
static SAMPLER: Sampler = Sampler::new();
static PROFILE: Profile = Profile::new();
static INDEX: Index = Index::new();

/// Counts a new block, or a failure, and returns `block`.
#[inline(always)]
pub(super) fn allocated(block: *mut u8, size: usize) -> *mut u8 {
    if is_candidate(block.addr(), size) { count(block, size) } else { block }
}

/// Forgets `block` before it is freed, since another thread may get its address at once.
#[inline(always)]
pub(super) fn free(block: *mut u8, layout: Layout, free: impl FnOnce(*mut u8, Layout)) {
    #[cold]
    #[inline(never)]
    fn free_candidate(block: *mut u8, layout: Layout, free: impl FnOnce(*mut u8, Layout)) {
        if let Some(number) = INDEX.remove(block.addr(), &PROFILE) {
            release(number);
        }
        free(block, layout);
    }
    match is_candidate(block.addr(), layout.size()) {
        true => free_candidate(block, layout, free),
        false => free(block, layout),
    }
}

/// Keeps `block` in the profile until `resize` has succeeded: a buffer that cannot double is often
/// the very one that holds the memory.
#[inline(always)]
pub(super) fn resize(block: *mut u8, size: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
    #[cold]
    #[inline(never)]
    fn resize_candidate(block: *mut u8, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
        let number = INDEX.remove(block.addr(), &PROFILE);
        let resized = resize();
        match number {
            Some(number) if resized.is_null() => keep(block, number),
            Some(number) => release(number),
            None => {}
        }
        resized
    }
    if is_candidate(block.addr(), size) { resize_candidate(block, resize) } else { resize() }
}

#[cold]
#[inline(never)]
fn count(block: *mut u8, size: usize) -> *mut u8 {
    let lane = Sampler::lane_number(stack_address(), size);
    let is_large = size as u64 >= pace::last_interval();
    if block.is_null() {
        publish();
        PROFILE.note_failure(os::thread_id(), size as u64);
    } else if is_large || !SAMPLER.lane(lane).passes(candidate_weight(size)) {
        sample(block, size, lane, is_large, stack_address());
    }
    block
}

/// A large block stands for itself, and any other for what its lane says.
#[inline(never)]
fn sample(block: *mut u8, size: usize, lane_number: usize, is_large: bool, own_frame: usize) {
    if trace::is_stopped() {
        return;
    }
    publish();
    let (start, lane) = (pace::now(), SAMPLER.lane(lane_number));
    let interval = pace::interval(start, PROFILE.live(), lane.wish());
    let bytes = candidate_weight(size);
    let weight = if is_large { bytes } else { lane.weigh(bytes, interval, start) };
    if weight == 0 {
        return;
    }
    match PROFILE.claim() {
        Some((number, sample)) => {
            let depth = trace::callers(own_frame, &sample.frames);
            sample.complete(block.addr(), size as u64, weight, depth);
            SAMPLER.note_taken(number, lane_number, weight);
            keep(block, number);
        }
        None => PROFILE.note_dropped(),
    }
    pace::charge(start, pace::now());
}

fn release(number: usize) {
    SAMPLER.note_freed(number, PROFILE.release(number));
}

fn keep(block: *mut u8, number: usize) {
    if !INDEX.insert(block.addr(), number) {
        PROFILE.release(number);
        PROFILE.note_dropped();
    }
}

/// Tells the reporter where the profile is.
fn publish() {
    if PROFILE.stamp() {
        NOTES.header.heap_profile.store(std::ptr::from_ref(&PROFILE).addr(), Release);
    }
}

/// An address in the caller's stack frame.
#[inline(always)]
fn stack_address() -> usize {
    let local = std::mem::MaybeUninit::<u8>::uninit();
    local.as_ptr().addr()
}
