//! How long the watcher sleeps, and what wakes it.

use std::time::{Duration, Instant};

use super::alarm::margin;
use crate::sys::memory::{Limits, Reading, Threshold, Waiter, process_cpu_time};

/// The longest sleep. It bounds how late a neighbour's growth is seen.
pub(super) const REST: Duration = Duration::from_secs(1);
const SHORTEST: Duration = Duration::from_millis(1);
/// Sleeps this long cost too little to be worth avoiding.
const CHEAP: Duration = Duration::from_millis(500);
/// Bytes a second: one thread on huge pages, or four on small ones.
const FASTEST_GROWTH: f64 = (8u64 << 30) as f64;
/// A process is idle if it runs for less than this part of the time.
const IDLE_SHARE: u32 = 20;

pub(super) struct Pace {
    waiter: Waiter,
    threshold: Option<Registered>,
    /// The last reading of the process's processor time, and when it was taken.
    clock: (Duration, Instant),
    idle: bool,
}

struct Registered {
    threshold: Threshold,
    scope: usize,
    limit: u64,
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
    pub fn new() -> Self {
        let clock = (process_cpu_time(), Instant::now());
        Self { waiter: Waiter::new(), threshold: None, clock, idle: false }
    }

    /// Asks the kernel to watch a cgroup for us, if that saves polling. We are blind meanwhile, for
    /// some milliseconds, so the process should be calm.
    pub fn delegate(&mut self, limits: &Limits, scope: usize, reading: &Reading) {
        let registered = self.threshold.as_ref().map(|known| (known.scope, known.limit));
        if registered != Some((scope, reading.limit))
            && time_to_take(reading.headroom) < CHEAP
            && reading.charged < mark(reading.limit)
        {
            let threshold = Threshold::register(limits, scope, mark(reading.limit));
            self.threshold =
                threshold.map(|threshold| Registered { threshold, scope, limit: reading.limit });
        }
    }

    pub fn forget_threshold(&mut self) {
        self.threshold = None;
    }

    /// Whether the kernel will wake us before this limit is near. Page cache counts towards the
    /// charge, so in a cgroup that is full of it the kernel has nothing to tell.
    pub fn is_delegated(&self, scope: usize, reading: &Reading) -> bool {
        self.threshold
            .as_ref()
            .is_some_and(|known| (known.scope, known.limit) == (scope, reading.limit))
            && reading.charged + margin(reading.limit) / 8 < mark(reading.limit)
    }

    /// Sleeps for as long as the process cannot grow by `leash` bytes. `undelegated` is the leash
    /// without the limit that the kernel watches.
    pub fn sleep(&mut self, leash: u64, undelegated: u64) {
        let (time, longer) = (time_to_take(leash), time_to_take(undelegated));
        if time >= CHEAP {
            std::thread::sleep(time);
        } else if let Some(known) = self.threshold.as_ref().filter(|_| longer >= CHEAP) {
            if known.threshold.wait(longer).is_none() {
                self.threshold = None;
            }
        } else if self.is_idle() {
            // Taking memory takes processor time. While such a timer runs the kernel coarsens the
            // process's own CPU clock to its tick, so a busy process is polled instead.
            self.waiter.until_busy(time, REST);
        } else {
            std::thread::sleep(time);
        }
    }

    fn is_idle(&mut self) -> bool {
        let (used_before, then) = self.clock;
        // Reading the clock visits every thread, so a busy process is not asked often.
        if self.idle || then.elapsed() > REST / 10 {
            let used = process_cpu_time();
            self.idle = used.saturating_sub(used_before) < then.elapsed() / IDLE_SHARE;
            self.clock = (used, Instant::now());
        }
        self.idle
    }
}
