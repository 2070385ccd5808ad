//! The first ten lines: what happened, in whose code, called from where, and what to try.

use std::collections::BTreeMap;

use super::diagnosis::Diagnosis;
use super::{Page, Style, beam, checks, lean, memory, stack, threads};
use crate::report::{
    Frame, Kind, Language, Report, clock, counted, fact_value, frame_name, lead_index, shortened,
};

const LINES: usize = 10;
const MINOR_RECURSION: u64 = 100;
const LONGEST_CAUSE: usize = 400;

pub(super) fn write(page: &mut Page, report: &Report) {
    page.section("", &title(report));
    row(page, "Cause").add(Style::Cause, &cause(report));
    let Diagnosis { cause: deeper_cause, advice, leads_with_innermost } = Diagnosis::of(report);
    if let Some(cause) = deeper_cause {
        row(page, "").add(Style::Cause, &shortened(&cause, LONGEST_CAUSE));
    }
    super::stuck::write(page, report);
    let lacks_memory = matches!(report.kind, Kind::OutOfMemory | Kind::MemoryPressure);
    let has_holder = lacks_memory && memory::headline(page, report);
    let thread = report.crashed_thread().filter(|_| !report.memory.thread_in_doubt);
    let in_lean = lean::leading_frames(report);
    let frames = thread.map_or(&[][..], |thread| in_lean.as_deref().unwrap_or(&thread.frames));
    let innermost = frames.iter().position(|frame| !frame.machinery && !frame.inlined);
    let lead = innermost.filter(|_| leads_with_innermost).or_else(|| lead_index(frames));
    if let Some(lead) = lead.filter(|_| !checks::is_found_elsewhere(report)) {
        places(page, frames, lead);
    }
    match report.kind {
        Kind::MemoryError | Kind::NifMisuse => checks::history(page, report),
        Kind::StackOverflow => recursion(page, report.crashed_frames()),
        _ if lacks_memory && !has_holder => memory::limit(page, &report.memory),
        _ => {}
    }
    if report.memory.thread_in_doubt && !report.memory.is_held_outside() {
        row(page, "Thread").add(Style::Doubt, "which one takes the memory is not known");
    }
    if let Some(thread) = thread {
        row(page, "Thread").add(Style::Normal, &threads::label(thread));
        let used = 1 + page.sections[0].lines.len() + advice.len();
        let is_lean = lean::work(page, report, thread);
        let room = if is_lean { 0 } else { LINES.saturating_sub(used).max(1) };
        // The diagnosis has told of a clash.
        for fact in thread.facts.iter().filter(|fact| fact.name != "name_clash").take(room) {
            let name = format!("{}: ", fact.name.replace('_', " "));
            row(page, "")
                .add(Style::Faint, &name)
                .add(Style::Normal, &shortened(&fact_value(fact), 200));
        }
    }
    for (label, advice) in ["Try", ""].into_iter().zip(advice) {
        row(page, label).add(Style::Normal, &advice);
    }
}

#[inline(never)]
pub(super) fn row<'a>(page: &'a mut Page, label: &str) -> &'a mut Page {
    page.line(Style::Faint, &format!("{label:8}"))
}

/// Adds a section with the whole message, if the head had to shorten it.
pub(super) fn whole_message(page: &mut Page, report: &Report) {
    if cause(report) != report.message {
        page.section("Message", "");
        for line in report.message.lines() {
            page.line(Style::Normal, line);
        }
    }
}

fn cause(report: &Report) -> String {
    let lines: Vec<_> = report.message.lines().map(str::trim).collect();
    shortened(&lines.join(" "), LONGEST_CAUSE)
}

fn title(report: &Report) -> String {
    let what = match report.kind {
        Kind::Segfault => "Segmentation fault in",
        Kind::BusError => "Bus error in",
        Kind::IllegalInstruction => "Illegal instruction in",
        Kind::Arithmetic => "Arithmetic fault in",
        Kind::Trap => "Trap in",
        Kind::BadSyscall => "Bad system call in",
        Kind::Abort => "Abort in",
        Kind::Panic => "Fatal panic in",
        Kind::StackOverflow => "Stack overflow in",
        Kind::OutOfMemory => "Out of memory in",
        Kind::MemoryPressure => "Memory nearly exhausted in",
        Kind::MemoryError => "Memory error in",
        Kind::NifMisuse => "Misuse of the NIF API in",
        Kind::Exit => "Unexpected exit of",
        Kind::Snapshot => "Snapshot of",
        Kind::Hang => "Hang in",
    };
    let program = report.process.executable.as_deref().and_then(|path| path.rsplit('/').next());
    let mut title = match (program, report.process.id) {
        (Some(program), 0) => format!("{what} {program}"),
        (Some(program), id) => format!("{what} {program} (pid {id})"),
        (None, 0) => format!("{what} a process"),
        (None, id) => format!("{what} process {id}"),
    };
    if let Some(time) = &report.time {
        title += &format!(" at {} UTC", clock(time));
    }
    title
}

/// The user's frame, the library function that it was in, and its Erlang or Lean caller.
fn places(page: &mut Page, frames: &[Frame], lead: usize) {
    // Show the frame's module instead of "inlined".
    stack::describe(row(page, "In"), &Frame { inlined: false, ..frames[lead].clone() }, false);
    let is_call = |frame: &&Frame| !frame.machinery && !frame.inlined;
    let mut calls = frames[..lead].iter().filter(is_call);
    if let Some(inner) = calls.clone().find(|it| it.function.is_some()).or_else(|| calls.next()) {
        stack::describe(row(page, "Inside"), inner, false);
    }
    let in_cycle = |frame: &Frame| frame.repeat > 1 && frames[lead].language != Language::Native;
    let callers = frames[lead + 1..].iter().filter(|frame| {
        let same = frame.function == frames[lead].function;
        frame.language != Language::Native && !frame.machinery && !same && !in_cycle(frame)
    });
    // A NIF's own stub has no line, and the caller after it is the one to name.
    let caller = callers.min_by_key(|frame| (!frame.own_code, frame.line.is_none()));
    let has_own_caller = caller.is_some_and(|frame| frame.own_code && frame.line.is_some());
    if let Some(prompt) = beam::prompt(frames).filter(|_| !has_own_caller) {
        row(page, "From").add(Style::Normal, prompt);
    } else if let Some(caller) = caller {
        stack::describe(row(page, "From"), caller, false);
    }
}

fn recursion(page: &mut Page, frames: &[Frame]) {
    // A recursion with far fewer rounds than another did not fill the stack, whoever wrote it.
    let most = frames.iter().map(|frame| frame.repeat).max().unwrap_or(1);
    let deep = || frames.iter().filter(|frame| frame.repeat > (most / MINOR_RECURSION).max(1));
    let is_all_machinery = deep().all(|frame| frame.machinery);
    let shown = || deep().filter(|frame| is_all_machinery || !frame.machinery);
    if let Some(names) = irregular_recursion(frames) {
        row(page, "Cycle").add(Style::Normal, &format!("in no fixed order: {names}"));
        return;
    }
    let Some(rounds) = shown().max_by_key(|frame| (frame.own_code, frame.repeat)) else { return };
    let cycle = shown().filter(|f| f.repeat == rounds.repeat && f.own_code == rounds.own_code);
    let mut names: Vec<_> = cycle.rev().map(|frame| shortened(&frame_name(frame), 60)).collect();
    names.dedup();
    let mut names = shortened(&names.join(" -> "), 240);
    let outward = frames.iter().skip_while(|frame| frame.repeat != rounds.repeat);
    let named = outward.filter(|frame| !frame.guess).find(|frame| frame.function.is_some());
    if let Some(caller) = named.filter(|frame| frame.repeat != rounds.repeat) {
        names += &format!(" under {}", shortened(&frame_name(caller), 60));
    }
    // After a gap in the walk come guesses, and at the end of a walk that was cut short, nothing.
    let after = frames
        .iter()
        .skip_while(|frame| frame.repeat != rounds.repeat)
        .find(|frame| frame.repeat != rounds.repeat);
    let bound = if after.is_none_or(|frame| frame.guess) { "at least " } else { "" };
    let rounds = counted(rounds.repeat, "time");
    row(page, "Cycle").add(Style::Normal, &format!("{names}, {bound}{rounds}"));
}

/// The functions that keep coming back in a stack too irregular to fold. Any short cycle in it is a coincidence.
fn irregular_recursion(frames: &[Frame]) -> Option<String> {
    const MANY: usize = 100;
    let calls: Vec<_> = frames.iter().filter(|frame| !frame.machinery && !frame.inlined).collect();
    if calls.len() < 3 * MANY || frames.iter().any(|frame| frame.repeat >= MANY as u64) {
        return None;
    }
    let mut counts = BTreeMap::<String, u64>::new();
    for frame in &calls {
        *counts.entry(shortened(&frame_name(frame), 60)).or_default() += 1;
    }
    let frequent = counts.iter().filter(|&(_, count)| count * 50 > calls.len() as u64);
    let frequent: Vec<_> = frequent.map(|(name, _)| name.as_str()).collect();
    (!frequent.is_empty()).then(|| shortened(&frequent.join(", "), 240))
}
