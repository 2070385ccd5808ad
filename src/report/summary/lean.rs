//! What the head says under Lean: whose declaration it was, and the evidence for Lean's own rules.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::head::row;
use super::{Page, Style};
use crate::report::{Fact, Frame, Kind, Language, Report, Thread, UNCAUGHT_EXCEPTION, shortened};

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
/// How the names of the allocators' functions begin, without leading underscores.
const ALLOCATORS: &str =
    "calloc GI___libc_ int_malloc lean_alloc libc_ malloc mi_ mmap operator realloc sysmalloc";
/// A recursion with fewer rounds did not fill a stack.
const DEEP: u64 = 100;
const UNSAFE: &str = "an `unsafeCast`, other unsafe code behind `@[implemented_by]`, a proof by \
    `sorry`, or an `@[extern]` with a wrong type or reference count";

#[inline(never)]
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
    let innermost_lean = || frames.iter().position(|frame| frame.language == Language::Lean);
    let incidental = match report.kind {
        Kind::StackOverflow => deepest_recursion(&frames).or_else(innermost_lean).unwrap_or(0),
        _ => 0,
    };
    // Nor does the allocator, unless it is what failed.
    let hides_allocator = !matches!(report.kind, Kind::Segfault | Kind::BusError | Kind::Abort);
    for (index, frame) in frames.iter_mut().enumerate() {
        if frame.own_code {
            name_for_user(frame);
        } else {
            frame.machinery |= index < incidental
                || frame.function.is_none() && frame.module.is_some()
                || hides_allocator && allocates(frame);
        }
    }
    let fact = |name| value(&thread.facts, name);
    let own = frames.iter().position(|frame| frame.own_code);
    // The kernel's work is set by what it checks, and not by the code that asked for the check.
    let worked_on = || fact("elaborating").or(fact("declaration")).filter(|_| own.is_none());
    if let Some(name) = fact("checking").or_else(worked_on) {
        let declaration = Frame {
            language: Language::Lean,
            function: Some(name.trim_end_matches(GUESS).to_owned()),
            guess: name.ends_with(GUESS),
            note: Some("Lean was working on it".to_owned()),
            own_code: true,
            ..Frame::default()
        };
        let is_users_lean = |frame: &Frame| frame.own_code && frame.language == Language::Lean;
        frames.insert(frames.iter().position(is_users_lean).unwrap_or(frames.len()), declaration);
    }
    Some(frames)
}

fn allocates(frame: &Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default().trim_start_matches('_');
    frame.language == Language::Native && ALLOCATORS.split(' ').any(|it| name.starts_with(it))
}

/// Names a library's loop after the declaration that it was specialized in.
pub(super) fn name_for_user(frame: &mut Frame) {
    let Some((function, note)) = frame.function.as_ref().zip(frame.note.as_ref()) else { return };
    let in_library = function.split_once('.').is_some_and(|(root, _)| LIBRARY.contains(&root));
    if let Some((_, user)) = note.split_once("specialized in ").filter(|_| in_library) {
        (frame.function, frame.note) =
            (Some(user.to_owned()), Some(format!("in its copy of {function}")));
    }
}

/// The index of the first frame of the recursion with the most rounds.
pub(super) fn deepest_recursion(frames: &[Frame]) -> Option<usize> {
    let rounds = frames.iter().map(|frame| frame.repeat).max().filter(|&it| it >= DEEP)?;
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
    let fact = |name| host_fact(crash.report, name);
    if let Some(file) = fact("cut_olean") {
        advise(
            "Delete that file and run `lake build`. If it is the toolchain's, install that again.",
        )
        .because(format!("The imported file {file} is cut short."))
    } else if let Some((stale, newer)) = fact("stale_olean").zip(fact("newer_olean")) {
        advise(format!("Build the older file again. If it still faults, look for {UNSAFE}."))
            .because(format!("{stale} may be stale: it is older than its import {newer}."))
    } else if crash.lead.is_some_and(|frame| frame.own_code) {
        unsafe_data("Safe Lean code should not fault.")
    } else if is_in_phase(crash, "import") {
        advise(
            "An imported .olean may be damaged; which one is not known. Run `lake clean` and build again.",
        )
    } else {
        advise(format!("No code of yours is on this stack. Look for {UNSAFE}."))
            .then("With none of those, suspect a damaged .olean or a bug in Lean.")
    }
}

fn unsafe_data(why: &str) -> Diagnosis {
    advise(format!("{why} Look at where this code's data came from, for {UNSAFE}."))
        .then("With none of those, suspect a bug in Lean's compiler.")
}

/// Lean's runtime chose to end the process, so nothing need be damaged.
pub(super) fn gives_up(crash: &Crash<'_>) -> bool {
    let message = &crash.report.message;
    crash.is(Kind::Abort)
        && host_facts(crash.report).is_some()
        && crash.is_in_runtime()
        && (message.starts_with("INTERNAL PANIC")
            || message.starts_with(UNCAUGHT_EXCEPTION)
            || is_in_panic(crash))
}

/// `lean_panic_fn` often has no frame, but by convention the functions that call it end in `!`.
fn is_in_panic(crash: &Crash<'_>) -> bool {
    let shown = crash.frames.iter().filter(|frame| !frame.machinery);
    let caller = shown.filter_map(|frame| frame.function.as_deref()).next();
    crash.check.is_none() && caller.is_some_and(|name| name.contains("panic") || name.contains('!'))
}

pub(super) fn gave_up(crash: &Crash<'_>) -> Diagnosis {
    let says = |text| crash.report.message.contains(text);
    if says("unreachable") {
        unsafe_data("A case that was proved impossible has happened.")
    } else if says("native implementation") {
        advise(
            "Load the library that defines it, with `precompileModules` in Lake or `lean --load-dynlib`.",
        )
    } else if says("failed to create thread") {
        advise(
            "Each thread reserves its whole stack. Lower `LEAN_STACK_SIZE_KB` or `--tstack`, or raise the limit on memory or threads.",
        )
    } else if is_in_panic(crash) {
        advise("Look for a `panic!`, or a failed `get!` or `a[i]!`. Its text is on standard error.")
            .because("Likely a Lean panic, which ends the process under LEAN_ABORT_ON_PANIC.")
    } else {
        advise(
            "Lean's runtime refused to go on, for the reason above. Check what this code gives it.",
        )
    }
}
