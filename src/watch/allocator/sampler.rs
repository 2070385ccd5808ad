//! Picks the allocations to sample, and says how many bytes each one stands for.
//!
//! First a hash of its address makes a block a candidate, with a chance in proportion to its size. That
//! takes three instructions and no memory, and gives the same answer when the block is freed. It cannot
//! be the only step: a busy address that it picked would be sampled on every use.
//!
//! Then the bytes that candidates stand for are cut into stretches, and one byte of each is drawn at
//! random. The block that has it stands for the whole stretch. Every byte has the same chance, so sums
//! are unbiased whatever the program's rhythm. Each call site has stretches of its own, as far as the
//! stack pointer and the size tell sites apart, so one site's churn does not blur another's leak.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use super::table::SAMPLES;

/// There is one candidate in every 4 KiB.
const CANDIDATE_BITS: u32 = 12;
/// 2^32 over the golden ratio, which spreads evenly spaced numbers evenly.
const GOLDEN: u32 = 0x9e37_79b9;
const THREAD_BITS: u32 = 7;
/// Lanes for each thread. A prime, since frames and sizes come in round numbers.
const SITES: usize = 31;
/// Two threads' frames are rarely within 64 KiB of each other.
const STACK_REGION_BITS: u32 = 16;

/// True for null too, so that a failure needs no test of its own.
#[inline(always)]
pub(super) fn is_candidate(block: usize, size: usize) -> bool {
    // Blocks are spaced in multiples of 16.
    let hash = (block as u32).wrapping_mul(GOLDEN / 16) >> (32 - CANDIDATE_BITS);
    (hash as usize) < size
}

/// The bytes that a candidate stands for.
pub(super) fn candidate_weight(size: usize) -> u64 {
    size.max(1 << CANDIDATE_BITS) as u64
}

/// Gives each thread its lanes, found from its stack address. The first use of a thread-local
/// variable in a shared library calls `malloc`, and aborts the process if that fails.
pub(super) struct Sampler {
    lanes: [Lane; SITES << THREAD_BITS],
    /// The lane of each sample, by their numbers.
    origins: [AtomicU16; SAMPLES],
}

impl Sampler {
    pub const fn new() -> Self {
        // SAFETY: it holds nothing but atomic integers.
        unsafe { std::mem::zeroed() }
    }

    pub fn lane_number(stack_address: usize, size: usize) -> usize {
        let region = (stack_address >> STACK_REGION_BITS) as u32;
        let thread = region.wrapping_mul(GOLDEN) >> (32 - THREAD_BITS);
        let site = stack_address as u32 / 16 + 7 * (size | 1).ilog2();
        thread as usize * SITES + site as usize % SITES
    }

    pub fn lane(&self, number: usize) -> &Lane {
        &self.lanes[number.min(self.lanes.len() - 1)]
    }

    /// A lane whose samples live on keeps its stretches to a thirty-second of what it holds...
    pub fn note_taken(&self, sample: usize, lane: usize, weight: u64) {
        self.origins[sample % SAMPLES].store(lane as u16, Relaxed);
        self.lane(lane).wish.fetch_add(weight / 32, Relaxed);
    }

    /// ...and one that frees them soon asks for the longest.
    pub fn note_freed(&self, sample: usize, weight: u64) {
        let lane = self.origins[sample % SAMPLES].load(Relaxed);
        self.lane(lane.into()).wish.fetch_add(weight / 2, Relaxed);
    }
}

/// A place in a stream of bytes. Threads that share a lane may lose each other's updates, which
/// only adds noise.
#[derive(Default)]
pub(super) struct Lane {
    /// How many bytes come before the drawn one.
    countdown: AtomicU64,
    /// The length of the stretch that the drawn byte is in.
    stretch: AtomicU64,
    /// How much of that stretch is left, from the drawn byte on.
    rest: AtomicU64,
    wish: AtomicU64,
}

impl Lane {
    /// How long its next stretch may be, when samples are short of time.
    pub fn wish(&self) -> u64 {
        self.wish.load(Relaxed)
    }

    /// Counts `size` bytes, unless the drawn byte is among them.
    pub fn passes(&self, size: u64) -> bool {
        let left = self.countdown.load(Relaxed).checked_sub(size);
        left.map(|left| self.countdown.store(left, Relaxed)).is_some()
    }

    /// The bytes that an allocation which did not pass stands for. New stretches are `interval` long.
    /// A new lane has drawn nothing yet, so its first answer may be zero.
    pub fn weigh(&self, size: u64, interval: u64, entropy: u64) -> u64 {
        let mut random = entropy ^ self.rest.load(Relaxed);
        // Both count from the start of this allocation.
        let mut drawn = self.countdown.load(Relaxed);
        let mut stretch_end = drawn.saturating_add(self.rest.load(Relaxed));
        let mut stretch = self.stretch.load(Relaxed);
        let mut weight = 0u64;
        while drawn < size {
            weight = weight.saturating_add(stretch);
            random = scramble(random);
            drawn = stretch_end.saturating_add(random % interval);
            stretch_end = stretch_end.saturating_add(interval);
            stretch = interval;
        }
        self.countdown.store(drawn - size, Relaxed);
        self.stretch.store(stretch, Relaxed);
        self.rest.store(stretch_end - drawn, Relaxed);
        weight
    }
}

/// One step of SplitMix64.
pub(super) fn scramble(state: u64) -> u64 {
    let word = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

#[cfg(test)]
mod tests {
    use harness::Random;

    use super::*;

    /// Allocates `sizes` in turn, again and again, and compares each one's estimate with the truth.
    fn assert_unbiased(sizes: &[u64], interval: impl Fn(&mut Random) -> u64) {
        const ROUNDS: u64 = 400_000;
        let (lane, mut random) = (Lane::default(), Random(1));
        let mut estimates = vec![0; sizes.len()];
        for _ in 0..ROUNDS {
            for (&size, estimate) in sizes.iter().zip(&mut estimates) {
                if !lane.passes(size) {
                    *estimate += lane.weigh(size, interval(&mut random), random.word());
                }
            }
        }
        for (&size, estimate) in sizes.iter().zip(estimates) {
            let ratio = estimate as f64 / (size * ROUNDS) as f64;
            assert!((0.96..1.04).contains(&ratio), "size {size} of {sizes:?}: {ratio}");
        }
    }

    #[test]
    fn a_rhythm_that_divides_the_interval_cannot_hide_an_allocation() {
        assert_unbiased(&[32, 96, 128], |_| 1024);
    }

    #[test]
    fn sizes_around_the_interval_are_weighed_fairly_while_it_changes() {
        assert_unbiased(&[64, 700, 1024, 1500, 64, 9000], |random| 256 << random.below(4));
    }

    #[test]
    fn candidates_stand_for_the_bytes_of_evenly_spaced_blocks() {
        const HELD: usize = 16 << 20;
        for size in [24, 100, 1000, 5000] {
            for spacing in (size..size + 1500).filter(|spacing| spacing % 8 == 0).step_by(7) {
                let blocks = (0..HELD / size).map(|number| 0x7f12_3456_7890 + number * spacing);
                let candidates = blocks.filter(|&block| is_candidate(block, size)).count();
                let ratio = candidates as f64 * candidate_weight(size) as f64 / HELD as f64;
                assert!((0.97..1.03).contains(&ratio), "{size} bytes every {spacing}: {ratio}");
            }
        }
        assert!(is_candidate(0, 1));
    }
}
