//! Keeps one step's failure from costing the results of the others.

use std::time::{Duration, Instant};

/// Runs steps that read a damaged process, and so may crash or never end.
#[derive(Clone, Copy)]
pub(crate) struct Isolation {
    /// Abandons a step that crashes, panics, or uses this much CPU time.
    pub guard: fn(Duration, &mut dyn FnMut()),
    /// When the last step should have ended.
    pub deadline: Instant,
}

impl Isolation {
    /// `None` if the step was abandoned. It gets half of the time left, so that later ones have some.
    pub fn run<T>(&self, step: impl FnOnce() -> T) -> Option<T> {
        let (mut step, mut result) = (Some(step), None);
        (self.guard)(self.budget(), &mut || result = step.take().map(|step| step()));
        result
    }

    #[inline(never)]
    fn budget(&self) -> Duration {
        /// Enough for an ordinary step, however late it starts.
        const LEAST: Duration = Duration::from_millis(20);
        (self.deadline.saturating_duration_since(Instant::now()) / 2).max(LEAST)
    }

    /// For the command line, where a step that panics costs only its own result.
    #[cfg(all(feature = "cli", backend = "linux"))]
    pub fn catching_panics(deadline: Instant) -> Self {
        use std::panic::{AssertUnwindSafe, catch_unwind};
        Self { guard: |_, step| drop(catch_unwind(AssertUnwindSafe(step))), deadline }
    }

    /// For a caller that no process waits on.
    #[cfg(any(test, feature = "cli"))]
    pub fn unguarded(deadline: Instant) -> Self {
        Self { guard: |_, step| step(), deadline }
    }
}
