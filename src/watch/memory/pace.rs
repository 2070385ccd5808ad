//! How long the watcher sleeps, and what wakes it.

use std::time::Duration;

use super::danger::margin;
use super::threshold::Threshold;
use crate::handler::limits::{Limits, Reading};
use crate::handler::own_threads;

/// The longest sleep. It bounds how late a neighbour's growth is seen.
pub(super) const REST: Duration = Duration::from_secs(1);
const SHORTEST: Duration = Duration::from_millis(1);
/// Sleeps this long cost too little to be worth avoiding.
const CHEAP: Duration = Duration::from_millis(500);
/// Bytes a second: one thread on huge pages, or four on small ones.
const FASTEST_GROWTH: f64 = (8u64 << 30) as f64;
/// The kernel's own memory passes a threshold without a word, so growth this many times slower is still looked for.
const KERNEL_SLOWER: u64 = 16;

#[derive(Default)]
pub(super) struct Pace {
    threshold: Option<Threshold>,
    /// The scope and limit that it was registered for.
    registered: (usize, u64),
}

/// How long the fastest growth takes to use up `bytes`.
fn time_to_take(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / FASTEST_GROWTH).clamp(SHORTEST, REST)
}

/// The charge at which the kernel wakes us: early enough to see which thread is growing.
fn mark(limit: u64) -> u64 {
    limit - margin(limit) * 5 / 4
}

impl Pace {
    /// Asks the kernel to watch a cgroup for us, if that saves polling. We are blind meanwhile, for
    /// some milliseconds, so the process should be calm.
    pub fn delegate(&mut self, limits: &Limits, scope: usize, reading: &Reading) {
        if !self.is_registered(scope, reading)
            && time_to_take(reading.headroom) < CHEAP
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
        let (time, longer) = (time_to_take(allowance), time_to_take(unwatched));
        let for_kernel = time_to_take(allowance.saturating_mul(KERNEL_SLOWER));
        match self.threshold.as_ref().filter(|_| time < CHEAP && longer >= CHEAP) {
            Some(known) if known.wait(longer.min(longest).min(for_kernel)).is_none() => {
                self.threshold = None
            }
            Some(_) => {}
            None => own_threads::sleep(time.min(longest)),
        }
    }
}
