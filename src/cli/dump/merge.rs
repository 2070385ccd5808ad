//! The best of two reports of one crash: the one written then, and one made from the files here.

use std::collections::{BTreeMap, BTreeSet};

use crate::process::Address;
use crate::report::{self, Frame, Language, Report, Thread};

/// How `Symbolizer::missing` begins its entries, which go on ` in MODULE, MODULE: WHY`.
const SYMBOL_GAPS: [&str; 4] = ["names and lines", "lines", "some lines", "inlined calls"];
/// How the reporter ends an entry about what it had no time for.
const LEFT_TO_SHOW: &str = "`lastgasp show` adds them";

/// `walked` are the threads whose stacks in `fresh` go further.
pub(super) fn reports(
    stored: Report,
    fresh: Report,
    walked: &BTreeSet<u64>,
    asked: bool,
) -> Report {
    let (then, now) = (Names::of(&stored), Names::of(&fresh));
    let gains = |frames: &[Frame]| calls(frames).any(|call| now.better_than(call).is_some());
    let loses = |frames: &[Frame]| !calls(frames).all(|call| now.is_as_good_as(call));
    let fresh_threads: BTreeMap<_, _> =
        fresh.threads.iter().map(|thread| (thread.id, thread)).collect();
    let mut merged = stored.clone();
    for thread in &mut merged.threads {
        // Hosts recognise frames by name, so without some names they may find fewer of their own.
        let keeps_host = |new: &&&Thread| host_frames(new) >= host_frames(thread);
        match fresh_threads.get(&thread.id).filter(keeps_host) {
            Some(new) if walked.contains(&new.id) => thread.frames = then.improve(&new.frames),
            Some(new) if gains(&thread.frames) && !loses(&thread.frames) => {
                (thread.frames, thread.facts) = (new.frames.clone(), new.facts.clone());
                if thread.crashed && fresh.kind != stored.kind {
                    (merged.kind, merged.message) = (fresh.kind, fresh.message.clone());
                }
            }
            _ => thread.frames = now.improve(&thread.frames),
        }
    }
    for stack in &mut merged.memory.heap {
        stack.frames = now.improve(&stack.frames);
    }
    restore_source(&mut merged, &stored);

    let is_done =
        |entry: &str| entry.ends_with(LEFT_TO_SHOW) && every_frame_list(&stored).any(gains);
    merged.missing.retain(|entry| symbol_gap(entry).is_none() && !is_done(entry));
    merged.missing.extend(symbol_gaps(&merged, (&stored, &then), (&fresh, &now), asked));
    report::finish(&mut merged);
    // `list` and the pruning of old reports know the report by this.
    merged.signature = stored.signature;
    merged
}

fn host_frames(thread: &Thread) -> usize {
    thread.frames.iter().filter(|frame| frame.language != Language::Native).count()
}

/// The text that was stored is the text that crashed; the file here may have been edited since.
fn restore_source(merged: &mut Report, stored: &Report) {
    let frames = stored.crashed_frames();
    let old = frames.iter().find(|frame| frame.source.is_some());
    let crashed = merged.threads.iter_mut().filter(|thread| thread.crashed);
    for frame in crashed.flat_map(|thread| &mut thread.frames) {
        let is_same = |old: &&Frame| {
            (old.address, &old.function, old.line) == (frame.address, &frame.function, frame.line)
        };
        frame.source = old.filter(is_same).and_then(|old| old.source.clone());
    }
}

/// Each native frame together with the calls that were inlined into it.
fn calls(frames: &[Frame]) -> impl Iterator<Item = &[Frame]> {
    frames.chunk_by(|inner, outer| inner.inlined && inner.address == outer.address)
}

/// How much is known of a call: whether it has a name, whether it has a line, and what is inlined.
fn detail(call: &[Frame]) -> usize {
    call.iter().map(|f| usize::from(f.function.is_some()) + usize::from(f.line.is_some())).sum()
}

fn every_frame_list(report: &Report) -> impl Iterator<Item = &[Frame]> {
    let threads = report.threads.iter().map(|thread| &thread.frames[..]);
    threads.chain(report.memory.heap.iter().map(|stack| &stack.frames[..]))
}

/// What one report knows of each address.
struct Names<'a>(BTreeMap<Address, &'a [Frame]>);

impl<'a> Names<'a> {
    fn of(report: &'a Report) -> Self {
        let calls =
            every_frame_list(report).flat_map(calls).filter(|call| call[0].module.is_some());
        let native =
            calls.filter(|call| call.iter().all(|frame| frame.language == Language::Native));
        Self(native.filter_map(|call| Some((call[0].address?, call))).collect())
    }

    fn at(&self, call: &[Frame]) -> Option<&'a [Frame]> {
        let is_native = call.iter().all(|frame| frame.language == Language::Native);
        self.0.get(&call[0].address.filter(|_| is_native)?).copied()
    }

    fn is_as_good_as(&self, call: &[Frame]) -> bool {
        self.at(call).is_none_or(|ours| detail(ours) >= detail(call))
    }

    fn better_than(&self, call: &[Frame]) -> Option<&'a [Frame]> {
        self.at(call).filter(|ours| detail(ours) > detail(call))
    }

    /// The same calls, with our names and lines where we have more of them.
    fn improve(&self, frames: &[Frame]) -> Vec<Frame> {
        let mut improved = Vec::new();
        for call in calls(frames) {
            let Some(better) = self.better_than(call) else {
                improved.extend_from_slice(call);
                continue;
            };
            let old = &call[0];
            improved.extend(better.iter().enumerate().map(|(depth, new)| Frame {
                repeat: old.repeat,
                guess: old.guess,
                stack_pointer: old.stack_pointer,
                note: old.note.clone().filter(|_| depth == 0),
                machinery: new.machinery || (old.machinery && !new.own_code),
                ..new.clone()
            }));
        }
        improved
    }

    fn detail_by_module(&self) -> BTreeMap<&'a str, usize> {
        let mut totals = BTreeMap::new();
        for call in self.0.values() {
            *totals.entry(call[0].module.as_deref().unwrap_or_default()).or_default() +=
                detail(call);
        }
        totals
    }
}

/// What is missing, in which modules, and why.
fn symbol_gap(entry: &str) -> Option<(&str, &str, &str)> {
    let (what, rest) = entry.split_once(" in ").filter(|(what, _)| SYMBOL_GAPS.contains(what))?;
    rest.split_once(": ").map(|(modules, why)| (what, modules, why))
}

/// For each module, the word of whichever report knew it better. Gaps that were filled are dropped.
fn symbol_gaps(
    merged: &Report,
    (stored, then): (&Report, &Names<'_>),
    (fresh, now): (&Report, &Names<'_>),
    asked: bool,
) -> Vec<String> {
    let (then, now) = (then.detail_by_module(), now.detail_by_module());
    let without_line = every_frame_list(merged).flatten().filter(|frame| frame.line.is_none());
    let lacking: BTreeSet<_> = without_line.filter_map(|frame| frame.module.as_deref()).collect();
    let is_newer = |module: &str| {
        now.get(module) > then.get(module) || (asked && now.get(module) == then.get(module))
    };
    let mut gaps = Vec::new();
    for (report, is_fresh) in [(stored, false), (fresh, true)] {
        for (what, modules, why) in report.missing.iter().filter_map(|entry| symbol_gap(entry)) {
            let refusal = is_fresh && asked && why.contains(" was not used, because ");
            let modules = modules.split(", ").filter(|&module| match is_newer(module) {
                true => is_fresh,
                false => !is_fresh || (refusal && lacking.contains(module)),
            });
            let modules = modules.collect::<Vec<_>>().join(", ");
            gaps.extend((!modules.is_empty()).then(|| format!("{what} in {modules}: {why}")));
        }
    }
    gaps
}
