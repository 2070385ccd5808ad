//! How long the watcher sleeps, and what wakes it.

use std::time::{Duration, Instant};

use super::alarm::margin;
use super::wires::NEAR;
use crate::handler::tripwire::time_to_take;
use crate::sys::memory::{Limits, Reading, Threshold, Waiter, process_cpu_time};

/// The longest sleep. It bounds how late a neighbour's growth is seen.
pub(super) const REST: Duration = Duration::from_secs(1);
/// Sleeps this long cost too little to be worth avoiding.
const CHEAP: Duration = Duration::from_millis(500);
/// The longest sleep in a busy process whose threads watch their own growth.
const RELAXED: Duration = Duration::from_millis(250);
/// How fast growth that has ended is forgotten.
const HALF_LIFE: Duration = Duration::from_millis(100);
/// Bytes a second that a process is taken to grow by, until it has been seen to do otherwise.
const YOUNG_SPEED: f64 = 1e9;
/// A process is idle if it runs for less than this part of the time.
const IDLE_SHARE: u32 = 20;

pub(super) struct Pace {
    waiter: Waiter,
    threshold: Option<Registered>,
    /// The last reading of the process's processor time, and when it was taken.
    clock: (Duration, Instant),
    idle: bool,
    /// The last leash, and when it was given.
    leash: (u64, Instant),
    /// Bytes a second by which it has been shrinking.
    speed: f64,
}

struct Registered {
    threshold: Threshold,
    scope: usize,
    limit: u64,
    mark: u64,
}

impl Pace {
    pub fn new() -> Self {
        let now = Instant::now();
        let (waiter, clock) = (Waiter::new(), (process_cpu_time(), now));
        Self { waiter, threshold: None, clock, idle: false, leash: (0, now), speed: YOUNG_SPEED }
    }

    /// Asks the kernel to watch a cgroup for us, if that saves polling. We are blind meanwhile, for
    /// some milliseconds, so the process should be calm.
    pub fn delegate(&mut self, limits: &Limits, scope: usize, reading: &Reading, is_wired: bool) {
        let limit = reading.limit;
        // Early enough to see which thread is growing, and to set the wires.
        let mark =
            limit.saturating_sub((margin(limit) * 5 / 4).max(if is_wired { 0 } else { NEAR }));
        let registered = self.threshold.as_ref().map(|known| (known.scope, known.mark));
        if registered != Some((scope, mark))
            && time_to_take(reading.headroom) < CHEAP
            && reading.charged < mark
        {
            let threshold = Threshold::register(limits, scope, mark);
            self.threshold =
                threshold.map(|threshold| Registered { threshold, scope, limit, mark });
        }
    }

    pub fn forget_threshold(&mut self) {
        self.threshold = None;
    }

    /// Whether the kernel will wake us before this limit is near. Page cache counts towards the
    /// charge, so in a cgroup that is full of it the kernel has nothing to tell.
    pub fn is_delegated(&self, scope: usize, reading: &Reading) -> bool {
        self.threshold.as_ref().is_some_and(|known| {
            (known.scope, known.limit) == (scope, reading.limit)
                && reading.charged + margin(reading.limit) / 8 < known.mark
        })
    }

    /// Sleeps for as long as the process cannot grow by `leash` bytes. `undelegated` is the leash
    /// without the limit that the kernel watches.
    pub fn sleep(&mut self, leash: u64, undelegated: u64, is_self_watching: bool) {
        let [time, longer] = [leash, undelegated].map(|bytes| time_to_take(bytes).min(REST));
        let at_present_speed = self.time_at_present_speed(leash).max(time);
        if time >= CHEAP {
            self.waiter.sleep(time);
        } else if let Some(known) = self.threshold.as_ref().filter(|_| longer >= CHEAP) {
            if self.waiter.until_passed(&known.threshold, longer).is_none() {
                self.threshold = None;
            }
        } else if self.is_idle() {
            // Taking memory takes processor time. While such a timer runs the kernel coarsens the
            // process's own CPU clock to its tick, so a busy process is polled instead.
            self.waiter.until_busy(time, at_present_speed);
        } else if is_self_watching {
            self.waiter.sleep(at_present_speed.min(RELAXED).max(time));
        } else {
            self.waiter.sleep(time);
        }
    }

    /// How long a quarter of the leash would last. CPU timers miss a neighbour's growth, and a leak
    /// that sleeps through every tick of the kernel.
    fn time_at_present_speed(&mut self, leash: u64) -> Duration {
        let (before, then) = std::mem::replace(&mut self.leash, (leash, Instant::now()));
        let elapsed = then.elapsed().max(Duration::from_millis(1));
        let remembered = self.speed / (1.0 + elapsed.div_duration_f64(HALF_LIFE));
        self.speed = remembered.max(before.saturating_sub(leash) as f64 / elapsed.as_secs_f64());
        Duration::try_from_secs_f64(leash as f64 / 4.0 / self.speed).map_or(REST, |it| it.min(REST))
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
