//! Unwinds from a dump, where that gets further than the process did.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::file::Dump;
use crate::analysis::{Analyzer, Evidence, Request};
use crate::cli::Progress;
use crate::process::{Address, Isolation, Mapping, Process};
use crate::report::{Frame, Kind, Language, Missing, Report, WrittenBy};
use crate::symbols::Symbolizer;
use crate::unwind::{FoundBy, RawFrame, Stack};

/// Each walk is bounded; this bounds a dump of very many threads.
const MOST_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Walks {
    /// The threads that got a new stack.
    pub threads: BTreeSet<u64>,
    /// Why their old stacks had ended early.
    pub outdated: BTreeSet<String>,
    pub missing: Vec<Missing>,
}

/// Walks each stack that is not whole, and keeps whichever walk proves more frames.
///
/// `raw` is the signal handler's report. Its walk is short, but it had the right unwind tables.
pub(super) fn unwind(
    dump: &Dump<'_>,
    evidence: &mut Evidence,
    raw: Option<&Report>,
    symbols: &Symbolizer,
) -> Walks {
    let Dump { os, arch, ref modules, ref mappings, ref memory, ref threads, .. } = *dump;
    let Report { kind, written_by, .. } = evidence.facts;
    let is_raw_overflow = (kind, written_by) == (Kind::StackOverflow, WrittenBy::Handler);
    let mappings =
        if is_raw_overflow && mappings.is_empty() { &implied_mappings(dump) } else { mappings };
    let process =
        Process { os, arch, modules, mappings, memory, has_heap: false, command_line: &[] };
    let crashed_thread = evidence.facts.crashed_thread().map_or(u64::MAX, |thread| thread.id);
    let mut stacks = evidence.stacks.clone();
    // The frames that a panic unwound are in the old stack, and no longer in memory.
    let is_final =
        |id, stack: &Stack| is_whole(stack) || (id == crashed_thread && kind == Kind::Panic);
    stacks.retain(|&id, stack| !stack.frames.is_empty() && is_final(id, stack));
    let finished: BTreeSet<_> = stacks.keys().copied().collect();

    let _progress = Progress::start("Unwinding", None);
    let (deadline, options) = (Instant::now() + MOST_TIME, Default::default());
    let request = Request {
        crashed_thread,
        subject: Default::default(),
        kind,
        stacks: threads.iter().map(|thread| stacks.remove(&thread.id)).collect(),
        deadline,
        aborted: None,
        options,
        related_processes: Vec::new(),
    };
    let analyzer = Analyzer::new(process, symbols, Isolation::unguarded(deadline));
    let walked = analyzer.examine(threads, request).stacks;
    let mut walks = Walks::default();
    if Instant::now() > deadline {
        let seconds = MOST_TIME.as_secs();
        walks
            .missing
            .push(format!("the later threads' stacks: unwinding took over {seconds} s").into());
    }
    for (id, mut new) in walked {
        if finished.contains(&id) || new.frames.is_empty() {
            continue;
        }
        let is_crashed = id == crashed_thread;
        let old = evidence.stacks.get(&id).filter(|stack| !stack.frames.is_empty());
        let by_handler = raw.and_then(Report::crashed_thread).filter(|_| is_crashed);
        if let Some(better) = by_handler
            .map(|thread| as_walked(&thread.frames))
            .filter(|it| proved(it) > proved(&new))
        {
            new.frames = better.frames;
        }
        if old.is_none_or(|old| proved(&new) > proved(old)) {
            let reason = new.cut_short.iter().filter(|_| is_crashed);
            walks.missing.extend(
                reason.cloned().map(|why| Missing::OuterFrames { other_threads: None, why }),
            );
            walks.outdated.extend(evidence.stacks.insert(id, new).and_then(|old| old.cut_short));
            walks.threads.insert(id);
        }
    }
    walks
}

/// The signal handler's dump has no memory map. All its memory is the two ends of one stack, and the unwinder
/// only crosses the gap between them if it knows that.
fn implied_mappings(dump: &Dump<'_>) -> Vec<Mapping> {
    let readable = Mapping { readable: true, ..Mapping::default() };
    let code = dump.modules.iter().map(|it| Mapping {
        range: it.range(),
        executable: true,
        ..readable.clone()
    });
    let stack =
        dump.memory.extent().map(|range| Mapping { range, writable: true, ..readable.clone() });
    let mut mappings: Vec<_> = code.chain(stack).collect();
    mappings.sort_by_key(|mapping| mapping.range.start);
    mappings
}

fn is_whole(stack: &Stack) -> bool {
    stack.cut_short.is_none() && stack.frames.iter().all(|frame| !frame.found_by.is_guess())
}

/// How many calls come before the first guess.
fn proved(stack: &Stack) -> u64 {
    let frames = stack.frames.iter().take_while(|frame| !frame.found_by.is_guess());
    frames.fold(0, |sum, frame| sum.saturating_add(frame.repeat).saturating_add(frame.skipped))
}

/// The walk that gave a report these frames.
pub(super) fn as_walked(frames: &[Frame]) -> Stack {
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
    Stack { frames: raw.collect(), cut_short: None }
}
