//! Looks for stray writes that no guard page caught, before the blocks are freed.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::arena::{Class, Slot};
use super::block::{NEAR, Placed, State};
use super::errors;
use super::policy::Ration;
use crate::handler::incident::ARMED;
use crate::handler::owner;

const RECENT: usize = 32;
/// How many slots one return looks at.
const SWEEP: usize = 16 << 10;
/// The cost of a sweep with nothing to look at, in slots.
const OVERHEAD: i64 = 16;

/// A NIF that is seldom called has all blocks looked at each time, unless there are very many.
static SWEEPS: Ration = Ration::new(256 << 10, 256 << 10);
/// Where the last sweep stopped, counting through the classes.
static CURSOR: AtomicUsize = AtomicUsize::new(0);

/// The last blocks that a thread allocated in its NIF call.
#[derive(Default)]
pub(super) struct Recent {
    slots: [Cell<Slot>; RECENT],
    count: Cell<usize>,
    patience: Cell<u32>,
}

impl Recent {
    #[inline]
    pub fn add(&self, slot: Slot) {
        self.slots[self.count.get() % RECENT].set(slot);
        self.count.set(self.count.get() + 1);
    }

    #[inline]
    pub fn clear(&self) {
        self.count.set(0);
    }

    /// Looks at these, and at as many other blocks as there is time for.
    #[inline]
    pub fn at_return(&self) {
        for slot in self.slots.iter().take(self.count.take()) {
            look(slot.get(), "when the NIF returned");
        }
        if SWEEPS.take(OVERHEAD, &self.patience) {
            let seen = sweep(SWEEP, "when this NIF returned, though another call may have made it");
            SWEEPS.charge(seen as i64);
        }
    }
}

/// Blocks that are never freed get their last look.
pub(super) extern "C" fn at_exit(_: usize, _status: i32) {
    if ARMED.load(SeqCst) && owner::is_this_process() {
        sweep(usize::MAX, "when the process exited");
    }
}

/// Returns how many slots it looked at.
#[inline(never)]
fn sweep(most: usize, when: &str) -> usize {
    let total: usize = Class::all().map(Class::carved).sum();
    let first = if total <= most {
        0
    } else {
        CURSOR.fetch_add(most, Relaxed) % total.next_multiple_of(most)
    };
    let (mut to_skip, mut seen) = (first, 0);
    for class in Class::all() {
        let carved = class.carved();
        for index in (to_skip..carved).take(most - seen) {
            look(class.slot(index), when);
            seen += 1;
        }
        to_skip = to_skip.saturating_sub(carved);
    }
    seen
}

#[inline]
fn look(slot: Slot, when: &str) {
    if slot.class.is_guarded() && slot.record().peek_at(|block| block.state != State::Live) {
        return;
    }
    slot.record().try_with(|block| errors::verify_within(&Placed::new(slot, *block), NEAR, when));
}
