//! Hands out checked blocks, and takes them back.

use super::arena::{self, Class, LANES, Slot};
use super::block::{BACK, Block, FRONT, Family, Placed, State};
use super::errors;
use super::policy::{self, Guard};
use crate::check::origin::Origin;
use crate::check::stop::note;
use crate::check::thread::{self, Thread};

/// That of `malloc`.
pub(super) const ALIGNMENT: usize = 16;

/// The thread, and the stack of the wrapper that this is inlined into.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub thread: &'static Thread,
    pub origin: Origin,
}

impl Caller {
    #[inline(always)]
    pub fn here() -> Option<Self> {
        let thread = thread::current()?;
        Some(Self { thread, origin: Origin::here(thread) })
    }

    /// `None` for an allocation that is left to the real allocator.
    #[inline(always)]
    pub fn if_checked() -> Option<Self> {
        if policy::is_candidate() { Self::if_admitted() } else { None }
    }

    /// The same for one that is a candidate.
    #[inline(always)]
    pub fn if_admitted() -> Option<Self> {
        if policy::admit_candidate() { Self::here() } else { None }
    }

    /// `None` if the real allocator must serve. `alignment` is at least 8.
    #[inline(never)]
    pub fn allocate(&self, size: usize, alignment: usize, family: Family) -> Option<Placed> {
        if size >> 31 != 0 || alignment > arena::page() || !alignment.is_power_of_two() {
            return None;
        }
        let lane = self.thread.id() as usize % LANES;
        let (state, allocated) = (State::Live, self.origin);
        let block = Block {
            state,
            family,
            lane: lane as u8,
            size: size as u32,
            allocated,
            ..Block::default()
        };
        let placed = self.thread.busy(|| {
            self.thread
                .heap
                .exclusively(|| self.guarded(block, alignment).or_else(|| packed(block, alignment)))
        })??;
        match placed {
            Some(placed) => self.thread.heap.remember(placed.slot),
            None if policy::is_on() => {
                note("checks of some large blocks: they came too fast, or found no room");
            }
            None => {}
        }
        placed
    }

    #[inline]
    fn guarded(&self, block: Block, alignment: usize) -> Option<Placed> {
        let padded = (block.size as usize).max(1).next_multiple_of(alignment);
        let pages = (padded + arena::page() - 1) >> arena::page().trailing_zeros();
        let guard = policy::choose(block.allocated.stack, pages, &self.thread.heap.patience)?;
        let placed = Class::guarded(pages).and_then(|class| {
            let length = if guard == Guard::After { padded } else { pages * arena::page() };
            let block = Block { offset: (class.stride() - length) as u32, ..block };
            let placed = Placed::new(class.take(0)?, block);
            if arena::open(placed.room()).is_none() {
                policy::lack_mappings();
                placed.slot.retire(0);
                return None;
            }
            placed.paint();
            placed.slot.record().with(|record| *record = block);
            Some(placed)
        });
        if placed.is_none() {
            policy::forget(block.allocated.stack, pages);
        }
        placed
    }

    /// Gives a block a new size. `fallback` allocates if we cannot, and returns 0 if it cannot either;
    /// then the block stays. The result is the new address, or 0.
    pub fn resize(&self, old: Placed, size: usize, fallback: impl FnOnce() -> usize) -> usize {
        // Every move shows stale pointers, but a block that grows in small steps would take ages.
        let room = (old.room().end - old.start).saturating_sub(BACK);
        if !old.slot.class.is_guarded() && size <= room && policy::is_busy(self.origin.stack) {
            old.slot.record().with(|block| {
                errors::verify(&old, "when it was reallocated");
                (block.size, block.allocated) = (size as u32, self.origin);
                Placed::new(old.slot, *block).paint();
            });
            return old.start;
        }
        let new =
            policy::admit_candidate().then(|| self.allocate(size, ALIGNMENT, old.block.family));
        let new = new.flatten().map_or_else(fallback, |new| new.start);
        if new != 0 {
            // SAFETY: both blocks are live, and at least this large.
            unsafe { (new as *mut u8).copy_from(old.start as _, size.min(old.size())) };
            self.free(old.start, "realloc", State::Moved, |_| {});
        }
        new
    }

    /// Frees the block that starts at `address`, an address of ours, once `approve` has seen it.
    #[inline]
    pub fn free(
        &self,
        address: usize,
        function: &str,
        state: State,
        approve: impl FnOnce(&Placed),
    ) {
        let Some(slot) = Slot::at(address) else { errors::not_a_block(function, address) };
        // In a signal handler that interrupted the allocator, the block is left as it is.
        self.thread.heap.exclusively(|| {
            let placed = slot.record().with(|block| {
                let placed = Placed::new(slot, *block);
                errors::require_live(&placed, address, function);
                approve(&placed);
                let when = if state == State::Moved {
                    "when it was reallocated"
                } else {
                    "when it was freed"
                };
                errors::verify(&placed, when);
                (block.state, block.freed) = (state, self.origin);
                if !slot.class.is_guarded() {
                    placed.poison();
                }
                placed
            });
            if slot.class.is_guarded() {
                // A slot that is still open cannot be used again.
                if arena::seal(placed.room()).is_none() {
                    return policy::lack_mappings();
                }
                policy::forget(placed.block.allocated.stack, placed.room().len() / arena::page());
            }
            slot.retire(placed.block.lane.into());
        });
    }
}

#[inline]
fn packed(block: Block, alignment: usize) -> Option<Placed> {
    let needed = alignment.max(FRONT) + block.size as usize + BACK;
    let slot = Class::packed(needed).filter(|_| policy::is_on())?.take(block.lane.into())?;
    let start = slot.memory().start;
    let offset = ((start + FRONT + alignment - 1) & !(alignment - 1)) - start;
    let placed = Placed::new(slot, Block { offset: offset as u32, ..block });
    slot.record().with(|record| {
        errors::verify(&Placed::new(slot, *record), "when its memory was to be used again");
        placed.paint();
        *record = placed.block;
    });
    Some(placed)
}

/// The live block that starts at `address`, an address of ours. Anything else stops the process.
#[inline]
pub(super) fn live_block(address: usize, function: &str) -> Placed {
    let Some(slot) = Slot::at(address) else { errors::not_a_block(function, address) };
    let placed = Placed::peek(slot);
    errors::require_live(&placed, address, function);
    placed
}

/// The block that `address` is in or beside, whatever its state.
pub(super) fn block_around(address: usize) -> Option<Placed> {
    Slot::at(address).map(Placed::peek)
}
