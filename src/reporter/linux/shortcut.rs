//! Goes straight to a report with lines, where that is quick.
//!
//! The careful way writes the files twice, first with names alone, in case lines never come. Here a child
//! that shares our memory tries for lines. If it dies, or is slow in any way, the careful way is still open.

use std::mem::MaybeUninit;
use std::time::Duration;

use super::super::{Reporter, private_heap, steps};
use crate::analysis::Evidence;
use crate::handler::failure::EXIT_DONE;
use crate::handler::incident::Incident;
use crate::handler::{child, guard, limits, os};
use crate::process::Isolation;
use crate::report::{Kind, Report, WrittenBy};
use crate::symbols::Detail;

const PATIENCE: Duration = Duration::from_millis(50);
/// More than can be taken in that time.
const AMPLE_MEMORY: u64 = 256 << 20;

/// Whether the reporter may spend memory to save time.
pub(in crate::reporter) fn has_room(incident: &Incident, written_by: WrittenBy) -> bool {
    let limits = [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|it| os::limit(it as _)[0]);
    written_by == WrittenBy::Exec
        && incident.pressure.is_none()
        && incident.kind != Kind::OutOfMemory
        && limits.into_iter().chain([incident.budget]).all(|bytes| bytes >= AMPLE_MEMORY)
        && !limits::is_overcommit_strict()
}

/// After `None`, the reporter's symbolizer may be half changed, and must be neither used nor dropped.
pub(in crate::reporter) fn with_lines(
    reporter: &Reporter<'_>,
    evidence: &Evidence,
) -> Option<Report> {
    let Reporter { target, plan, symbols, isolation, .. } = *reporter;
    let top = os::map_pages(steps::STACK).ok()? + steps::STACK;
    let give_up = os::uptime() + PATIENCE.min(plan.settings.deadline / 20);
    let (mut report, mut status) = (MaybeUninit::uninit(), None);
    let mut work = || {
        let unguarded = Isolation { guard: |_, step| step(), ..isolation };
        evidence.look_up(&target.modules, symbols, Detail::Lines, unguarded);
        report.write(evidence.report(&target.modules, symbols, Detail::Lines));
        EXIT_DONE
    };
    // This puts back the guard's state, which a killed child may have left pointing into its own stack.
    // SAFETY: the stack was just mapped, and this thread only waits meanwhile.
    guard::attempt(|| unsafe {
        os::guard_pages(top - steps::STACK, 64 << 10);
        status =
            Some(child::run(top, &mut work, |running| _ = os::wait_while(running, 1, give_up)));
    });
    if status != Some(EXIT_DONE) {
        private_heap::forget_freed();
        return None;
    }
    // SAFETY: the child wrote it before it exited with that status.
    Some(unsafe { report.assume_init() })
}
