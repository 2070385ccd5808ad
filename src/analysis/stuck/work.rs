//! Whose work each thread is doing. An idle thread waits just as a stuck one does, so this tells them apart.

use crate::hosts::Findings;
use crate::process::{self, Process, Thread};
use crate::report::{self, Language, Report};
use crate::unwind::Stack;

#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    /// It is in a NIF call or a Lean declaration, which should end.
    pub is_in_call: bool,
    /// The user's code is on its stack.
    pub has_own_code: bool,
    pub is_on_normal_scheduler: bool,
    /// The offset of the user's innermost call, which breaks ties the same way in every run.
    pub place: u64,
}

/// One for each thread, and whether the host is the BEAM.
pub(super) fn of(
    process: &Process<'_>,
    threads: &[Thread],
    stacks: &[Stack],
    findings: &Findings,
) -> (Vec<Work>, bool) {
    // With no native frames to go among, the hosts add just their facts and their own frames.
    let listed = threads.iter().map(|it| report::Thread { id: it.id, ..Default::default() });
    let mut sketch = Report { threads: listed.collect(), ..Report::default() };
    findings.explain(&mut sketch);
    let guests = report::guest_modules(process.modules);
    let work = |(thread, stack): (&report::Thread, &Stack)| {
        let fact = |name| thread.facts.iter().find(|it| it.name == name).map(|it| &*it.value);
        let is_sure = |name| fact(name).is_some_and(|value| !value.ends_with("(a guess)"));
        // Guessed frames count, since musl has no unwind tables for the calls that wait.
        let place = stack.frames.iter().map(|frame| frame.code_address()).find_map(|address| {
            process::module_at(&guests, address).map(|module| address - module.base)
        });
        let has_lean = thread.frames.iter().any(|it| it.language == Language::Lean && it.own_code);
        let is_in_callback = fact("context").is_some_and(|it| !it.ends_with("own thread"));
        Work {
            is_in_call: is_in_callback
                || ["nif", "position", "elaborating", "checking"].into_iter().any(is_sure),
            has_own_code: place.is_some() || has_lean,
            is_on_normal_scheduler: fact("scheduler") == Some("normal"),
            place: place.unwrap_or(0),
        }
    };
    let is_beam = sketch.hosts.iter().any(|host| host.name == "beam");
    (sketch.threads.iter().zip(stacks).map(work).collect(), is_beam)
}
