//! When a limit is near enough for a report, and when the danger is over. No system call is made here.

use std::time::Duration;

use crate::handler::limits::Reading;

const MIB: u64 = 1 << 20;
/// Below this much headroom, nothing can be written safely.
const LAST_CHANCE: u64 = MIB;
/// How long a process must keep away from the limit before we forget that it lived through it.
const MEMORY_SPAN: Duration = Duration::from_secs(600);
/// The kernel kills the largest process. One with less than this share is a bystander, unless
/// no other is much larger.
const BYSTANDER_SHARE: u64 = 16;

/// The headroom at which the first report is written: a fifth of a small limit, since the report
/// must outrun the growth, and less of a large one, since it should come shortly before the end.
#[inline(never)]
pub(super) fn margin(limit: u64) -> u64 {
    (limit / 5).min((limit / 32).max(256 * MIB))
}

/// The watcher's view of one limit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Danger {
    /// Replaces the margin once it was passed. It halves each time, so a process that lives near
    /// its limit is paused a few times at most.
    lowered: Option<u64>,
    last_near: Duration,
    raised: bool,
    /// The size from which a process is among the largest, where the others are known.
    pub victims_size: Option<u64>,
}

impl Danger {
    /// Whether the limit was near and the process has not recovered since.
    pub fn is_raised(&self) -> bool {
        self.raised
    }

    fn trigger(&self, reading: &Reading) -> u64 {
        self.lowered.unwrap_or(u64::MAX).min(margin(reading.limit))
    }

    /// The least that a process holds which the kernel may well choose.
    fn stake(&self, reading: &Reading) -> u64 {
        (reading.anonymous / BYSTANDER_SHARE).min(self.victims_size.unwrap_or(u64::MAX))
    }

    /// How much a process that holds `own` bytes can grow before a report is due. `None` if none
    /// will be.
    pub fn slack(&self, reading: &Reading, own: u64) -> Option<u64> {
        let to_matter = self.stake(reading).saturating_sub(own);
        let to_trigger = reading.headroom.saturating_sub(self.trigger(reading));
        (self.lowered != Some(0)).then_some(to_trigger.max(to_matter))
    }

    /// How much it may grow while we are not looking: at the very worst, half the margin is lost.
    /// Once a report stands, a race matters less than the cost of looking.
    pub fn allowance(&self, reading: &Reading, own: u64) -> Option<u64> {
        let allowance = self.slack(reading, own)? + self.trigger(reading) / 2;
        Some(if self.raised { allowance * 4 } else { allowance })
    }

    /// Takes in a reading, and returns whether a report is due.
    pub fn update(&mut self, reading: &Reading, own: u64, now: Duration) -> bool {
        let margin = margin(reading.limit);
        let bystander = own < self.stake(reading) / 2;
        if reading.headroom > margin + margin / 4 || bystander {
            self.raised = false;
            if now.saturating_sub(self.last_near) > MEMORY_SPAN {
                self.lowered = None;
            }
        } else {
            self.last_near = now;
        }
        let due = self.slack(reading, own) == Some(0);
        if due {
            let half = reading.headroom / 2;
            self.lowered = Some(if half < LAST_CHANCE { 0 } else { half });
            self.raised = true;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cgroup of 256 MiB, whose processes hold `used` MiB.
    fn reading(used: u64) -> Reading {
        Reading {
            limit: 256 * MIB,
            headroom: (256 - used) * MIB,
            anonymous: used * MIB,
            ..Reading::default()
        }
    }

    /// The sizes at which reports fall due, for a process alone in its cgroup, seen once a second.
    fn reports(danger: &mut Danger, sizes: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let seconds = (0..).map(Duration::from_secs);
        let due = |(used, now)| danger.update(&reading(used), used * MIB, now).then_some(used);
        sizes.into_iter().zip(seconds).filter_map(due).collect()
    }

    #[test]
    fn the_margin_shrinks_as_a_share_of_larger_limits() {
        let margins = [256, 512, 2048, 65536].map(|limit| margin(limit * MIB) / MIB);
        assert_eq!(margins, [51, 102, 256, 2048]);
    }

    #[test]
    fn a_leak_is_reported_each_time_the_headroom_halves() {
        assert_eq!(reports(&mut Danger::default(), 0..=256), [205, 231, 244, 250, 253, 255]);
    }

    #[test]
    fn living_near_the_limit_costs_one_pause() {
        assert_eq!(reports(&mut Danger::default(), [180; 5000]), [0u64; 0]);
        assert_eq!(reports(&mut Danger::default(), [220; 5000]), [220]);
        assert_eq!(reports(&mut Danger::default(), [100, 220].repeat(2500)), [220]);
    }

    #[test]
    fn recovery_lowers_the_danger_and_time_restores_the_margin() {
        let mut danger = Danger::default();
        reports(&mut danger, [220, 200]);
        assert!(danger.is_raised());
        reports(&mut danger, [180]);
        assert!(!danger.is_raised());
        let sizes = [vec![220], vec![100; 700], vec![210]].concat();
        assert_eq!(reports(&mut Danger::default(), sizes), [220, 210]);
    }

    #[test]
    fn a_small_process_is_not_blamed_for_its_neighbour() {
        assert!(!Danger::default().update(&reading(250), 4 * MIB, Duration::ZERO));
        let files_in_memory = Reading { anonymous: 4 * MIB, ..reading(250) };
        assert!(Danger::default().update(&files_in_memory, 4 * MIB, Duration::ZERO));
    }
}
