//! A report from a minidump, ours or anyone's.

mod exception;
mod file;
mod foreign;
mod memory;
mod merge;

use std::path::Path;
use std::time::{Duration, Instant};

use self::file::Dump;
use super::{Context, Progress, Result, load};
use crate::analysis::{EVIDENCE_STREAM, Evidence, REPORT_STREAM};
use crate::process::Address;
use crate::report::{Frame, Language, Report, Rung};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{FoundBy, RawFrame, Stack, Unwinder};

pub(super) use self::file::is_minidump;

/// Each walk is bounded; this bounds a dump of very many threads.
const UNWINDING_TIME: Duration = Duration::from_secs(60);

/// Names the dump's frames with the files at hand, and never loses a name that the report had.
///
/// `stored` is the `report.json` beside the dump. `asked` is whether `--symbols` was given.
pub(super) fn report(
    path: &Path,
    stored: Option<Report>,
    symbols: &Symbolizer,
    asked: bool,
) -> Result<Report> {
    let bytes = file::map(path).about(path)?;
    let dump = Dump::read(&bytes).about(path)?;
    let embedded = dump.stream(REPORT_STREAM).map(load::parse_report).transpose().about(path)?;
    let stored = stored.filter(|report| report.written_by != Rung::Handler || embedded.is_none());
    let stored = stored.or(embedded);
    let mut evidence = match dump.stream(EVIDENCE_STREAM) {
        Some(json) => {
            load::parse::<Evidence>(json, |evidence| evidence.facts.format).about(path)?
        }
        None => Evidence { facts: foreign::facts(&dump), ..Evidence::default() },
    };
    if evidence.facts.modules.is_empty() {
        evidence.facts.modules = foreign::modules(&dump);
    }
    let (unfinished, stored) = match stored {
        Some(report) if report.written_by == Rung::Handler => (Some(report), None),
        stored => (None, stored),
    };
    for thread in unfinished.iter().flat_map(|report| &report.threads) {
        evidence.stacks.entry(thread.id).or_insert_with(|| as_walked(&thread.frames));
    }

    let walked = unwind(&dump, &mut evidence, symbols);
    let _progress = Progress::start("Naming frames", None);
    let fresh = evidence.report(&dump.modules, symbols, Detail::Lines);
    Ok(match stored {
        Some(stored) => merge::reports(stored, fresh, &walked, asked),
        None => fresh,
    })
}

/// A thread whose stack was walked further than at the time of the crash.
struct Walked {
    thread: u64,
    /// Why the earlier walk had stopped.
    was_cut_short: Option<String>,
}

/// Walks each stack that was not walked to its end, and keeps whichever walk proves more frames.
fn unwind(dump: &Dump<'_>, evidence: &mut Evidence, symbols: &Symbolizer) -> Vec<Walked> {
    let Dump { os, arch, modules, mappings, memory, threads, .. } = dump;
    let unwinder = Unwinder::new(*os, *arch, modules, mappings, memory, symbols);
    let progress = Progress::start("Unwinding", Some(threads.len() as u64));
    let (started, mut walked) = (Instant::now(), Vec::new());
    for thread in threads {
        progress.advance(1);
        let old = evidence.stacks.get(&thread.id).filter(|stack| !stack.frames.is_empty());
        let is_whole =
            |stack: &Stack| stack.cut_short.is_none() && proved(stack) == calls(&stack.frames);
        let Some(registers) = thread.registers.filter(|_| !old.is_some_and(is_whole)) else {
            continue;
        };
        if started.elapsed() > UNWINDING_TIME {
            let (id, seconds) = (thread.id, UNWINDING_TIME.as_secs());
            let entry = format!("stacks from thread {id} on: unwinding took over {seconds} s");
            evidence.facts.missing.push(entry);
            break;
        }
        let new = unwinder.walk(&registers, None);
        if old.is_none_or(|old| proved(&new) > proved(old)) {
            let was_cut_short =
                evidence.stacks.insert(thread.id, new).and_then(|old| old.cut_short);
            walked.push(Walked { thread: thread.id, was_cut_short });
        }
    }
    walked
}

/// How many calls come before the first guess.
fn proved(stack: &Stack) -> u64 {
    let guess = stack.frames.iter().position(|frame| frame.found_by.is_guess());
    calls(&stack.frames[..guess.unwrap_or(stack.frames.len())])
}

fn calls(frames: &[RawFrame]) -> u64 {
    frames
        .iter()
        .fold(0, |sum, frame| sum.saturating_add(frame.repeat).saturating_add(frame.skipped))
}

/// The walk that the signal handler made, when it had the whole stack and the right tables.
fn as_walked(frames: &[Frame]) -> Stack {
    let frames = frames.iter().filter(|frame| frame.language == Language::Native && !frame.inlined);
    let raw = frames.enumerate().filter_map(|(depth, frame)| {
        let found_by = match (depth, frame.guess) {
            (0, _) => FoundBy::Registers,
            (_, true) => FoundBy::Scan,
            (_, false) => FoundBy::UnwindTable,
        };
        let (pc, sp) = (frame.address?, frame.stack_pointer.unwrap_or_default());
        Some(RawFrame { pc, sp, fp: Address(0), found_by, repeat: frame.repeat, skipped: 0 })
    });
    let cut_short = Some("the signal handler's walk may have stopped early".to_owned());
    Stack { frames: raw.collect(), cut_short }
}
