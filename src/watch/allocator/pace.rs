//! How far apart samples are: as close as the time they take and the room they need allow.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

/// In bytes. Each level doubles it.
const SHORTEST_INTERVAL: u64 = 64 << 10;
/// Sampling may take one part in this many of one core's time.
const TIME_SHARE: u64 = 1000;
/// Each time sampling runs this many nanoseconds ahead of its share, the interval doubles...
const DEBT_PER_LEVEL: u64 = 2_000_000_000;
/// ...up to 16 MiB, beyond which a profile would say little.
const HIGHEST_LEVEL_FOR_TIME: u64 = 8;
/// A sample that seems to take longer than this was interrupted.
const LONGEST_SAMPLE: u64 = 100_000;
/// The interval also doubles with the heap, so that the table has room for 2 TiB.
const SAMPLES_PER_LEVEL: u64 = 512;

/// In nanoseconds. Unlike `Instant` this fits in an atomic, and a jump of the clock is harmless here.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

pub(super) struct Pace {
    /// When the samples taken so far will have been within their share of the time.
    paid_until: AtomicU64,
    level: AtomicU64,
}

impl Pace {
    pub const fn new() -> Self {
        Self { paid_until: AtomicU64::new(0), level: AtomicU64::new(0) }
    }

    /// The bytes from one sample to the next. Only want of room makes it longer than `wish`.
    pub fn interval(&self, now: u64, live_samples: u64, wish: u64) -> u64 {
        let for_room = (live_samples / SAMPLES_PER_LEVEL)
            .min(super::table::SAMPLES as u64 / SAMPLES_PER_LEVEL);
        let level = for_room.max(self.debt(now) / DEBT_PER_LEVEL);
        if self.level.load(Relaxed) != level {
            self.level.store(level, Relaxed);
        }
        wish.clamp(SHORTEST_INTERVAL << for_room, SHORTEST_INTERVAL << level)
    }

    /// The longest [`Self::interval`] when it was last asked, without reading the clock.
    pub fn last_interval(&self) -> u64 {
        SHORTEST_INTERVAL << self.level.load(Relaxed)
    }

    /// Accounts for the time that one sample took.
    pub fn charge(&self, start: u64, end: u64) {
        let cost = end.saturating_sub(start).min(LONGEST_SAMPLE) * TIME_SHARE;
        self.paid_until.store(end.saturating_add(self.debt(end) + cost), Relaxed);
    }

    fn debt(&self, now: u64) -> u64 {
        let most = (HIGHEST_LEVEL_FOR_TIME + 1) * DEBT_PER_LEVEL - 1;
        self.paid_until.load(Relaxed).saturating_sub(now).min(most)
    }
}
