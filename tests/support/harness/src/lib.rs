//! Starts, limits and judges the processes that the tests and benchmarks crash.

pub mod beam;
pub mod build;
mod cgroup;
pub mod hosts;
pub mod leaks;
mod random;
mod report;
mod run;
pub mod victim;
mod watchdog;

pub use cgroup::Cgroup;
pub use random::{Random, fuzz, rewrite};
pub use report::Report;
pub use run::{Ending, Outcome, Run, Running, file_starting, with_cores};
pub use tempfile::{TempDir, tempdir};
