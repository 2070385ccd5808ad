//! The address space that checked blocks live in: one region for each size of slot.
//!
//! So an address alone says whether it is ours and which slot it is in, and other memory is never read to
//! find that out. The records of the blocks are in regions of their own, out of an overflow's reach.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_STACK, PROT_NONE};

use super::block::Block;
use super::lock::{Lock, Recover};
use crate::base::Check;
use crate::handler::os::{self, syscall};

/// Slots that are half pages for a block and half guard. The first has one page of each, and they double.
const GUARDED_CLASSES: usize = 16;
const SAMPLED_CLASSES: usize = 7;
/// Slots that lie side by side, of 32, 48, 64, 96 ... bytes, up to 256 KiB.
const PACKED_CLASSES: usize = 27;
const CLASSES: usize = GUARDED_CLASSES + PACKED_CLASSES;
/// Threads are spread over this many queues of freed slots.
pub(super) const LANES: usize = 8;
/// How long the queues of freed slots get. Longer ones of packed slots would not stay in the CPU's cache.
const RESTING_BYTES: usize = 64 << 10;
const RESTING_PACKED: usize = 512;
const RESTING_GUARDED: usize = 16 << 10;
const GROWTH: usize = 256 << 10;
const RECORD: usize = size_of::<Record>();
const MAP_FLAGS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;

static START: AtomicUsize = AtomicUsize::new(0);
/// Of the slots' regions. Those of the records follow.
static SIZE: AtomicUsize = AtomicUsize::new(0);
static REGION_BITS: AtomicUsize = AtomicUsize::new(0);
static PAGE: AtomicUsize = AtomicUsize::new(0);
// SAFETY: they are integers only.
static STATES: [ClassState; CLASSES] = unsafe { std::mem::zeroed() };

#[repr(C, align(64))]
pub(super) struct Record(pub Lock<Block>);

struct ClassState {
    /// How many slots have been used. Their records can be read.
    carved: AtomicUsize,
    room: Lock<Room>,
    freed: [Lane; LANES],
}

#[repr(align(64))]
struct Lane(Lock<Queue>);

/// How many bytes of the two regions can be written.
struct Room {
    slots: usize,
    records: usize,
}

impl Recover for Room {}

/// Freed slots, oldest first. Each block's `link` is the next one's index.
#[derive(Default)]
struct Queue {
    first: usize,
    last: usize,
    len: usize,
}

impl Recover for Queue {
    fn recover(&mut self) {
        *self = Self::default();
    }
}

/// Takes no more than a sixteenth of a limit on the address space.
pub(super) fn reserve(mode: Check) -> Option<()> {
    let (classes, most_bits) =
        if mode == Check::On { (CLASSES, 30) } else { (SAMPLED_CLASSES, 22) };
    let allowed = os::limit(libc::RLIMIT_AS as _)[0] as usize / 16;
    let mut fitting = (18..=most_bits).rev().filter(|bits| (2 * classes) << bits <= allowed);
    let (start, bits) = fitting.find_map(|bits| {
        // SAFETY: the kernel picks an address that is free.
        let start =
            unsafe { syscall!(SYS_mmap, 0, (2 * classes) << bits, PROT_NONE, MAP_FLAGS, -1i32, 0) };
        Some((start.ok()?, bits))
    })?;
    PAGE.store(os::page_size() as usize, Relaxed);
    REGION_BITS.store(bits, Relaxed);
    START.store(start, Relaxed);
    SIZE.store(classes << bits, Release);
    Some(())
}

#[inline(always)]
pub(super) fn owns(address: usize) -> bool {
    address.wrapping_sub(START.load(Relaxed)) < SIZE.load(Relaxed)
}

#[inline]
pub(super) fn page() -> usize {
    PAGE.load(Relaxed)
}

/// Lets pages be read and written.
pub(super) fn open(pages: Range<usize>) -> Option<()> {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: they are in the arena, and only gain rights.
    unsafe { syscall!(SYS_mprotect, pages.start, pages.len(), rights) }.ok().map(drop)
}

/// Gives pages back, and makes them fault. Unlike `mprotect`, this lets their mapping join its neighbours.
pub(super) fn seal(pages: Range<usize>) -> Option<()> {
    // SAFETY: they are those of a freed block.
    unsafe {
        syscall!(SYS_mmap, pages.start, pages.len(), PROT_NONE, MAP_FLAGS | MAP_FIXED, -1i32, 0)
    }
    .ok()
    .map(drop)
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Class(u32);

impl Class {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES as u32).map(Self)
    }

    pub fn guarded(pages: usize) -> Option<Self> {
        let class = Self(pages.checked_next_power_of_two()?.ilog2());
        (class.is_guarded() && owns(class.start())).then_some(class)
    }

    #[inline]
    pub fn packed(bytes: usize) -> Option<Self> {
        let last = bytes.max(32) - 1;
        let step = 2 * last.ilog2() + (last >> (last.ilog2() - 1) & 1) as u32 - 9;
        (step < PACKED_CLASSES as u32).then_some(Self(GUARDED_CLASSES as u32 + step))
    }

    #[inline]
    pub fn is_guarded(self) -> bool {
        self.0 < GUARDED_CLASSES as u32
    }

    #[inline]
    pub fn stride(self) -> usize {
        match self.0.checked_sub(GUARDED_CLASSES as u32) {
            Some(step) => (32 + 16 * (step as usize & 1)) << (step / 2),
            None => (2 * page()) << self.0,
        }
    }

    #[inline]
    pub fn carved(self) -> usize {
        self.state().carved.load(Acquire)
    }

    #[inline]
    pub fn slot(self, index: usize) -> Slot {
        Slot { class: self, index: index as u32 }
    }

    /// The slot that has rested for longest, if that is long enough; otherwise a new one.
    #[inline]
    pub fn take(self, lane: usize) -> Option<Slot> {
        let resting = match self.is_guarded() {
            true => RESTING_GUARDED.min(self.capacity() / 2),
            false => (RESTING_BYTES >> self.stride().ilog2()).clamp(4, RESTING_PACKED),
        };
        self.reuse(lane, resting).or_else(|| self.carve()).or_else(|| self.reuse(lane, 0))
    }

    #[inline]
    fn reuse(self, lane: usize, resting: usize) -> Option<Slot> {
        self.queue(lane).with(|queue| {
            let slot = (queue.len > resting).then(|| self.slot(queue.first))?;
            (queue.first, queue.len) = (slot.record().peek_at(|block| block.link), queue.len - 1);
            Some(slot)
        })
    }

    fn carve(self) -> Option<Slot> {
        let state = self.state();
        state.room.with(|room| {
            let index = Some(state.carved.load(Relaxed)).filter(|&it| it < self.capacity())?;
            let grow = |start: usize, size: &mut usize, needed: usize| {
                if needed > *size {
                    open(start + *size..start + needed.next_multiple_of(GROWTH))?;
                    *size = needed.next_multiple_of(GROWTH);
                }
                Some(())
            };
            grow(self.start() + SIZE.load(Relaxed), &mut room.records, (index + 1) * RECORD)?;
            if !self.is_guarded() {
                grow(self.start(), &mut room.slots, (index + 1) * self.stride())?;
            }
            state.carved.store(index + 1, Release);
            Some(self.slot(index))
        })
    }

    /// The last slot stays empty, as a guard.
    fn capacity(self) -> usize {
        ((1usize << REGION_BITS.load(Relaxed)) / self.stride().max(RECORD)).saturating_sub(1)
    }

    #[inline]
    fn start(self) -> usize {
        START.load(Relaxed) + ((self.0 as usize) << REGION_BITS.load(Relaxed))
    }

    #[inline]
    fn state(self) -> &'static ClassState {
        &STATES[self.0 as usize]
    }

    #[inline]
    fn queue(self, lane: usize) -> &'static Lock<Queue> {
        &self.state().freed[if self.is_guarded() { 0 } else { lane % LANES }].0
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Slot {
    pub class: Class,
    index: u32,
}

impl Slot {
    /// The class and index of the slot around an address of ours, which may never have been used.
    #[inline]
    pub fn place_of(address: usize) -> (Class, usize) {
        let class = Class(((address - START.load(Relaxed)) >> REGION_BITS.load(Relaxed)) as u32);
        let stride = u32::try_from(class.stride()).unwrap_or(u32::MAX);
        (class, ((address - class.start()) as u32 / stride) as usize)
    }

    #[inline]
    pub fn at(address: usize) -> Option<Self> {
        let (class, index) = owns(address).then(|| Self::place_of(address))?;
        (index < class.carved()).then(|| class.slot(index))
    }

    pub fn index(self) -> usize {
        self.index as usize
    }

    #[inline]
    pub fn memory(self) -> Range<usize> {
        let (start, stride) = (self.class.start(), self.class.stride());
        start + self.index() * stride..start + (self.index() + 1) * stride
    }

    #[inline]
    pub fn record(self) -> &'static Lock<Block> {
        let address = self.class.start() + SIZE.load(Relaxed) + self.index() * RECORD;
        // SAFETY: a slot is only named once it is carved, and all zeros is a record.
        unsafe { &(*(address as *const Record)).0 }
    }

    /// Puts a freed slot to rest. It goes back to the lane that it came from, so that no lane piles up
    /// what another thread allocates.
    #[inline]
    pub fn retire(self, lane: usize) {
        self.class.queue(lane).with(|queue| {
            match queue.len {
                0 => queue.first = self.index(),
                _ => {
                    let last = self.class.slot(queue.last).record().as_ptr();
                    // SAFETY: only the holder of the queue writes or uses a resting block's link.
                    unsafe { (&raw mut (*last).link).write_volatile(self.index()) }
                }
            }
            (queue.last, queue.len) = (self.index(), queue.len + 1);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_gets_the_smallest_packed_slot_that_holds_it() {
        for bytes in 1..=256 << 10 {
            let class = Class::packed(bytes).unwrap();
            let is_first = class.0 as usize == GUARDED_CLASSES;
            assert!(class.stride() >= bytes && (is_first || Class(class.0 - 1).stride() < bytes));
        }
        assert!(Class::packed((256 << 10) + 1).is_none() && Class::packed(usize::MAX).is_none());
    }
}
