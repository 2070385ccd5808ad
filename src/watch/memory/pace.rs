//! How long the watcher sleeps, and what wakes it.

use std::time::{Duration, Instant};

use super::danger::margin;
use super::threshold::Threshold;
use crate::handler::limits::{Limits, Reading};
use crate::handler::own_threads;

/// The longest sleep. It bounds how late a neighbour's growth is seen.
pub(super) const REST: Duration = Duration::from_secs(1);
const SHORTEST: Duration = Duration::from_millis(1);
/// Sleeps this long cost too little to be worth avoiding.
const CHEAP: Duration = Duration::from_millis(500);
/// Bytes a second: four threads on small pages.
const FASTEST_GROWTH: f64 = (8u64 << 30) as f64;
/// Huge pages can be taken this many times faster. Always looking so often would cost an idle host too much,
/// so it is done for a while after each new peak in size.
const HUGE_FASTER: u32 = 4;
const AFTER_A_PEAK: Duration = Duration::from_millis(250);
const SMALLEST_RISE: u64 = 1 << 20;
/// The kernel's own memory passes a threshold without a word, so growth this many times slower is still looked for.
const KERNEL_SLOWER: u64 = 16;

#[derive(Default)]
pub(super) struct Pace {
    threshold: Option<Threshold>,
    /// The scope and limit that it was registered for.
    registered: (usize, u64),
    /// The most that the process has held, and since when.
    peak: Option<(u64, Instant)>,
}

/// How long so many times the fastest growth takes to use up `bytes`.
fn time_to_take(bytes: u64, times: u32) -> Duration {
    (Duration::from_secs_f64(bytes as f64 / FASTEST_GROWTH).max(SHORTEST) / times).min(REST)
}

/// The charge at which the kernel wakes us: early enough to see which thread is growing.
fn mark(limit: u64) -> u64 {
    limit - margin(limit) * 5 / 4
}

impl Pace {
    /// Takes in the size of the process.
    pub fn follow(&mut self, own: u64, now: Instant) {
        if self.peak.is_none_or(|(peak, _)| own >= peak + SMALLEST_RISE) {
            self.peak = Some((own, now));
        }
    }

    /// How long this process may take to use up `bytes`.
    fn period(&self, bytes: u64, now: Instant) -> Duration {
        match self.peak.is_some_and(|(_, since)| now - since < AFTER_A_PEAK) {
            true => time_to_take(bytes, HUGE_FASTER),
            false => time_to_take(bytes, 1),
        }
    }

    /// Asks the kernel to watch a cgroup for us, if that saves polling. We are blind meanwhile, for
    /// some milliseconds, so the process should be calm.
    pub fn delegate(&mut self, limits: &Limits, scope: usize, reading: &Reading) {
        if !self.is_registered(scope, reading)
            && time_to_take(reading.headroom, 1) < CHEAP
            && reading.charged < mark(reading.limit)
        {
            self.threshold = Threshold::register(limits, scope, mark(reading.limit));
            self.registered = (scope, reading.limit);
        }
    }

    fn is_registered(&self, scope: usize, reading: &Reading) -> bool {
        self.threshold.is_some() && self.registered == (scope, reading.limit)
    }

    pub fn forget_threshold(&mut self) {
        self.threshold = None;
    }

    /// Whether the kernel will wake us before this limit is near. Page cache counts towards the
    /// charge, so in a cgroup that is full of it the kernel has nothing to tell.
    pub fn is_delegated(&self, scope: usize, reading: &Reading) -> bool {
        self.is_registered(scope, reading)
            && reading.charged + margin(reading.limit) / 8 < mark(reading.limit)
    }

    /// Sleeps for as long as the process cannot grow by `allowance` bytes, or by `unwatched` if that leaves out
    /// a limit that the kernel will tell us about.
    ///
    /// A timer on the process's CPU clock would spare an idle process most wake-ups, but while one runs the
    /// kernel updates that clock only once a tick, which the host would see.
    pub fn sleep(&mut self, allowance: u64, unwatched: u64, longest: Duration) {
        let is_costly = |bytes| time_to_take(bytes, 1) < CHEAP;
        let can_wait = is_costly(allowance) && !is_costly(unwatched);
        let now = Instant::now();
        match self.threshold.as_ref().filter(|_| can_wait) {
            Some(known) => {
                let for_kernel = time_to_take(allowance.saturating_mul(KERNEL_SLOWER), 1);
                if known.wait(self.period(unwatched, now).min(longest).min(for_kernel)).is_none() {
                    self.threshold = None
                }
            }
            None => own_threads::sleep(self.period(allowance, now).min(longest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_peak_quickens_the_pace() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let sizes = [(0, 50), (300, 50), (400, 10), (500, 50), (600, 52), (800, 20), (900, 52)];
        let periods = sizes.map(|(milliseconds, mib)| {
            let now = start + Duration::from_millis(milliseconds);
            pace.follow(mib << 20, now);
            pace.period(1 << 30, now).as_millis()
        });
        assert_eq!(periods, [31, 125, 125, 125, 31, 31, 125]);
    }
}
