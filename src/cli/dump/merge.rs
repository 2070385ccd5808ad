//! Merges two reports of one crash: the stored one, and a fresh one made from the files on this machine.

use std::collections::{BTreeMap, BTreeSet};

use crate::process::Address;
use crate::report::{self, Frame, Language, Missing, Report, Thread};

/// `longer_stacks` are the threads whose stacks in `fresh` go further.
pub(super) fn reports(
    stored: Report,
    fresh: Report,
    longer_stacks: &BTreeSet<u64>,
    has_symbol_dirs: bool,
) -> Report {
    let (stored_names, fresh_names) = (Names::of(&stored), Names::of(&fresh));
    let gains =
        |frames: &[Frame]| calls(frames).any(|call| fresh_names.better_than(call).is_some());
    let loses = |frames: &[Frame]| !calls(frames).all(|call| fresh_names.is_as_good_as(call));
    let fresh_threads: BTreeMap<_, _> =
        fresh.threads.iter().map(|thread| (thread.id, thread)).collect();
    let mut merged = stored.clone();
    for thread in &mut merged.threads {
        // Hosts recognise frames by name, so without some names they may find fewer of their own.
        let keeps_host = |new: &&&Thread| host_frames(new) >= host_frames(thread);
        match fresh_threads.get(&thread.id).filter(keeps_host) {
            Some(new) if longer_stacks.contains(&new.id) => {
                thread.frames = stored_names.improve(&new.frames)
            }
            Some(new) if gains(&thread.frames) && !loses(&thread.frames) => {
                (thread.frames, thread.facts) = (new.frames.clone(), new.facts.clone());
                if thread.crashed && fresh.kind != stored.kind {
                    (merged.kind, merged.message) = (fresh.kind, fresh.message.clone());
                }
            }
            _ => thread.frames = fresh_names.improve(&thread.frames),
        }
    }
    for stack in &mut merged.memory.heap {
        stack.frames = fresh_names.improve(&stack.frames);
    }
    for related in &mut merged.related {
        related.frames = fresh_names.improve(&related.frames);
    }
    restore_source(&mut merged, &stored);

    merged.missing.retain(|entry| match entry {
        Missing::Symbols(_) => false,
        Missing::Lines => !every_frame_list(&stored).any(gains),
        _ => true,
    });
    merged.missing.extend(symbol_gaps(
        &merged,
        (&stored, &stored_names),
        (&fresh, &fresh_names),
        has_symbol_dirs,
    ));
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
    let related = report.related.iter().map(|related| &related.frames[..]);
    threads.chain(related).chain(report.memory.heap.iter().map(|stack| &stack.frames[..]))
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

/// For each module, keeps the note from the report that had more symbols.
fn symbol_gaps(
    merged: &Report,
    (stored, stored_names): (&Report, &Names<'_>),
    (fresh, fresh_names): (&Report, &Names<'_>),
    has_symbol_dirs: bool,
) -> Vec<Missing> {
    let (stored_names, fresh_names) =
        (stored_names.detail_by_module(), fresh_names.detail_by_module());
    let without_line = every_frame_list(merged).flatten().filter(|frame| frame.line.is_none());
    let lacking: BTreeSet<_> = without_line.filter_map(|frame| frame.module.as_deref()).collect();
    let prefers_fresh = |module: &str| {
        fresh_names.get(module) > stored_names.get(module)
            || (has_symbol_dirs && fresh_names.get(module) == stored_names.get(module))
    };
    let mut gaps = Vec::new();
    for (report, is_fresh) in [(stored, false), (fresh, true)] {
        for entry in &report.missing {
            let Missing::Symbols(mut gap) = entry.clone() else { continue };
            // The user must hear why a file that they gave was not used.
            let is_refusal = is_fresh && has_symbol_dirs && gap.refused_file;
            gap.modules.retain(|module| {
                prefers_fresh(module) == is_fresh
                    || (is_refusal && lacking.contains(module.as_str()))
            });
            // Unnamed modules cannot be compared, so they count as known equally well.
            if is_fresh != has_symbol_dirs {
                gap.more_modules = 0;
            }
            if !gap.modules.is_empty() || gap.more_modules > 0 {
                gaps.push(Missing::Symbols(gap));
            }
        }
    }
    gaps
}
