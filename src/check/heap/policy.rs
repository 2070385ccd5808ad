//! Which blocks get guard pages.
//!
//! A guarded block costs two system calls, a page and two mappings, so they are rationed by time and by
//! number. The other blocks have only red zones, or with `sample` are not ours at all.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, AtomicUsize};

use once_cell::sync::OnceCell;

use super::arena;
use crate::base::Check;
use crate::check::stacks::{self, StackId};
use crate::check::stop::note;
use crate::handler::{machine, os};

/// A stack's first blocks are always guarded...
const NEW: u32 = 8;
/// ...and until it has made this many, it does not compete with the busiest.
const BUSY: u32 = 1000;
const MOST_GUARDED: usize = 16 << 10;
/// With `sample`, one allocation in this many is a candidate.
const MEAN_INTERVAL: u64 = 256;
/// While the ration is used up, candidates are this many times rarer: each reads the clock.
const LULL: u32 = 16;
const MOST_SAMPLED_BYTES: usize = 640 << 10;
/// So that a stack whose blocks live for good does not use up the room.
const MOST_SAMPLED_PER_STACK: u32 = 16;

static QUIET_STACKS: Ration = Ration::new(2048, 1500);
static BUSY_STACKS: Ration = Ration::new(1024, 500);
static SAMPLES: Ration = Ration::new(64, 50);
/// Guarded blocks that are live, and their pages.
static GUARDED: AtomicUsize = AtomicUsize::new(0);
static PAGES: AtomicUsize = AtomicUsize::new(0);
static POLICY: OnceCell<Policy> = OnceCell::new();

struct Policy {
    mode: Check,
    most_guarded: usize,
    /// By stack: how many blocks it has made, or with `sample`, how many of its guarded ones are live.
    counts: &'static [AtomicU32],
}

/// The end of a block that touches a guard page.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Guard {
    After,
    Before,
}

pub(super) fn prepare(mode: Check) -> Option<()> {
    // SAFETY: they are integers.
    let counts = unsafe { stacks::zeros(stacks::capacity(mode)) }?;
    if mode == Check::Sample {
        COUNTDOWNS.iter().for_each(|countdown| countdown.0.store(interval(), Relaxed));
    }
    // A quarter of the mappings that are left, at two for a block.
    let most_guarded = (spare_mappings() / 4 / 2).min(MOST_GUARDED);
    POLICY.set(Policy { mode, most_guarded, counts }).ok()
}

fn spare_mappings() -> usize {
    const USUAL_LIMIT: usize = 65530;
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    let maps = std::fs::File::open("/proc/self/maps").map(BufReader::new);
    let used = maps.map_or(0, |maps| maps.split(b'\n').map_while(Result::ok).count());
    limit.trim().parse().unwrap_or(USUAL_LIMIT).saturating_sub(used)
}

/// Whether a block of this many pages gets a guard. If so, [`forget`] must follow when it ends.
#[inline]
pub(super) fn choose(stack: StackId, pages: usize, patience: &Cell<u32>) -> Option<Guard> {
    let policy = POLICY.get()?;
    let count = policy.counts.get(stack.0 as usize)?;
    let (made, cost) = (count.load(Relaxed), 1 + pages as i64 / 4);
    let is_sampling = policy.mode == Check::Sample;
    if is_sampling {
        let bytes = (PAGES.load(Relaxed) + pages) * arena::page();
        let has_room = bytes <= MOST_SAMPLED_BYTES && made < MOST_SAMPLED_PER_STACK;
        has_room.then(|| SAMPLES.charge(cost - 1))?;
    } else {
        if made < BUSY {
            count.store(made + 1, Relaxed);
        }
        let ration = if made < BUSY { &QUIET_STACKS } else { &BUSY_STACKS };
        if made >= NEW && !ration.take(cost, patience) {
            return None;
        }
    }
    // The last quarter is kept for new stacks.
    if GUARDED.load(Relaxed) >= policy.most_guarded / 4 * if made < NEW { 4 } else { 3 } {
        lack_mappings();
        return None;
    }
    GUARDED.fetch_add(1, Relaxed);
    PAGES.fetch_add(pages, Relaxed);
    count.fetch_add(is_sampling.into(), Relaxed);
    // Overflows are far more common, and a test must find one at the first try.
    let is_before = (is_sampling || made >= NEW) && random().is_multiple_of(8);
    Some(if is_before { Guard::Before } else { Guard::After })
}

pub(super) fn forget(stack: StackId, pages: usize) {
    GUARDED.fetch_sub(1, Relaxed);
    PAGES.fetch_sub(pages, Relaxed);
    let sampling = POLICY.get().filter(|policy| policy.mode == Check::Sample);
    if let Some(count) = sampling.and_then(|policy| policy.counts.get(stack.0 as usize)) {
        count.fetch_sub(1, Relaxed);
    }
}

pub(super) fn is_busy(stack: StackId) -> bool {
    let count = POLICY.get().and_then(|policy| policy.counts.get(stack.0 as usize));
    count.is_some_and(|count| count.load(Relaxed) >= BUSY)
}

#[cold]
pub(super) fn lack_mappings() {
    note(
        "guard pages for some blocks: the checks had used their share of vm.max_map_count, so cheaper checks took over",
    );
}

/// An allowance that comes back with time.
pub(super) struct Ration {
    left: AtomicI64,
    /// In milliseconds.
    refilled_at: AtomicU64,
    most: i64,
    per_second: i64,
}

impl Ration {
    pub const fn new(most: i64, per_second: i64) -> Self {
        Self { left: AtomicI64::new(most), refilled_at: AtomicU64::new(0), most, per_second }
    }

    /// It may go into debt. `patience` counts the refusals until the clock is read again.
    #[inline]
    pub fn take(&self, cost: i64, patience: &Cell<u32>) -> bool {
        const REFUSALS: u32 = 63;
        if self.left.load(Relaxed) <= 0 {
            let is_due = patience.replace(patience.get().checked_sub(1).unwrap_or(REFUSALS)) == 0;
            if !is_due || !self.refill() {
                return false;
            }
        }
        self.charge(cost);
        true
    }

    pub fn charge(&self, cost: i64) {
        self.left.fetch_sub(cost, Relaxed);
    }

    #[cold]
    fn refill(&self) -> bool {
        const PERIOD: u64 = 20;
        let (now, last) = (os::uptime().as_millis() as u64, self.refilled_at.load(Relaxed));
        if now >= last + PERIOD
            && self.refilled_at.compare_exchange(last, now, Relaxed, Relaxed).is_ok()
        {
            let earned = if last == 0 { 0 } else { (now - last) as i64 * self.per_second / 1000 };
            self.left.fetch_add(earned.min(self.most), Relaxed);
        }
        self.left.load(Relaxed) > 0
    }
}

#[repr(align(64))]
struct Countdown(AtomicU32);

/// Threads mostly have one to themselves, and a lost count does no harm.
static COUNTDOWNS: [Countdown; 128] = [const { Countdown(AtomicU32::new(0)) }; 128];

#[inline(always)]
fn countdown() -> &'static AtomicU32 {
    let hash = ((machine::thread_pointer().0 >> 12) as u32).wrapping_mul(0x9e37_79b9);
    &COUNTDOWNS[(hash >> 25) as usize].0
}

/// All that `sample` adds to most allocations. With `on` the countdowns stay at zero.
#[inline(always)]
pub(super) fn is_candidate() -> bool {
    let countdown = countdown();
    countdown.load(Relaxed).checked_sub(1).map(|left| countdown.store(left, Relaxed)).is_none()
}

/// Says whether a candidate goes on, and starts the next interval.
#[inline]
pub(super) fn admit_candidate() -> bool {
    is_on() || admit_sample()
}

/// A candidate pays even if it gets no guard, since its stack is taken to decide that.
#[cold]
fn admit_sample() -> bool {
    let is_admitted = SAMPLES.take(1, &Cell::new(0));
    countdown().store(interval() * if is_admitted { 1 } else { LULL }, Relaxed);
    is_admitted
}

#[inline]
pub(super) fn is_on() -> bool {
    POLICY.get().is_some_and(|policy| policy.mode == Check::On)
}

fn interval() -> u32 {
    (random() % (2 * MEAN_INTERVAL)) as u32
}

/// Each process of a fleet must pick other blocks, so the clock is mixed in.
fn random() -> u64 {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let seed = CALLS.fetch_add(ODD, Relaxed) ^ os::uptime().as_nanos() as u64;
    (seed ^ seed >> 32).wrapping_mul(ODD) >> 32
}
