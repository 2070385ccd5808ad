//! What the head says of an error that `LASTGASP_CHECK` found.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::head::row;
use super::{Page, Style, stack};
use crate::report::{Frame, Kind, Report, lead_index};

/// By how the message begins.
const ADVICE: [(&str, &str); 7] = [
    ("heap overflow", "Compare the index or the length with the size that was allocated."),
    ("heap underflow", "Look for a negative index, or a loop that counts down too far."),
    ("use after free", "Free it after its last use, or drop this pointer when it is freed."),
    ("stale pointer", "Take the pointer again after each call that may move the block."),
    ("double free", "Give the block one owner, and clear the pointer when it is freed."),
    ("mismatched free", "Free it with the function that matches the one that allocated it."),
    ("invalid pointer", "Pass the address that the allocator returned."),
];

pub(super) fn diagnose(crash: &Crash<'_>) -> Diagnosis {
    let message = &crash.report.message;
    let advice = ADVICE.iter().find(|(error, _)| message.starts_with(error));
    let found = advise(advice.map_or("Start from the related stacks below.", |it| it.1));
    match message.contains(", found when ") {
        true => found.because("No guard page caught the write, so its own line is not known."),
        false => found,
    }
}

/// How to find the cause of damage that only showed later.
pub(super) fn find_damage(crash: &Crash<'_>) -> &'static str {
    let is_mac = crash.report.modules.iter().any(|module| module.name.ends_with(".dylib"));
    let check =
        crash.report.process.environment.get("LASTGASP_CHECK").map(|it| it.to_ascii_lowercase());
    let was_on = check.is_some_and(|it| ["on", "1", "true", "yes"].contains(&it.trim()))
        && !crash.report.missing.iter().any(|gap| gap.to_string().contains("LASTGASP_CHECK"));
    match (is_mac || was_on, crash.is_under("beam")) {
        (false, _) => {
            "Run it again with LASTGASP_CHECK=on to stop at the cause, or with `sample` in production."
        }
        // `+Mea min` turns off the VM's own allocators, inside whose blocks ASan sees nothing.
        (true, true) => {
            "Build the NIF with -fsanitize=address, preload libasan, and run with `erl +Mea min`."
        }
        (true, false) => "Run the same input under valgrind or ASan.",
    }
}

/// Whether the damage was found on a stack that has none of the code that may have done it.
pub(super) fn is_found_elsewhere(report: &Report) -> bool {
    let elsewhere = ["NIF returned", "the process exited", "to be used again"];
    match report.kind {
        Kind::MemoryError => elsewhere.iter().any(|when| report.message.contains(when)),
        Kind::NifMisuse => report.related.iter().any(|stack| stack.role == "entry"),
        _ => false,
    }
}

/// The roles of related stacks, and their labels in the head.
const HISTORY: [(&str, &str); 10] = [
    ("entry", "NIF"),
    ("allocated", "Alloc"),
    ("inspected", "Inspect"),
    ("made", "Made"),
    ("reallocated", "Realloc"),
    ("queued", "Queued"),
    ("released", "Release"),
    ("cleared", "Cleared"),
    ("sent", "Sent"),
    ("freed", "Freed"),
];

/// What happened earlier to the block, term or resource, and in which Erlang process.
pub(super) fn history(page: &mut Page, report: &Report) {
    for (role, label) in HISTORY {
        let Some(related) = report.related.iter().find(|it| it.role == role) else { continue };
        let Some(lead) = lead_index(&related.frames) else { continue };
        let frame = Frame { inlined: false, ..related.frames[lead].clone() };
        stack::describe(row(page, label), &frame, false);
        let process: Vec<_> = related.facts.iter().map(|fact| fact.value.as_str()).collect();
        if !process.is_empty() {
            page.add(Style::Normal, &format!(" by {}", process.join(" ")));
        }
    }
}
