//! Picks the allocations to sample, and says how many bytes each one stands for.
//!
//! First a hash of its address makes a block a candidate, with a chance in proportion to its size. That
//! takes three instructions and no memory, and gives the same answer when the block is freed. It cannot
//! be the only step: a busy address that it picked would be sampled on every use.
//!
//! Then the bytes that a thread's candidates stand for are cut into stretches, and one byte of each is
//! drawn at random. The block that has it stands for the whole stretch. Every byte has the same chance,
//! so sums are unbiased whatever the program's rhythm, and scatter less than with independent draws.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// There is one candidate in every 4 KiB.
const CANDIDATE_BITS: u32 = 12;
/// 2^32 over the golden ratio, which spreads evenly spaced numbers evenly.
const GOLDEN: u32 = 0x9e37_79b9;
const LANE_BITS: u32 = 8;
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

/// Gives each thread a countdown, found from its stack address. The first use of a thread-local
/// variable in a shared library calls `malloc`, and aborts the process if that fails.
pub(super) struct Sampler([Lane; 1 << LANE_BITS]);

impl Sampler {
    pub const fn new() -> Self {
        Self([const { Lane::new() }; 1 << LANE_BITS])
    }

    pub fn lane(&self, stack_address: usize) -> &Lane {
        let region = (stack_address >> STACK_REGION_BITS) as u32;
        &self.0[(region.wrapping_mul(GOLDEN) >> (32 - LANE_BITS)) as usize]
    }
}

/// One thread's place in its stream of bytes. Threads that share a lane may lose each other's
/// updates, which only adds noise.
#[repr(align(64))]
pub(super) struct Lane {
    /// How many bytes come before the drawn one.
    countdown: AtomicU64,
    /// The length of the stretch that the drawn byte is in.
    stretch: AtomicU64,
    /// How much of that stretch is left, from the drawn byte on.
    rest: AtomicU64,
}

impl Lane {
    const fn new() -> Self {
        Self { countdown: AtomicU64::new(0), stretch: AtomicU64::new(0), rest: AtomicU64::new(0) }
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
        let (lane, mut random) = (Lane::new(), Random(1));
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
