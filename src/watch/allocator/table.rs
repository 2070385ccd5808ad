//! The live samples, in tables of a fixed size that need no lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::sampler::scramble;

/// Changes with the layout of [`Profile`]. The reporter may come from another copy of lastgasp.
pub(crate) const VERSION: u64 = u64::from_le_bytes(*b"lgheap01");
pub(crate) const SAMPLES: usize = 8192;
pub(crate) const DEPTH: usize = 60;
pub(crate) const FAILURES: usize = 64;

/// What the reporter reads, from outside and at any instant.
#[repr(C)]
pub(crate) struct Profile {
    pub version: AtomicU64,
    /// No sample from this number on was ever used. The lowest free one is taken first, so the pages
    /// beyond stay untouched.
    pub used: AtomicU64,
    /// Samples that there was no room for.
    pub dropped: AtomicU64,
    live: AtomicU64,
    /// Each thread's last, at its id modulo the length.
    pub failures: [Failure; FAILURES],
    /// One bit for each sample.
    taken: [AtomicU64; SAMPLES / 64],
    pub samples: [Sample; SAMPLES],
}

/// An allocation that failed.
#[repr(C)]
pub(crate) struct Failure {
    /// Written last.
    pub thread: AtomicU64,
    pub size: AtomicU64,
}

#[repr(C)]
pub(crate) struct Sample {
    /// The bytes that it stands for. Written last; zero while the sample is free or unfinished.
    pub weight: AtomicU64,
    pub size: AtomicU64,
    pub depth: AtomicU64,
    block: AtomicU64,
    /// Return addresses, innermost first.
    pub frames: [AtomicU64; DEPTH],
}

impl Sample {
    pub(super) fn complete(&self, block: usize, size: u64, weight: u64, depth: usize) {
        self.block.store(block as u64, Relaxed);
        self.size.store(size, Relaxed);
        self.depth.store(depth as u64, Relaxed);
        self.weight.store(weight, Release);
    }
}

impl Profile {
    pub(super) const fn new() -> Self {
        // SAFETY: it holds nothing but atomic integers.
        unsafe { std::mem::zeroed() }
    }

    /// Writes the version, and says whether this was the first time.
    pub(super) fn stamp(&self) -> bool {
        self.version.swap(VERSION, Relaxed) == 0
    }

    pub(super) fn live(&self) -> u64 {
        self.live.load(Relaxed)
    }

    /// The free sample with the lowest number.
    pub(super) fn claim(&self) -> Option<(usize, &Sample)> {
        let take_lowest = |bits: u64| bits.checked_add(1).map(|carried| bits | carried);
        let number = self.taken.iter().enumerate().find_map(|(word, bits)| {
            let before = bits.fetch_update(Acquire, Relaxed, take_lowest).ok()?;
            Some(word * 64 + before.trailing_ones() as usize)
        })?;
        self.live.fetch_add(1, Relaxed);
        self.used.fetch_max(number as u64 + 1, Relaxed);
        Some((number, self.sample(number)))
    }

    /// Returns the bytes that the sample stood for.
    pub(super) fn release(&self, number: usize) -> u64 {
        let weight = self.sample(number).weight.swap(0, Relaxed);
        self.live.fetch_sub(1, Relaxed);
        self.taken[number % SAMPLES / 64].fetch_and(!(1 << (number % 64)), Release);
        weight
    }

    pub(super) fn note_dropped(&self) {
        self.dropped.fetch_add(1, Relaxed);
    }

    pub(super) fn note_failure(&self, thread: u64, size: u64) {
        const BEING_WRITTEN: u64 = u64::MAX;
        let failure = &self.failures[thread as usize % FAILURES];
        if failure.thread.swap(BEING_WRITTEN, Acquire) != BEING_WRITTEN {
            failure.size.store(size, Relaxed);
            failure.thread.store(thread, Release);
        }
    }

    /// The modulo leaves no way to panic.
    fn sample(&self, number: usize) -> &Sample {
        &self.samples[number % SAMPLES]
    }
}

const COUNTS: usize = 1 << 16;
/// Blocks that are freed together lie together, so their counts should share a cache line.
const BYTES_PER_COUNT: usize = 1024;
const ENTRIES: usize = 2 * SAMPLES;
/// How far from its first choice an entry may be.
const REACH: usize = 32;

/// Finds the sample of a block that is being freed.
pub(super) struct Index {
    /// How many sampled blocks have addresses that come here. One that reaches the top stays there.
    counts: [AtomicU8; COUNTS],
    /// A tag made from the block's address, above the sample's number; or zero.
    entries: [AtomicU32; ENTRIES],
}

impl Index {
    pub const fn new() -> Self {
        // SAFETY: it holds nothing but atomic integers.
        unsafe { std::mem::zeroed() }
    }

    /// False for nearly every block that has no sample. Whatever handed the block to this thread also
    /// made its count visible.
    #[inline]
    pub fn may_hold(&self, block: usize) -> bool {
        self.count(block).load(Relaxed) != 0
    }

    pub fn insert(&self, block: usize, number: usize) -> bool {
        let (tag, mut entries) = self.places(block);
        let value = tag << 16 | number as u32;
        let placed =
            entries.any(|entry| entry.compare_exchange(0, value, Release, Relaxed).is_ok());
        if placed {
            self.adjust_count(block, 1);
        }
        placed
    }

    /// The number of the block's sample, which stays taken. Only the block's owner calls this.
    pub fn remove(&self, block: usize, profile: &Profile) -> Option<usize> {
        if !self.may_hold(block) {
            return None;
        }
        let (tag, mut entries) = self.places(block);
        let number = entries.find_map(|entry| {
            let value = entry.load(Acquire);
            let number = usize::from(value as u16);
            let found = value >> 16 == tag
                && profile.sample(number).block.load(Relaxed) == block as u64
                && entry.compare_exchange(value, 0, Relaxed, Relaxed).is_ok();
            found.then_some(number)
        })?;
        self.adjust_count(block, -1);
        Some(number)
    }

    fn count(&self, block: usize) -> &AtomicU8 {
        &self.counts[block / BYTES_PER_COUNT % COUNTS]
    }

    fn adjust_count(&self, block: usize, change: i8) {
        let adjust = |count: u8| (count < u8::MAX).then(|| count.saturating_add_signed(change));
        self.count(block).fetch_update(Relaxed, Relaxed, adjust).ok();
    }

    /// The block's tag, which is never zero, and the entries that it may have.
    fn places(&self, block: usize) -> (u32, impl Iterator<Item = &AtomicU32>) {
        let hash = scramble(block as u64);
        let first = hash as usize % (ENTRIES - REACH);
        ((hash >> 48) as u32 | 1, self.entries[first..first + REACH].iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(index: &Index, profile: &Profile, block: usize) -> Option<usize> {
        let (number, sample) = profile.claim()?;
        sample.complete(block, 1, 1, 0);
        assert!(index.insert(block, number));
        Some(number)
    }

    #[test]
    fn a_full_table_refuses_more_and_gives_every_sample_back() {
        static PROFILE: Profile = Profile::new();
        static INDEX: Index = Index::new();
        // All of these share one count, which overflows.
        let block = |number: usize| (number + 1) * COUNTS * BYTES_PER_COUNT;
        for number in 0..SAMPLES {
            assert_eq!(add(&INDEX, &PROFILE, block(number)), Some(number));
        }
        assert!(PROFILE.claim().is_none());
        for number in 0..SAMPLES {
            assert_eq!(INDEX.remove(block(number) + 16, &PROFILE), None);
            assert!(INDEX.may_hold(block(number)));
            assert_eq!(INDEX.remove(block(number), &PROFILE), Some(number));
            PROFILE.release(number);
        }
        assert_eq!(add(&INDEX, &PROFILE, 4096), Some(0));
    }

    #[test]
    fn threads_never_get_each_others_samples() {
        static PROFILE: Profile = Profile::new();
        static INDEX: Index = Index::new();
        let work = |thread: usize| {
            for round in 1..200 {
                let blocks = (0..100).map(|slot| (round * 100 + slot) * 64 + thread * 16);
                let held: Vec<_> = blocks.map(|at| (at, add(&INDEX, &PROFILE, at))).collect();
                for (block, number) in held {
                    assert!(INDEX.may_hold(block));
                    assert_eq!(INDEX.remove(block, &PROFILE), number);
                    PROFILE.release(number.unwrap());
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|id| drop(scope.spawn(move || work(id)))));
        assert_eq!(PROFILE.live(), 0);
        assert!(PROFILE.used.load(Relaxed) <= 512);
        assert!(INDEX.counts.iter().all(|count| count.load(Relaxed) == 0));
    }
}
