//! What the head says under Lean: whose declaration it was, and the evidence for Lean's own rules.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::head::row;
use super::{Page, Style, overflow};
use crate::report::{
    Fact, Frame, Kind, Language, Report, Thread, instantiates_metavariables, shortened,
};

const GUESS: &str = " (a guess)";
/// The namespaces of the loops and combinators that the compiler copies into a user's declaration.
const LIBRARY: [&str; 11] = [
    "Array",
    "ByteArray",
    "Fin",
    "IO",
    "Lean",
    "List",
    "Nat",
    "Std",
    "String",
    "Subarray",
    "WellFounded",
];
/// No term that a person wrote is nested this deep.
const ENDLESS: u64 = 1000;

fn value<'a>(facts: &'a [Fact], name: &str) -> Option<&'a str> {
    facts.iter().find(|fact| fact.name == name).map(|fact| fact.value.as_str())
}

fn host_facts(report: &Report) -> Option<&[Fact]> {
    report.hosts.iter().find(|host| host.name == "lean").map(|host| &host.facts[..])
}

fn host_fact<'a>(report: &'a Report, name: &str) -> Option<&'a str> {
    value(host_facts(report)?, name)
}

/// The crashed thread's frames, changed so that the user's declaration leads. `None` outside Lean.
pub(super) fn leading_frames(report: &Report) -> Option<Vec<Frame>> {
    host_facts(report)?;
    let thread = report.crashed_thread()?;
    let mut frames = thread.frames.clone();
    // Where the stack happened to run out says nothing.
    let incidental = match report.kind {
        Kind::StackOverflow => deepest_recursion(&frames).unwrap_or(0),
        _ => 0,
    };
    for (index, frame) in frames.iter_mut().enumerate() {
        if frame.own_code {
            name_for_user(frame);
        } else if index < incidental || frame.function.is_none() && frame.module.is_some() {
            frame.machinery = true;
        }
    }
    let declaration = ["checking", "elaborating"].iter().find_map(|it| value(&thread.facts, it));
    if let Some(name) = declaration.filter(|_| !frames.iter().any(|frame| frame.own_code)) {
        frames.push(Frame {
            language: Language::Lean,
            function: Some(name.trim_end_matches(GUESS).to_owned()),
            guess: name.ends_with(GUESS),
            note: Some("Lean was working on it".to_owned()),
            own_code: true,
            ..Frame::default()
        });
    }
    Some(frames)
}

/// Names a library's loop after the declaration that it was specialized in.
fn name_for_user(frame: &mut Frame) {
    let Some((function, note)) = frame.function.as_ref().zip(frame.note.as_ref()) else { return };
    let in_library = function.split_once('.').is_some_and(|(root, _)| LIBRARY.contains(&root));
    if let Some((_, user)) = note.split_once("specialized in ").filter(|_| in_library) {
        (frame.function, frame.note) =
            (Some(user.to_owned()), Some(format!("in its copy of {function}")));
    }
}

/// The index of the first frame of the recursion with the most rounds.
fn deepest_recursion(frames: &[Frame]) -> Option<usize> {
    let rounds = frames.iter().map(|frame| frame.repeat).max().filter(|&it| it >= ENDLESS)?;
    frames.iter().position(|frame| frame.repeat == rounds)
}

/// Writes the phase, the declaration and the file on one line, so that a full head loses none of
/// them. Says whether this is Lean.
pub(super) fn work(page: &mut Page, report: &Report, thread: &Thread) -> bool {
    if host_facts(report).is_none() {
        return false;
    }
    let file = host_fact(report, "file").filter(|_| value(&thread.facts, "position").is_none());
    let facts = thread.facts.iter().map(|fact| (fact.name.as_str(), fact.value.as_str()));
    for (index, (name, value)) in facts.chain(file.map(|file| ("file", file))).enumerate() {
        let page = if index == 0 { row(page, "") } else { page.add(Style::Faint, ", ") };
        page.add(Style::Faint, &format!("{}: ", name.replace('_', " ")));
        page.add(Style::Normal, &shortened(value, 200));
    }
    true
}

pub(super) fn overflows_on_metavariables(crash: &Crash<'_>) -> bool {
    crash.is(Kind::StackOverflow)
        && deepest_recursion(crash.frames).is_some_and(|start| {
            let (cycle, callers) = crash.frames[start..].split_at(
                crash.frames[start..].iter().take_while(|frame| frame.repeat > 1).count(),
            );
            let caller = callers.iter().find(|frame| frame.function.is_some());
            cycle.iter().chain(caller).any(instantiates_metavariables)
        })
}

pub(super) fn cyclic_metavariable(crash: &Crash<'_>) -> Diagnosis {
    const CAUSE: &str =
        "Likely a cyclic metavariable, whose value contains itself; or else a term this deep.";
    let size = overflow::diagnose(crash).cause;
    advise(
        "Find the tactic or elaborator that assigned it: `assign` does no occurs check, `isDefEq` does. \
         A larger `lean --tstack` helps only a deep term.",
    )
    .because(size.map_or(CAUSE.to_owned(), |size| format!("{CAUSE} {size}")))
}

pub(super) fn is_in_phase(crash: &Crash<'_>, phase: &str) -> bool {
    crash.report.crashed_thread().is_some_and(|it| value(&it.facts, "phase") == Some(phase))
}

pub(super) fn kernel_computes(_: &Crash<'_>) -> Diagnosis {
    advise(
        "Look for a proof by `rfl` or `decide` that makes the kernel compute too much. Use lemmas, or a smaller instance.",
    )
}

/// A bad access under Lean, with no native code of the user's on the stack to blame.
pub(super) fn faults(crash: &Crash<'_>) -> bool {
    (crash.is(Kind::Segfault) || crash.is(Kind::BusError))
        && host_facts(crash.report).is_some()
        && crash.is_in_runtime()
        && !crash.was_sent()
}

pub(super) fn fault(crash: &Crash<'_>) -> Diagnosis {
    const REBUILD: &str = "Delete that file and build again, as with `lake build`.";
    const UNSAFE: &str = "an `unsafeCast`, or an `@[implemented_by]` or `@[extern]` that gives a value of the wrong type";
    let fact = |name| host_fact(crash.report, name);
    if let Some(file) = fact("cut_olean") {
        advise(REBUILD).because(format!("The imported file {file} is cut short."))
    } else if let Some((stale, newer)) = fact("stale_olean").zip(fact("newer_olean")) {
        advise(format!("Build the older file again. If it still faults, look for {UNSAFE}."))
            .because(format!("{stale} may be stale: it is older than its import {newer}."))
    } else if is_in_phase(crash, "import") {
        advise(
            "An imported .olean may be damaged; which one is not known. Run `lake clean` and build again.",
        )
    } else if crash.lead.is_some_and(|frame| frame.own_code) {
        advise(format!(
            "Safe Lean code should not fault. Look at where this code's data came from, for {UNSAFE}."
        ))
    } else {
        advise(format!(
            "No code of yours is on this stack. Suspect {UNSAFE}, a stale .olean, or a bug in Lean."
        ))
    }
}
