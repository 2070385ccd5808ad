//! Finds the thread that is growing, and stops it in the act.

use std::time::{Duration, Instant};

use super::census::{Census, Suspect};
use super::gauge::Gauge;
use crate::handler::hold::Hold;
use crate::handler::os;

/// How long a slow leak is watched for, at most, in the hope of seeing it take a page.
const PATIENCE: Duration = Duration::from_millis(250);
/// Bytes a second. A thread that grows this fast does little else, and leaves no time to watch it.
const HURRY: f64 = (256u64 << 20) as f64;
const ONE_WATCH: Duration = Duration::from_millis(3);
const BETWEEN_COUNTS: Duration = Duration::from_micros(50);

/// Returns the growing thread. It is held if it was running, and so is every other that is growing.
pub(super) fn catch(
    census: &mut Census,
    gauge: &mut Gauge,
    rate: f64,
    hold: &mut Hold,
) -> Option<u32> {
    gauge.glance();
    // Waiting may cost a quarter of the headroom.
    let (started, least_headroom, mut is_first) = (Instant::now(), gauge.headroom() / 4 * 3, true);
    census.fade();
    let leader = loop {
        census.count(gauge.own);
        let leader = census.leader()?;
        if rate > HURRY && census.again(&leader).is_some_and(|now| now.running) {
            break leader;
        }
        let may_watch = !is_first && (rate <= HURRY || census.all().all(|thread| !thread.running));
        if !may_watch {
            os::sleep(BETWEEN_COUNTS);
        } else if catch_in_the_act(census, &leader, hold) {
            break leader;
        }
        if std::mem::take(&mut is_first) {
            census.fade();
        }
        gauge.glance();
        if gauge.headroom() < least_headroom || started.elapsed() >= PATIENCE {
            break leader;
        }
    };
    // With no earlier count to compare, any running thread may be growing.
    let others = census.all().filter(|it| it.running && (it.score > 0 || leader.score == 0));
    hold.add([leader].into_iter().chain(others).map(|thread| thread.id), PATIENCE);
    Some(leader.id)
}

/// Watches one thread for a few milliseconds, since a burst of growth can be shorter than a count of all.
fn catch_in_the_act(census: &Census, thread: &Suspect, hold: &mut Hold) -> bool {
    let (started, mut seen) = (Instant::now(), *thread);
    while started.elapsed() < ONE_WATCH {
        // A spinner would take the thread's processor, and be put behind it for having run so long.
        os::sleep(BETWEEN_COUNTS);
        let Some(now) = census.again(&seen) else { return false };
        if now.running && now.has_advanced() {
            hold.add([now.id], PATIENCE);
            return !hold.release_if_in_a_call(now.id);
        }
        seen = now;
    }
    false
}
