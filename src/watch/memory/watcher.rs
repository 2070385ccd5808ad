//! The watcher's loop: look, judge, sleep.

use std::time::{Duration, Instant};

use super::census::Census;
use super::danger::{Danger, margin};
use super::gauge::Gauge;
use super::history::History;
use super::host::Host;
use super::pace::{Pace, REST};
use super::pressure_report::{Limit, PressureReport, Standing};
use crate::handler::incident::Plan;
use crate::handler::limits::SCOPES;
use crate::handler::provisional::PRESSURE;
use crate::handler::{own_threads, stuck};

/// Limits are read again after this long at first, since a new process may still be moved into its
/// cgroup, and then ever more seldom.
const FIRST_REFRESH: Duration = Duration::from_millis(200);
const LAST_REFRESH: Duration = Duration::from_secs(10);
/// How often a machine with swap is surveyed, at most. No glance sees growth into swap.
const SWAP_SURVEY: Duration = Duration::from_millis(100);
/// How far past our own ceiling the fastest growth gets before we look.
const CEILING_OVERSHOOT: u64 = 16 << 20;
/// The nearness at which threads are first counted.
const FIRST_COUNT: u64 = 4;
/// A process is calm if its present growth leaves it this many seconds.
const CALM: f64 = 10.0;

pub(crate) struct Watcher {
    plan: &'static Plan,
    pub host: Host,
    watch_kernel: bool,
    ceiling: Option<u64>,
    started: Instant,
    next_refresh: Duration,
    gauge: Gauge,
    dangers: [Danger; SCOPES],
    history: History,
    census: Census,
    /// The nearness at the last census, while the process is near a limit.
    counted_at: Option<u64>,
    pace: Pace,
    standing: Option<Standing>,
}

impl Watcher {
    pub fn new(plan: &'static Plan) -> Self {
        let (settings, mut host) = (&plan.settings, Host::default());
        host.wants_us_gone();
        Self {
            plan,
            host,
            watch_kernel: settings.watch_memory,
            ceiling: settings.memory_limit,
            started: Instant::now(),
            next_refresh: FIRST_REFRESH,
            pace: Pace::default(),
            gauge: Gauge::new(),
            dangers: Default::default(),
            history: History::default(),
            census: Census::new(),
            counted_at: None,
            standing: None,
        }
    }

    /// Returns when the host has no more use for us.
    pub fn run(&mut self) {
        self.history.record(self.started.elapsed(), self.gauge.own);
        self.sleep();
        while !own_threads::is_stopping() {
            let period = if self.gauge.limits.has_swap() { SWAP_SURVEY } else { REST * 9 / 10 };
            let is_refresh_due = self.started.elapsed() >= self.next_refresh;
            let mut survey = is_refresh_due || self.gauge.since_survey() >= period;
            if !survey {
                self.gauge.glance();
                survey = self.nearness() == Some(0);
            }
            // Only a glance is sure to open nothing.
            if (survey || self.is_census_due()) && self.host.wants_us_gone() {
                break;
            }
            if is_refresh_due {
                self.refresh();
            }
            if survey {
                stuck::look(self.plan);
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
        PRESSURE.withdraw();
    }

    fn refresh_limits(&mut self) {
        if self.gauge.limits.refresh() {
            self.pace.forget_threshold();
        }
    }

    fn refresh(&mut self) {
        let now = self.started.elapsed();
        self.next_refresh = now + (now * 2).min(LAST_REFRESH);
        self.refresh_limits();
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
                Some(quarters(self.dangers[scope].slack(&reading, own)?, reading.limit))
            });
        kernel.chain(self.ceiling.map(|limit| quarters(limit.saturating_sub(own), limit))).min()
    }

    /// Faults are counted a few times over the last stretch, so that recent growth weighs the most.
    fn is_census_due(&self) -> bool {
        let is_nearer = |nearness| self.counted_at.is_none_or(|at| nearness < at);
        self.nearness().is_some_and(|it| (1..=FIRST_COUNT).contains(&it) && is_nearer(it))
    }

    fn follow_threads(&mut self) {
        if self.is_census_due() {
            self.census.fade();
            self.census.count(self.gauge.own);
            self.counted_at = self.nearness();
        } else if self.nearness().is_none_or(|nearness| nearness > 2 * FIRST_COUNT) {
            self.census.clear();
            self.counted_at = None;
        }
    }

    /// Writes or withdraws a report, and returns whether one was due.
    fn judge(&mut self) -> bool {
        let (now, own) = (self.started.elapsed(), self.gauge.own);
        let mut due = None;
        for (scope, reading) in self.gauge.all().filter(|_| self.watch_kernel) {
            if self.dangers[scope].update(&reading, own, now) {
                due = due.or(Some(Limit::Kernel(scope)));
            }
        }
        if !self.gauge.all().any(|(scope, _)| self.dangers[scope].is_raised()) {
            self.standing = None;
            PRESSURE.withdraw();
        }
        let Some(limit) = self.ceiling.filter(|&limit| own >= limit).map(Limit::Ceiling).or(due)
        else {
            return false;
        };
        let Self { gauge, census, history, standing, .. } = self;
        PressureReport {
            limit,
            gauge,
            census,
            history,
            standing,
            started: self.started,
            plan: self.plan,
        }
        .raise();
        self.counted_at = None;
        true
    }

    fn sleep(&mut self) {
        let own = self.gauge.own;
        let ceiling = self.ceiling.map(|limit| limit.saturating_sub(own) + CEILING_OVERSHOOT);
        let mut allowances = [ceiling.unwrap_or(u64::MAX); 2];
        for (scope, reading) in self.gauge.all().filter(|_| self.watch_kernel) {
            let allowance = self.dangers[scope].allowance(&reading, own).unwrap_or(u64::MAX);
            allowances[0] = allowances[0].min(allowance);
            if !self.pace.is_delegated(scope, &reading) {
                allowances[1] = allowances[1].min(allowance);
            }
        }
        self.pace.sleep(allowances[0], allowances[1]);
    }
}
