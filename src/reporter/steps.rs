//! The reporter's first steps, and its guard around each later one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Target, private_heap};
use crate::handler::failure::{EXIT_CRASHED, EXIT_DONE, EXIT_UNABLE};
use crate::handler::incident::{ARMED, Incident, Plan};
use crate::handler::{chain, guard, os};
use crate::report::WrittenBy;

pub(super) const STACK: usize = 4 << 20;

/// Becomes the reporter, and returns its exit status.
pub(super) fn run(incident: &Incident, plan: &Plan, written_by: WrittenBy) -> i32 {
    ARMED.store(false, SeqCst);
    crate::watch::allocator::trace::stop();
    chain::exit_on_faults();
    let Ok(stack) = os::map_pages(STACK) else { return EXIT_UNABLE };
    let mut status = EXIT_CRASHED;
    // SAFETY: the stack was just mapped for this.
    unsafe {
        os::guard_pages(stack, 64 << 10);
        guard::attempt_on(stack + STACK, &mut || {
            private_heap::install();
            #[cfg(backend = "linux")]
            if super::shortcut::has_room(incident, written_by) {
                private_heap::use_huge_pages();
            }
            status = Target::open(incident, plan, written_by).map_or(EXIT_UNABLE, |target| {
                let incident = &mut { *incident };
                #[cfg(backend = "linux")]
                if incident.marked_thread == 0 {
                    incident.marked_thread =
                        super::busiest::busiest_thread(&target).unwrap_or(incident.thread);
                }
                super::run(&target, incident, plan, written_by);
                EXIT_DONE
            });
        });
    }
    status
}

/// Runs one step of the reporter. `None` if it crashed, panicked, or spun for `budget` of CPU time.
pub(crate) fn isolate<T>(budget: Duration, step: impl FnOnce() -> T) -> Option<T> {
    let (mut step, mut result) = (Some(step), None);
    // It raises `SIGVTALRM` after this much CPU time, or never if that is zero.
    let set_cpu_timer = |time| os::set_timer(libc::ITIMER_VIRTUAL, time);
    guard::attempt(|| {
        set_cpu_timer(budget);
        let value = step.take().map(|step| step());
        set_cpu_timer(Duration::ZERO);
        result = value;
    });
    if result.is_none() {
        set_cpu_timer(Duration::ZERO);
    }
    result
}
