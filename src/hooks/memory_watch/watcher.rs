//! The watcher's loop: look, judge, sleep.

use std::time::{Duration, Instant};

use super::alarm::{Alarm, margin};
use super::alert::{Alert, Limit, Standing};
use super::gauge::Gauge;
use super::history::History;
use super::pace::{Pace, REST};
use crate::config::Settings;
use crate::handler::pressure;
use crate::sys::memory::{Census, SCOPES, is_last_thread};

/// Limits are read again after this long at first, since a new process may still be moved into its
/// cgroup, and then ever more seldom.
const FIRST_REFRESH: Duration = Duration::from_millis(200);
const LAST_REFRESH: Duration = Duration::from_secs(10);
/// How often a machine with swap is surveyed, at most. No glance sees growth into swap.
const SWAP_SURVEY: Duration = Duration::from_millis(100);
/// How far past our own ceiling the fastest growth gets before we look.
const CEILING_OVERSHOOT: u64 = 16 << 20;
/// A process is calm if its present growth leaves it this many seconds.
const CALM: f64 = 10.0;

pub(super) struct Watcher {
    watch_kernel: bool,
    ceiling: Option<u64>,
    started: Instant,
    next_refresh: Duration,
    gauge: Gauge,
    alarms: [Alarm; SCOPES],
    history: History,
    census: Census,
    /// The nearness at the last census, while the process is near a limit.
    counted_at: Option<u64>,
    pace: Pace,
    standing: Option<Standing>,
    deadline: Duration,
}

impl Watcher {
    pub fn new(settings: &Settings) -> Self {
        Self {
            watch_kernel: settings.watch_memory,
            ceiling: settings.memory_limit,
            started: Instant::now(),
            next_refresh: FIRST_REFRESH,
            pace: Pace::new(),
            gauge: Gauge::new(),
            alarms: Default::default(),
            history: History::default(),
            census: Census::new(),
            counted_at: None,
            standing: None,
            deadline: settings.deadline,
        }
    }

    /// Returns only when no other thread is left.
    pub fn run(&mut self) {
        loop {
            let period = if self.gauge.limits.has_swap() { SWAP_SURVEY } else { REST * 9 / 10 };
            let mut survey = self.gauge.since_survey() >= period;
            if survey && is_last_thread() {
                return;
            }
            if !survey {
                self.gauge.glance();
                survey = self.nearness() == Some(0);
            }
            if self.started.elapsed() >= self.next_refresh {
                self.refresh();
                survey = true;
            }
            if survey {
                self.gauge.survey();
                // The limit may have been raised since it was last read.
                if self.nearness() == Some(0) {
                    self.refresh_limits();
                    self.gauge.survey();
                }
            }
            self.history.record(self.started.elapsed(), self.gauge.own);
            self.follow_threads();
            if !(survey && self.judge()) {
                self.sleep();
            }
        }
    }

    fn refresh_limits(&mut self) {
        if self.gauge.limits.refresh() {
            self.pace.forget_threshold();
        }
    }

    fn refresh(&mut self) {
        let now = self.started.elapsed();
        let is_first = self.next_refresh == FIRST_REFRESH;
        self.next_refresh = now + (now * 2).min(LAST_REFRESH);
        self.refresh_limits();
        if is_first {
            crate::sys::footprint::shrink();
        }
        let nearest = self.gauge.all().skip(1).min_by_key(|(_, reading)| reading.headroom);
        if let Some((scope, reading)) = nearest
            && self.watch_kernel
            && !self.gauge.limits.has_swap()
            && self.history.rate() * CALM < reading.headroom as f64
        {
            self.pace.delegate(&self.gauge.limits, scope, &reading);
        }
    }

    /// How far the next report is, in quarters of its limit's margin, rounded up.
    fn nearness(&self) -> Option<u64> {
        let quarters = |slack: u64, limit| slack.div_ceil((margin(limit) / 4).max(1));
        let own = self.gauge.own;
        let kernel =
            self.gauge.all().filter(|_| self.watch_kernel).filter_map(|(scope, reading)| {
                Some(quarters(self.alarms[scope].slack(&reading, own)?, reading.limit))
            });
        kernel.chain(self.ceiling.map(|limit| quarters(limit.saturating_sub(own), limit))).min()
    }

    /// Counts faults a few times over the last stretch, so that recent growth weighs the most.
    fn follow_threads(&mut self) {
        const FIRST_COUNT: u64 = 4;
        match self.nearness().filter(|&nearness| nearness <= 2 * FIRST_COUNT) {
            Some(nearness @ 1..=FIRST_COUNT) if self.counted_at.is_none_or(|at| nearness < at) => {
                self.census.fade();
                self.census.count(self.gauge.own);
                self.counted_at = Some(nearness);
            }
            Some(_) => {}
            None => {
                self.census.clear();
                self.counted_at = None;
            }
        }
    }

    /// Writes or withdraws a report, and returns whether one was due.
    fn judge(&mut self) -> bool {
        let (now, own) = (self.started.elapsed(), self.gauge.own);
        let mut due = None;
        for (scope, reading) in self.gauge.all().filter(|_| self.watch_kernel) {
            if self.alarms[scope].update(&reading, own, now) {
                due = due.or(Some(Limit::Kernel(scope)));
            }
        }
        if !self.gauge.all().any(|(scope, _)| self.alarms[scope].is_raised()) {
            self.standing = None;
            pressure::withdraw();
        }
        let Some(limit) = self.ceiling.filter(|&limit| own >= limit).map(Limit::Ceiling).or(due)
        else {
            return false;
        };
        let Self { gauge, census, history, standing, .. } = self;
        Alert {
            limit,
            gauge,
            census,
            history,
            standing,
            started: self.started,
            deadline: self.deadline,
        }
        .raise();
        self.counted_at = None;
        true
    }

    fn sleep(&mut self) {
        let own = self.gauge.own;
        let ceiling = self.ceiling.map(|limit| limit.saturating_sub(own) + CEILING_OVERSHOOT);
        let mut leashes = [ceiling.unwrap_or(u64::MAX); 2];
        for (scope, reading) in self.gauge.all().filter(|_| self.watch_kernel) {
            let leash = self.alarms[scope].leash(&reading, own).unwrap_or(u64::MAX);
            leashes[0] = leashes[0].min(leash);
            if !self.pace.is_delegated(scope, &reading) {
                leashes[1] = leashes[1].min(leash);
            }
        }
        self.pace.sleep(leashes[0], leashes[1]);
    }
}
