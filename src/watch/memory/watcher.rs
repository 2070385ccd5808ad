//! The watcher's loop: look, judge, sleep.

use std::time::{Duration, Instant};

use super::census::Census;
use super::danger::{Danger, margin};
use super::gauge::Gauge;
use super::history::History;
use super::host::Host;
use super::neighbours::Neighbours;
use super::pace::{Pace, REST};
use super::pressure_report::{Limit, Standing};
use crate::base::time::Utc;
use crate::handler::incident::Plan;
use crate::handler::limits::{Reading, SCOPES};
use crate::handler::provisional::PRESSURE;
use crate::handler::{own_threads, stuck};
use crate::watch::hangs::Hangs;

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
    pub(super) plan: &'static Plan,
    pub host: Host,
    pub(super) started: Instant,
    next_refresh: Duration,
    pub(super) gauge: Gauge,
    dangers: [Danger; SCOPES],
    pub(super) history: History,
    pub(super) census: Census,
    /// The nearness at the last census, while the process is near a limit.
    counted_at: Option<u64>,
    pub(super) neighbours: Neighbours,
    pace: Pace,
    pub(super) standing: Option<Standing>,
    hangs: Option<Hangs>,
    /// The time in the id of our first report. Later ones keep it, since its path was printed.
    pub(super) named_at: Option<Utc>,
}

impl Watcher {
    pub fn new(plan: &'static Plan) -> Self {
        let mut host = Host::default();
        host.wants_us_gone();
        Self {
            plan,
            host,
            started: Instant::now(),
            next_refresh: FIRST_REFRESH,
            pace: Pace::default(),
            gauge: Gauge::new(),
            dangers: Default::default(),
            history: History::default(),
            census: Census::new(),
            counted_at: None,
            neighbours: Neighbours::new(),
            standing: None,
            hangs: Hangs::take(&plan.settings),
            named_at: None,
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
                let is_mark_due = |(scope, it)| self.neighbours.is_mark_due(scope, &it);
                survey = self.nearness() == Some(0) || self.nearest().is_some_and(is_mark_due);
            }
            let hangs = self.hangs.as_ref().filter(|it| it.until_next_look().is_zero());
            let (looks_for_hangs, sees_a_call) =
                (hangs.is_some(), hangs.is_some_and(Hangs::sees_a_call));
            // Only a glance is sure to open nothing.
            if (survey || sees_a_call || self.is_census_due()) && self.host.wants_us_gone() {
                break;
            }
            self.hangs.iter_mut().filter(|_| looks_for_hangs).for_each(Hangs::look);
            if is_refresh_due {
                self.refresh();
            }
            if survey {
                stuck::look(self.plan);
                self.gauge.survey();
                // The limit may have been raised since it was last read.
                if self.nearness() == Some(0) {
                    self.refresh_limits();
                    if self.gauge.has_lazy_pages() || self.passed_ceiling().is_some() {
                        self.gauge.count_lazy_pages();
                    }
                    self.gauge.survey();
                }
                self.follow_neighbours();
            }
            self.history.record(self.started.elapsed(), self.gauge.own);
            self.follow_threads();
            if !(survey && self.judge()) {
                self.sleep();
            }
        }
        PRESSURE.withdraw();
    }

    /// The scope and reading of each of the kernel's limits, unless the user wants none watched.
    fn watched(&self) -> impl Iterator<Item = (usize, Reading)> + use<> {
        self.gauge.all().take(if self.plan.settings.watch_memory { SCOPES } else { 0 })
    }

    fn nearest(&self) -> Option<(usize, Reading)> {
        self.watched().min_by_key(|(_, reading)| reading.headroom)
    }

    fn passed_ceiling(&self) -> Option<u64> {
        self.plan.settings.memory_limit.filter(|&limit| self.gauge.own >= limit)
    }

    fn follow_neighbours(&mut self) {
        if let Some((scope, reading)) = self.nearest()
            && self.neighbours.follow(&self.gauge.limits, scope, &reading, self.gauge.own)
        {
            self.dangers[scope].victims_size = self.neighbours.victims_size();
        }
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
        let nearest = self.watched().skip(1).min_by_key(|(_, reading)| reading.headroom);
        if let Some((scope, reading)) = nearest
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
        let kernel = self.watched().filter_map(|(scope, reading)| {
            Some(quarters(self.dangers[scope].slack(&reading, own)?, reading.limit))
        });
        kernel
            .chain(
                self.plan
                    .settings
                    .memory_limit
                    .map(|limit| quarters(limit.saturating_sub(own), limit)),
            )
            .min()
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
        for (scope, reading) in self.watched() {
            if self.dangers[scope].update(&reading, own, now) {
                due = due.or(Some(Limit::Kernel(scope)));
            }
        }
        if !self.gauge.all().any(|(scope, _)| self.dangers[scope].is_raised()) {
            self.standing = None;
            PRESSURE.withdraw();
        }
        let Some(limit) = self.passed_ceiling().map(Limit::Ceiling).or(due) else {
            return false;
        };
        self.report_pressure(limit);
        self.counted_at = None;
        true
    }

    fn sleep(&mut self) {
        let own = self.gauge.own;
        let ceiling = self
            .plan
            .settings
            .memory_limit
            .map(|limit| limit.saturating_sub(own) + CEILING_OVERSHOOT);
        let mut allowances = [ceiling.unwrap_or(u64::MAX); 2];
        for (scope, reading) in self.watched() {
            let allowance = self.dangers[scope].allowance(&reading, own).unwrap_or(u64::MAX);
            allowances[0] = allowances[0].min(allowance);
            if !self.pace.is_delegated(scope, &reading) {
                allowances[1] = allowances[1].min(allowance);
            }
        }
        let longest = self.hangs.as_ref().map_or(REST, Hangs::until_next_look);
        self.pace.follow(own, Instant::now());
        self.pace.sleep(allowances[0], allowances[1], longest);
    }
}
