//! Matches a thread's interpreted calls to its native frames.
//!
//! The interpreter records a call just before it calls either `eval_body`, to interpret the function,
//! or `curry`, to run its compiled code. So the native frames that are in one of those two calls
//! pair off, in order, with the recorded calls. `eval_body` may have no symbol: it is the function
//! whose number of calls makes the two sides equal.

use std::ops::Range;

use super::interpreter::Interpreter;
use super::objects::words;
use super::runtime::InterpreterCode;
use crate::process::{Address, Memory, Process};
use crate::unwind::{MachineCode, RawFrame, Stack};

/// No frame of the interpreter is larger than this.
const LARGEST_FRAME: u64 = 4096;
/// How much of a recursion that nests interpreters is searched for them.
const RECURSION_SEARCH: u64 = 4 << 20;

/// How a native frame calls a Lean function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entry {
    Interpreted,
    Compiled,
}

/// The interpreter's side of a thread's stack.
pub(super) struct Calls {
    /// For each native frame.
    pub entries: Vec<Option<Entry>>,
    /// Addresses of names for the innermost entries, innermost first.
    pub inner: Vec<u64>,
    /// The same for the outermost entries. Empty unless part of the stack was not walked.
    pub outer: Vec<u64>,
    /// The native frames from here on are named by `outer`.
    pub outer_from: usize,
    /// The two sides did not pair off. The names are right, but perhaps not their places.
    pub guess: bool,
}

impl Calls {
    /// `None` if no interpreter is running on the thread.
    pub fn read(
        process: &Process<'_>,
        thread_pointer: Option<Address>,
        stack: &Stack,
        code: &InterpreterCode,
    ) -> Option<Self> {
        let (memory, frames) = (process.memory, &stack.frames[..]);
        let innermost = frames.iter().find(|frame| code.range.contains(&frame.pc))?;
        let (mut interpreters, mut unseen) = search(memory, frames, code);
        if stack.cut_short.is_some() {
            let end = Address(u64::MAX);
            unseen = Some(unseen.map_or(frames.last()?.sp, |unseen| unseen.start)..end);
        }
        let current =
            thread_pointer.and_then(|pointer| Interpreter::current(process, pointer, innermost.sp));
        // The search passes over an interpreter that is in the middle of a change.
        if let Some(current) = &current
            && interpreters.first().is_none_or(|found| current.address < found.address)
        {
            interpreters.insert(0, current.clone());
        }
        let callees: Vec<_> = frames
            .iter()
            .map(|frame| {
                code.range.contains(&frame.pc).then(|| MachineCode::of(process).callee(frame))?
            })
            .collect();
        let sites = Sites { frames, callees: &callees, code };

        let known: Vec<_> = interpreters.iter().map(|found| found.address).collect();
        if known.is_empty() && sites.count(None) == 0 {
            return None;
        }
        let whole = |entries, inner, guess| Self {
            entries,
            inner,
            outer: Vec::new(),
            outer_from: frames.len(),
            guess,
        };

        let Some(unseen) = unseen else {
            let mut inner = functions(memory, &interpreters);
            // A thread stopped between recording a call and making it has one record too many.
            for extra in 0..=inner.len().min(1) {
                if let Some(entries) = sites.with_count((inner.len() - extra) as u64) {
                    inner.drain(..extra);
                    return Some(whole(entries, inner, false));
                }
            }
            return Some(whole(
                sites.likeliest(memory, &known),
                functions(memory, current.as_slice()),
                true,
            ));
        };

        // The part not searched may hold interpreters, so the two ends are named separately.
        let outer: Vec<_> =
            interpreters.iter().filter(|found| found.address >= unseen.end).cloned().collect();
        interpreters.retain(|found| found.address < unseen.start);
        if interpreters.is_empty() {
            interpreters.extend(current);
        }
        Some(Self {
            entries: sites.likeliest(memory, &known),
            inner: functions(memory, &interpreters),
            outer: functions(memory, &outer),
            outer_from: frames
                .iter()
                .rposition(|frame| frame.sp < unseen.end)
                .map_or(0, |last| last + 1),
            guess: false,
        })
    }
}

/// Nothing, unless all of it can be read.
fn functions(memory: &dyn Memory, interpreters: &[Interpreter]) -> Vec<u64> {
    let stacks = interpreters.iter().map(|interpreter| interpreter.functions(memory));
    stacks.collect::<Option<Vec<_>>>().unwrap_or_default().concat()
}

/// The ranges of `frames` that are each one frame or one folded recursion.
pub(super) fn frame_groups(frames: &[RawFrame]) -> impl Iterator<Item = Range<usize>> {
    let cycles = frames.chunk_by(|a, b| a.repeat > 1 && a.repeat == b.repeat && b.skipped == 0);
    cycles.scan(0, |end, cycle| {
        *end += cycle.len();
        Some(*end - cycle.len()..*end)
    })
}

/// The interpreters in a thread's frames, innermost first, and the span of stack that was not searched.
fn search(
    memory: &dyn Memory,
    frames: &[RawFrame],
    code: &InterpreterCode,
) -> (Vec<Interpreter>, Option<Range<Address>>) {
    let (mut interpreters, mut unseen) = (Vec::new(), None::<Range<Address>>);
    let mut miss = |span: Range<Address>| {
        unseen = Some(unseen.as_ref().map_or(span.start, |unseen| unseen.start)..span.end);
    };
    for group in frame_groups(frames) {
        let Some(caller) = frames.get(group.end) else { break };
        let (first, last) = (&frames[group.start], &frames[group.end - 1]);
        let mut found = Vec::new();
        for pair in frames[group.start..=group.end].windows(2) {
            if code.range.contains(&pair[0].pc) {
                let size = (pair[1].sp - pair[0].sp).min(LARGEST_FRAME);
                found.extend(Interpreter::all_in(memory, pair[0].sp, size));
            }
        }
        if first.repeat > 1
            && found.iter().any(|found| found.address < caller.sp)
            && caller.skipped == 0
        {
            // Each round of the recursion has an interpreter of its own.
            let size = (caller.sp - first.sp).min(RECURSION_SEARCH);
            found = Interpreter::all_in(memory, first.sp, size);
            if size == RECURSION_SEARCH {
                miss(first.sp + size..caller.sp);
            }
        } else if caller.skipped > 0 {
            miss(last.sp..caller.sp);
        }
        interpreters.extend(found);
    }
    (interpreters, unseen)
}

/// The calls that the interpreter's native frames are making.
struct Sites<'a> {
    frames: &'a [RawFrame],
    callees: &'a [Option<Address>],
    code: &'a InterpreterCode,
}

impl Sites<'_> {
    /// What `eval_body` may be, outermost first. It need not be on the stack at all.
    fn candidates(&self) -> impl DoubleEndedIterator<Item = Option<Address>> {
        let inside = |callee: &&Address| self.code.range.contains(callee);
        self.callees.iter().rev().flatten().filter(inside).copied().map(Some).chain([None])
    }

    fn entries(&self, eval_body: Option<Address>) -> impl Iterator<Item = Option<Entry>> {
        self.callees.iter().map(move |&callee| match callee? {
            callee if callee == self.code.curry => Some(Entry::Compiled),
            callee => (Some(callee) == eval_body).then_some(Entry::Interpreted),
        })
    }

    fn count(&self, eval_body: Option<Address>) -> u64 {
        let calling = self.entries(eval_body).zip(self.frames).filter(|(entry, _)| entry.is_some());
        calling.map(|(_, frame)| frame.repeat).sum()
    }

    /// No function of the interpreter is entered more often than `eval_body`. One that is entered as
    /// often has its calls between the same compiled frames, so it serves as well.
    fn with_count(&self, count: u64) -> Option<Vec<Option<Entry>>> {
        let eval_body = self.candidates().find(|&candidate| self.count(candidate) == count)?;
        Some(self.entries(eval_body).collect())
    }

    /// With no count to go by, a recursive neighbour of the interpreter's code could pass for
    /// `eval_body`. But the frames of a method hold the address of one of the `interpreters`.
    fn likeliest(&self, memory: &dyn Memory, interpreters: &[Address]) -> Vec<Option<Entry>> {
        let is_method = |function: Option<Address>| {
            let innermost = self.callees.iter().position(|&callee| callee == function).unwrap_or(0);
            let nearby =
                &self.frames[innermost.saturating_sub(1)..self.frames.len().min(innermost + 4)];
            let (start, end) = (nearby[0].sp, nearby[nearby.len() - 1].sp);
            let slots = words(memory, start, (end - start).min(LARGEST_FRAME));
            slots.into_iter().any(|slot| interpreters.contains(&Address(slot)))
        };
        let methods = self.candidates().rev().filter(|&candidate| is_method(candidate));
        self.entries(methods.max_by_key(|&candidate| self.count(candidate)).flatten()).collect()
    }
}
