//! The size of the process over its whole life, in a fixed number of samples.

use std::time::Duration;

const CAPACITY: usize = crate::handler::pressure::GROWTH_SAMPLES;
const SMALLEST_CHANGE: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct History {
    samples: [(Duration, u64); CAPACITY],
    count: usize,
}

impl History {
    pub fn record(&mut self, now: Duration, bytes: u64) {
        // A level stretch keeps both its ends, so that sudden growth does not look like a slow leak.
        if let [.., (_, earlier), (time, last)] = &mut self.samples[..self.count]
            && earlier.abs_diff(*last).max(earlier.abs_diff(bytes)) < SMALLEST_CHANGE
        {
            (*time, *last) = (now, bytes);
            return;
        }
        if self.count == CAPACITY {
            let dullest = (1..CAPACITY - 1).min_by_key(|&index| self.interest(index)).unwrap_or(1);
            self.samples.copy_within(dullest + 1.., dullest);
            self.count -= 1;
        }
        self.samples[self.count] = (now, bytes);
        self.count += 1;
    }

    /// How far a sample is from the line between its neighbours, and a little for the span it splits.
    fn interest(&self, index: usize) -> u64 {
        let [(t0, before), (t1, bytes), (t2, after)] =
            [index - 1, index, index + 1].map(|index| self.samples[index]);
        let along = (t1 - t0).div_duration_f64(t2 - t0);
        let expected = before as f64 + (after as f64 - before as f64) * along;
        bytes.abs_diff(expected as u64) + before.abs_diff(after) / 4
    }

    /// Oldest first: how long before `now`, and the size.
    pub fn before(&self, now: Duration) -> impl Iterator<Item = (Duration, u64)> {
        self.samples[..self.count]
            .iter()
            .map(move |&(time, bytes)| (now.saturating_sub(time), bytes))
    }

    /// Bytes a second over the last few samples, or zero if the process shrank.
    pub fn rate(&self) -> f64 {
        match self.samples[self.count.saturating_sub(3)..self.count] {
            [(then, before), .., (now, bytes)] if now > then => {
                bytes.saturating_sub(before) as f64 / (now - then).as_secs_f64()
            }
            _ => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_keeps_its_start_its_knee_and_its_end() {
        let mut history = History::default();
        for second in 0..=10_200u64 {
            history.record(
                Duration::from_secs(second),
                (50 + second.saturating_sub(10_000) * 2) << 20,
            );
        }
        let samples = history.before(Duration::from_secs(10_200));
        let samples: Vec<_> = samples.map(|(age, bytes)| (age.as_secs(), bytes >> 20)).collect();
        assert_eq!(samples[..2], [(10_200, 50), (200, 50)]);
        assert_eq!((samples.len(), samples[CAPACITY - 1]), (CAPACITY, (0, 450)));
        assert_eq!(history.rate(), f64::from(2 << 20));
    }
}
