//! Finds the thread that is growing, and stops it in the act.

use std::time::{Duration, Instant};

use super::gauge::Gauge;
use crate::handler::hold::Hold;
use crate::handler::os;
use crate::sys::memory::Census;

/// How long a slow leak is watched for, at most, in the hope of seeing it take a page.
const PATIENCE: Duration = Duration::from_millis(250);
/// Bytes a second. A thread that grows this fast does little else, and leaves no time to watch it.
const HURRY: f64 = (256u64 << 20) as f64;
const BETWEEN_COUNTS: Duration = Duration::from_micros(50);

/// Returns the growing thread. It is held if it was running, and so is every other running thread.
///
/// A sleeping thread is never signalled, since its call would fail with `EINTR`.
pub(super) fn catch(census: &mut Census, gauge: &mut Gauge, rate: f64, hold: Option<&Hold>) -> u32 {
    let patience = Patience::new(gauge);
    census.count();
    let mut caught = census.leader().is_none_or(|leader| leader.running && rate > HURRY);
    while !caught && patience.lasts(gauge) {
        std::thread::sleep(BETWEEN_COUNTS);
        census.count();
        caught = census.leader().is_none_or(|leader| leader.running && leader.advanced);
    }
    let Some(leader) = census.leader() else { return os::process_id() };
    if let Some(hold) = hold {
        let first = Some(leader).filter(|leader| leader.running);
        for thread in first.into_iter().chain(census.running()) {
            hold.add(thread.id, thread.blocked_signals);
        }
        // A thread that waits for a processor takes nothing meanwhile, and is worth waiting for.
        let patience = Patience::new(gauge);
        while !hold.wait_for(leader.id, Duration::from_micros(500)) && patience.lasts(gauge) {}
    }
    leader.id
}

/// Runs out with time, or once waiting has cost an eighth of the headroom.
struct Patience {
    started: Instant,
    least_headroom: u64,
}

impl Patience {
    fn new(gauge: &mut Gauge) -> Self {
        gauge.glance();
        Self { started: Instant::now(), least_headroom: gauge.headroom() / 8 * 7 }
    }

    fn lasts(&self, gauge: &mut Gauge) -> bool {
        gauge.glance();
        gauge.headroom() >= self.least_headroom && self.started.elapsed() < PATIENCE
    }
}
