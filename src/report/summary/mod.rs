//! What a person reads: the cause first, then the crashed thread, then the rest.

mod beam;
mod checks;
mod diagnosis;
mod facts;
mod head;
mod holders;
mod lean;
mod lean_overflow;
mod memory;
mod native;
mod overflow;
mod page;
mod rules;
mod stack;
mod stuck;
#[cfg(test)]
mod tests;
mod threads;

use std::path::Path;

pub(crate) use page::*;
#[cfg(feature = "cli")]
pub(crate) use stack::describe;

use super::{Kind, Report};

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Each thread by itself, in place of groups.
    pub all_threads: bool,
    /// Every group of threads, however many there are.
    pub all_groups: bool,
    /// Nothing is folded, shortened or left out of a stack.
    pub all_frames: bool,
    /// How many lines of source to read on each side of the one that the report holds.
    pub source_context: u32,
}

const FRAMES_OF_CRASHED_THREAD: usize = 120;
const FRAMES_ON_STANDARD_ERROR: usize = 20;

pub(crate) fn page(report: &Report, options: Options) -> Page {
    let mut page = Page::default();
    head::write(&mut page, report);
    head::whole_message(&mut page, report);
    let crashed = report.crashed_thread().filter(|_| !report.memory.thread_in_doubt);
    if let Some(thread) = crashed {
        facts::source(&mut page, thread, options.source_context);
        page.section("Stack", &format!("of thread {}", threads::label(thread)));
        facts::host_facts(&mut page, &thread.facts);
        stack::write(&mut page, &thread.frames, FRAMES_OF_CRASHED_THREAD, options.all_frames);
    }
    threads::related(&mut page, report, options);
    let memory_first = matches!(report.kind, Kind::OutOfMemory | Kind::MemoryPressure);
    if memory_first {
        memory::write(&mut page, &report.memory);
    }
    facts::instruction(&mut page, report);
    if let Some(thread) = crashed {
        facts::registers(&mut page, thread);
    }
    threads::others(&mut page, report, options);
    facts::notes(&mut page, report);
    if !memory_first {
        memory::write(&mut page, &report.memory);
    }
    facts::process(&mut page, report);
    page.sections.pop_if(|section| section.lines.is_empty());
    page
}

/// The head alone, and where the rest is.
#[cfg(all(feature = "cli", backend = "linux"))]
pub(crate) fn head_with_path(report: &Report, dir: &Path) -> Page {
    let mut page = Page::default();
    head::write(&mut page, report);
    head::row(&mut page, "Report").add(Style::Normal, &dir.to_string_lossy());
    page
}

/// What standard error gets: the cause, the top frames, and where the report is, if anywhere.
pub(crate) fn brief(report: &Report, dir: Option<&Path>) -> String {
    let mut page = Page::default();
    head::write(&mut page, report);
    page.sections[0].topic = "lastgasp:";
    if let Some(thread) = report.crashed_thread().filter(|_| !report.memory.thread_in_doubt) {
        page.line(Style::Faint, "Stack");
        // Without a report this is all that anyone will see.
        let room = dir.map_or(FRAMES_OF_CRASHED_THREAD, |_| FRAMES_ON_STANDARD_ERROR);
        stack::write(&mut page, &thread.frames, room, false);
    }
    match dir {
        Some(dir) => head::row(&mut page, "Report").add(Style::Normal, &dir.to_string_lossy()),
        None => head::row(&mut page, "Report").add(Style::Doubt, "none could be written"),
    };
    for entry in report.missing.iter().filter(|_| dir.is_none()) {
        head::row(&mut page, "Missing").add(Style::Normal, &entry.to_string());
    }
    page.text(NO_MARKS)
}
