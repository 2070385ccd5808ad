//! One checked block, and the patterns around and in it that show a stray write.

use std::ops::Range;

use super::arena::{self, Slot};
use super::lock::Recover;
use crate::check::origin::Origin;

/// Fills the red zones. It is not text, and not the end of a string.
pub(super) const RED: u8 = 0xcb;
/// Fills a freed block. As a pointer it faults, and reports know it for freed memory.
const POISON: u8 = 0xdf;
const MOST_POISON: usize = 512;
/// A packed slot has at least this much red zone before its block, and after it.
pub(super) const FRONT: usize = 16;
pub(super) const BACK: usize = 8;
/// How much of each red zone a packed block has, and how much of a guarded block's a quick look reads.
pub(super) const NEAR: usize = 64;

/// Who handed a block out, and so who must take it back.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub(super) enum Family {
    #[default]
    Malloc,
    New,
    NewArray,
    Enif,
    Binary,
    Resource,
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub(super) enum State {
    #[default]
    Unused,
    Live,
    Freed,
    /// Freed by a reallocation.
    Moved,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub state: State,
    pub family: Family,
    pub lane: u8,
    /// A resource that a term has referred to.
    pub has_term: bool,
    pub size: u32,
    /// From the start of the slot.
    pub offset: u32,
    /// The VM's own memory for a binary or a resource. Once freed, the next slot in the queue.
    pub link: usize,
    pub allocated: Origin,
    pub freed: Origin,
}

impl Recover for Block {}

/// A block, in its slot.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub slot: Slot,
    pub block: Block,
    pub start: usize,
}

impl Placed {
    #[inline]
    pub fn new(slot: Slot, block: Block) -> Self {
        Self { slot, block, start: slot.memory().start + block.offset as usize }
    }

    #[inline]
    pub fn peek(slot: Slot) -> Self {
        Self::new(slot, slot.record().peek())
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.block.size as usize
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.start + self.size()
    }

    /// What can be touched while the block lives.
    #[inline]
    pub fn room(&self) -> Range<usize> {
        let memory = self.slot.memory();
        match self.slot.class.is_guarded() {
            true => self.start & !(arena::page() - 1)..memory.end,
            false => memory,
        }
    }

    /// How far the red zones go.
    #[inline]
    pub fn reach(&self) -> usize {
        if self.slot.class.is_guarded() { usize::MAX } else { NEAR }
    }

    #[inline]
    pub fn red_zones(&self, reach: usize) -> [Range<usize>; 2] {
        let room = self.room();
        let (before, after) = (self.start - room.start, room.end - self.end());
        [self.start - before.min(reach)..self.start, self.end()..self.end() + after.min(reach)]
    }

    #[inline]
    pub fn paint(&self) {
        // SAFETY: the block is the caller's to change, and its room is open.
        self.red_zones(self.reach()).into_iter().for_each(|zone| unsafe { fill(zone, RED) });
    }

    /// For a packed block.
    #[inline]
    pub fn poison(&self) {
        // SAFETY: the block has just been freed, and its slot is always open.
        unsafe { fill(self.poisoned(), POISON) };
    }

    #[inline]
    fn poisoned(&self) -> Range<usize> {
        self.start..self.start + self.size().min(MOST_POISON)
    }

    /// The bytes that should not have changed, from the first to the last in one zone. The block must
    /// not be freed or reused meanwhile.
    #[inline]
    pub fn damage(&self, reach: usize) -> Option<Range<usize>> {
        let [before, after] = self.red_zones(reach.min(self.reach()));
        // SAFETY: a live block's room is open, and so is every packed slot.
        unsafe {
            match self.block.state {
                State::Live => changed(after, RED).or_else(|| changed(before, RED)),
                State::Freed | State::Moved if !self.slot.class.is_guarded() => {
                    changed(self.poisoned(), POISON)
                }
                _ => None,
            }
        }
    }
}

/// # Safety
/// The bytes are the caller's to write.
#[inline]
pub(super) unsafe fn fill(bytes: Range<usize>, pattern: u8) {
    // SAFETY: the caller vouches for them.
    unsafe { (bytes.start as *mut u8).write_bytes(pattern, bytes.len()) };
}

/// From the first byte that is not `pattern` to the last.
///
/// # Safety
/// The bytes can be read.
#[inline]
pub(super) unsafe fn changed(bytes: Range<usize>, pattern: u8) -> Option<Range<usize>> {
    // SAFETY: the caller vouches for them.
    let differs = |at: &usize| unsafe { (*at as *const u8).read_volatile() } != pattern;
    if bytes.len() >= 8 {
        let word = u64::from_ne_bytes([pattern; 8]);
        // SAFETY: each word is among the bytes.
        let difference = |at: usize| unsafe { (at as *const u64).read_unaligned() } ^ word;
        let words = (0..bytes.len() / 8).map(|index| bytes.start + 8 * index);
        if words.fold(difference(bytes.end - 8), |all, at| all | difference(at)) == 0 {
            return None;
        }
    }
    Some(bytes.clone().find(differs)?..bytes.rev().find(differs)? + 1)
}
