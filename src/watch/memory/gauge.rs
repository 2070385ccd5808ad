//! The latest figures. A survey reads every limit in full; a glance brings them up to date for a
//! few microseconds, by assuming that whatever grew since cannot be reclaimed.

use std::time::{Duration, Instant};

use super::danger::margin;
use super::own::{self, Footprint};
use crate::handler::limits::{Limits, Reading, SCOPES};

/// How long a reading that lags is corrected from an earlier one.
const LONGEST_LAG: Duration = Duration::from_secs(4);

pub(super) struct Gauge {
    pub limits: Limits,
    footprint: Footprint,
    surveyed: Survey,
    believed: [Option<Believed>; SCOPES],
    /// By scope. The headroom is never overstated by our own growth.
    pub readings: [Option<Reading>; SCOPES],
    /// What this process holds.
    pub own: u64,
    /// Its anonymous bytes and all its resident bytes.
    sizes: [u64; 2],
    /// The part of those that it has given back by `MADV_FREE`, and the time or size at which that is
    /// next counted.
    lazy: u64,
    next_lazy_count: (Instant, u64),
}

struct Survey {
    at: Instant,
    readings: [Option<Reading>; SCOPES],
    own: u64,
    sizes: [u64; 2],
}

/// The last reading of a scope that kept up with our own growth.
#[derive(Clone, Copy)]
struct Believed {
    at: Instant,
    reading: Reading,
    anonymous: u64,
}

impl Believed {
    /// What `now` should say, if it has missed growth of ours to `anonymous` bytes.
    fn correct(&self, now: Reading, anonymous: u64) -> Option<Reading> {
        let (then, ours) = (self.reading, anonymous.checked_sub(self.anonymous)?);
        // The charge is always fresh, but stays level once growth evicts page cache.
        let is_full = now.charged > now.limit - now.limit / 16;
        let confirmed = now.charged.checked_sub(then.charged);
        let grown = if is_full { ours } else { ours.min(confirmed?) };
        let headroom = then.headroom.saturating_sub(grown);
        (now.limit == then.limit && headroom + grown / 8 < now.headroom && grown > 0)
            .then_some(Reading { headroom, ..now })
    }
}

impl Gauge {
    pub fn new() -> Self {
        let readings = [None; SCOPES];
        let surveyed = Survey { at: Instant::now(), readings, own: 0, sizes: [0; 2] };
        let (limits, footprint) = (Limits::of_this_process(), Footprint::default());
        let believed = [None; SCOPES];
        let (lazy, next_lazy_count) = (0, (Instant::now(), 0));
        let mut gauge = Self {
            limits,
            footprint,
            surveyed,
            believed,
            readings,
            own: 0,
            sizes: [0; 2],
            lazy,
            next_lazy_count,
        };
        gauge.survey();
        gauge
    }

    pub fn since_survey(&self) -> Duration {
        self.surveyed.at.elapsed()
    }

    pub fn survey(&mut self) {
        self.sizes = self.footprint.glance().unwrap_or(self.sizes);
        let held = self.footprint.held().unwrap_or(self.own + self.lazy);
        self.readings = self.limits.survey();
        let (time, size) = self.next_lazy_count;
        let has_grown = self.sizes[0] >= size && self.has_lazy_pages();
        if has_grown || (Instant::now() >= time && (self.lazy > 0 || self.has_lazy_pages())) {
            self.count_lazy_pages();
        }
        self.own = held.saturating_sub(self.lazy);
        let anonymous = self.sizes[0].saturating_sub(self.lazy);
        for reading in self.readings.iter_mut().flatten().filter(|it| matters(it)) {
            // Ours that the cgroup takes for free, but that were written to again.
            let reused = anonymous.saturating_sub(reading.anonymous).min(reading.lazy);
            reading.anonymous += reused;
            reading.headroom = reading.headroom.saturating_sub(reused);
        }
        for (scope, reading) in self.all().filter(|&(scope, _)| self.limits.may_lag(scope)) {
            let believed = self.believed[scope].filter(|it| it.at.elapsed() < LONGEST_LAG);
            match believed.and_then(|believed| believed.correct(reading, anonymous)) {
                Some(corrected) => self.readings[scope] = Some(corrected),
                None => {
                    self.believed[scope] = Some(Believed { at: Instant::now(), reading, anonymous })
                }
            }
        }
        self.surveyed = Survey {
            at: Instant::now(),
            readings: self.readings,
            own: self.own,
            sizes: self.sizes,
        };
    }

    /// Whether enough was given back lazily to change a verdict.
    pub fn has_lazy_pages(&self) -> bool {
        self.all().any(|(_, reading)| matters(&reading))
    }

    /// This walks the page tables, so it is not due again until a thousand times as long has passed, or
    /// the process has grown.
    pub fn count_lazy_pages(&mut self) {
        let started = Instant::now();
        self.lazy = own::lazily_freed().unwrap_or(0);
        let step = self.all().map(|(_, reading)| margin(reading.limit) / 2).min().unwrap_or(0);
        self.next_lazy_count = (started + started.elapsed() * 1000, self.sizes[0] + step);
    }

    pub fn glance(&mut self) {
        self.sizes = self.footprint.glance().unwrap_or(self.sizes);
        let [anonymous, resident] = self.sizes;
        let [anonymous_before, resident_before] = self.surveyed.sizes;
        self.own = (self.surveyed.own + anonymous).saturating_sub(anonymous_before);
        // The resident size takes in shared memory, but stays level while files are evicted.
        let ours = anonymous.saturating_sub(anonymous_before);
        let ours = ours.max(resident.saturating_sub(resident_before));
        for (scope, before) in self.surveyed.readings.iter().enumerate() {
            self.readings[scope] = before.map(|before| {
                let charged = self.limits.charged(scope).unwrap_or(before.charged);
                let grown = ours.max(charged.saturating_sub(before.charged));
                Reading { headroom: before.headroom.saturating_sub(grown), charged, ..before }
            });
        }
    }

    /// Each limit's scope and reading.
    pub fn all(&self) -> impl Iterator<Item = (usize, Reading)> + use<> {
        self.readings.into_iter().enumerate().filter_map(|(scope, reading)| Some((scope, reading?)))
    }

    /// How much the process can take before any limit kills it.
    #[inline(never)]
    pub fn headroom(&self) -> u64 {
        self.all().map(|(_, reading)| reading.headroom).min().unwrap_or(u64::MAX)
    }
}

/// Whether a cgroup would be near its limit if its lazily freed pages were all in use again.
fn matters(reading: &Reading) -> bool {
    let margin = margin(reading.limit);
    reading.lazy > margin / 4 && reading.headroom < reading.lazy + 2 * margin
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cgroup of 256 MiB had 200 left while we held 50. Now we hold 150.
    fn corrected(charged: [u64; 2], headroom: u64) -> Option<u64> {
        let reading =
            |headroom, charged| Reading { limit: 256, headroom, charged, ..Reading::default() };
        let then =
            Believed { at: Instant::now(), reading: reading(200, charged[0]), anonymous: 50 };
        then.correct(reading(headroom, charged[1]), 150).map(|reading| reading.headroom)
    }

    #[test]
    fn counters_that_missed_our_growth_are_corrected() {
        assert_eq!(corrected([56, 156], 200), Some(100));
        assert_eq!(corrected([56, 156], 160), Some(100));
        assert_eq!(corrected([256, 255], 200), Some(100), "full of page cache");
    }

    #[test]
    fn fresh_counters_and_a_neighbour_that_shrank_are_believed() {
        assert_eq!(corrected([56, 156], 100), None);
        assert_eq!(corrected([156, 156], 200), None);
        assert_eq!(corrected([156, 106], 250), None);
    }
}
