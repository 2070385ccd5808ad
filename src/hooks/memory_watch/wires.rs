//! When the threads have [tripwires](tripwire): only where a late watcher could be too late.

use super::gauge::Gauge;
use crate::handler::hold::{self, Loan};
use crate::handler::tripwire;
use crate::sys::memory::{each_other_thread, thread_count};

/// One thread takes this much in about 100 ms, and on a crowded machine a wake-up can take as long.
pub(super) const NEAR: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Wires {
    loan: Option<Loan>,
    /// The leash and the number of threads at the last round.
    round: Option<(u64, Option<u64>)>,
}

impl Wires {
    pub fn are_set(&self) -> bool {
        self.loan.is_some()
    }

    /// Threads may have come to block the signal, or ceased to.
    pub fn review(&mut self) {
        self.round = None;
    }

    /// Moves the marks, and lets go the threads that stopped at the old ones. `room` is the slack
    /// and the leash of the nearest limit, if a report can still fall due.
    pub fn update(&mut self, gauge: &Gauge, room: Option<(u64, u64)>, is_survey: bool) {
        let near = if self.are_set() { NEAR + NEAR / 4 } else { NEAR };
        let room = room.filter(|_| gauge.headroom() <= near);
        if self.loan.as_ref().is_some_and(|loan| room.is_none() || loan.is_taken_over()) {
            self.remove();
        }
        let Some((slack, leash)) = room else { return };
        if self.loan.is_none() {
            self.loan = Loan::of(tripwire::SIGNAL);
        }
        if self.are_set() {
            tripwire::allow(gauge.sizes, slack, leash - slack);
            // A timer that was started with more room to go would run too long.
            if self.round.is_none_or(|(before, threads)| {
                leash < before / 2 || (is_survey && threads != thread_count())
            }) {
                self.round = Some((leash, thread_count()));
                tripwire::begin();
                each_other_thread(|thread| {
                    if !hold::is_held(thread.id) {
                        tripwire::wire(thread.id, thread.blocked_signals.into());
                    }
                });
            }
            hold::release_all();
        }
    }

    pub fn remove(&mut self) {
        tripwire::end();
        hold::release_all();
        *self = Self::default();
    }
}
