//! Starts, limits and judges the processes that the tests and benchmarks crash.

pub mod beam;
pub mod build;
mod cgroup;
pub mod hosts;
mod report;
mod run;
pub mod victim;

pub use cgroup::Cgroup;
pub use report::Report;
pub use run::{Ending, Outcome, Run, Running};
pub use tempfile::{TempDir, tempdir};

/// A seeded generator (SplitMix64), so that a property test fails the same way twice.
pub struct Random(pub u64);

impl Random {
    /// The next 64 bits.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }
}
