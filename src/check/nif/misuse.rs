//! What a check found, and the report of it.

use std::fmt;

use super::owned::{Ending, Loss};
use crate::base::report::Kind;
use crate::check::origin::Origin;
use crate::check::{stacks, stop, thread};
use crate::report::misuse::Problem;

pub(super) type Verdict<T = ()> = Result<T, Misuse>;

/// It is boxed to keep a [`Verdict`] in registers.
pub(super) struct Misuse(Box<Details>);

struct Details {
    problem: Problem,
    /// What follows the problem's text.
    detail: String,
    related: Vec<(&'static str, Origin)>,
}

impl From<Problem> for Misuse {
    #[cold]
    fn from(problem: Problem) -> Self {
        Self(Box::new(Details { problem, detail: String::new(), related: Vec::new() }))
    }
}

impl Misuse {
    /// Adds a stack that explains it.
    #[cold]
    pub fn with(mut self, role: &'static str, origin: Origin) -> Self {
        self.0.related.push((role, origin));
        self
    }

    pub fn after(self, (ending, origin): Loss) -> Self {
        let role = match ending {
            Ending::Cleared => "cleared",
            Ending::Sent => "sent",
            Ending::Freed => "freed",
        };
        self.with(role, origin)
    }

    #[cold]
    pub fn noting(mut self, detail: fmt::Arguments<'_>) -> Self {
        self.0.detail = format!(" ({detail})");
        self
    }

    /// For what is found when `nif` has returned, and so is no longer on the stack.
    #[cold]
    pub fn stop_after(self, nif: usize, lead: &str) -> ! {
        let entry = Origin { stack: stacks::entry_of(nif), ..here() };
        self.with("entry", entry).stop(format_args!("{lead}"))
    }

    /// `lead` begins the message's sentence, which the problem ends.
    #[cold]
    pub fn stop(self, lead: fmt::Arguments<'_>) -> ! {
        let Details { problem, detail, related } = *self.0;
        stop::stop(Kind::NifMisuse, format_args!("{lead} {}{detail}", problem.text()), &related)
    }
}

#[inline(always)]
pub(super) fn here() -> Origin {
    thread::current().map(Origin::here).unwrap_or_default()
}
