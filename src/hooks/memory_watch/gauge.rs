//! The latest figures. A survey reads every limit in full; a glance brings them up to date for a
//! few microseconds, by assuming that whatever grew since cannot be reclaimed.

use std::time::{Duration, Instant};

use crate::sys::memory::{Footprint, Limits, Reading, SCOPES};

pub(super) struct Gauge {
    pub limits: Limits,
    footprint: Footprint,
    surveyed: Survey,
    /// By scope. The headroom is never overstated by our own growth.
    pub readings: [Option<Reading>; SCOPES],
    /// What this process holds.
    pub own: u64,
    /// Its anonymous bytes and all its resident bytes.
    pub sizes: [u64; 2],
}

struct Survey {
    at: Instant,
    readings: [Option<Reading>; SCOPES],
    own: u64,
    sizes: [u64; 2],
}

impl Gauge {
    pub fn new() -> Self {
        let readings = [None; SCOPES];
        let surveyed = Survey { at: Instant::now(), readings, own: 0, sizes: [0; 2] };
        let (limits, footprint) = (Limits::of_this_process(), Footprint::default());
        let mut gauge = Self { limits, footprint, surveyed, readings, own: 0, sizes: [0; 2] };
        gauge.survey();
        gauge
    }

    pub fn since_survey(&self) -> Duration {
        self.surveyed.at.elapsed()
    }

    pub fn survey(&mut self) {
        self.sizes = self.footprint.glance().unwrap_or(self.sizes);
        self.own = self.footprint.held().unwrap_or(self.own);
        self.readings = self.limits.survey();
        self.surveyed = Survey {
            at: Instant::now(),
            readings: self.readings,
            own: self.own,
            sizes: self.sizes,
        };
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
    pub fn headroom(&self) -> u64 {
        self.all().map(|(_, reading)| reading.headroom).min().unwrap_or(u64::MAX)
    }
}
