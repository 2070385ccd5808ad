//! From any source to a report: `examine` makes [`Evidence`] of a process, and this names its frames.

#![forbid(unsafe_code)]

mod allocation;
mod blame;
mod clash;
mod examine;
mod exception;
#[cfg(backend = "linux")]
pub(crate) mod growth;
pub(crate) mod heap;
pub(crate) mod instruction;
mod memory;
mod overflow;
mod refused_size;
mod related;
mod stuck;

use std::collections::BTreeMap;

use serde::Serialize;

#[cfg(feature = "cli")]
pub(crate) use self::examine::list_threads;
pub(crate) use self::examine::{Analyzer, Request};
pub(crate) use self::memory::RUST_FAILURE;
pub(crate) use self::stuck::Subject;
#[cfg(backend = "linux")]
pub(crate) use self::stuck::locks::Futex;
use crate::hosts::Findings;
use crate::process::{self, Isolation, Module};
use crate::report::{self, Frame, Report};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{FoundBy, RawFrame, Stack};

/// Everything that is known before any address has a name.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct Evidence {
    /// A report whose threads have no frames yet, and whose heap stacks have addresses only.
    pub facts: Report,
    /// By thread id.
    pub stacks: BTreeMap<u64, Stack>,
    #[serde(default)]
    pub findings: Findings,
}

impl Evidence {
    /// Looks up the threads' frames one module at a time, so that a module whose symbols are damaged or
    /// slow costs only its own. `symbols` keeps the answers for [`Self::report`].
    pub fn look_up(
        &self,
        modules: &[Module],
        symbols: &Symbolizer,
        detail: Detail,
        isolation: Isolation,
    ) {
        let stacks = self.facts.threads.iter().filter_map(|thread| self.stacks.get(&thread.id));
        let mut last = None;
        let stacks =
            stacks.filter(|&it| last.replace(it).and_then(|last| it.shift_from(last)).is_none());
        let mut wanted: Vec<(&Module, Vec<_>)> = Vec::new();
        for address in stacks.flat_map(|stack| &stack.frames).map(RawFrame::code_address) {
            let Some(module) = process::module_at(modules, address) else { continue };
            match wanted.iter_mut().find(|(known, _)| known.base == module.base) {
                Some((_, addresses)) => addresses.push(address),
                None => wanted.push((module, vec![address])),
            }
        }
        if detail == Detail::Lines {
            // The slowest go last, where running out of time costs the others nothing.
            wanted.sort_by_cached_key(|(module, _)| {
                isolation.run(|| symbols.debug_info_size(module)).unwrap_or(0) as u64
            });
        }
        for (module, addresses) in wanted {
            isolation
                .run(|| addresses.iter().for_each(|&at| drop(symbols.resolve(module, at, detail))));
        }
    }

    /// Names every frame and lets the hosts add theirs.
    pub fn report(&self, modules: &[Module], symbols: &Symbolizer, detail: Detail) -> Report {
        let mut report = self.facts.clone();
        let mut last: Option<(&Stack, &[Frame])> = None;
        for thread in &mut report.threads {
            let Some(stack) = self.stacks.get(&thread.id) else {
                continue;
            };
            if let Some((shift, frames)) =
                last.and_then(|(it, frames)| Some((stack.shift_from(it)?, frames)))
            {
                thread.frames = frames.to_vec();
                let pointers = thread.frames.iter_mut().filter_map(|it| it.stack_pointer.as_mut());
                pointers.for_each(|pointer| *pointer = *pointer + shift);
                continue;
            }
            let (mut guess, is_confirmed) = (false, stack.is_confirmed());
            for raw in &stack.frames {
                guess = raw.found_by.is_guess() || (guess && !is_confirmed);
                thread.frames.extend(name_frame(raw, guess, modules, symbols, detail));
            }
            last = Some((stack, &thread.frames));
        }
        heap::name(&mut report.memory.heap, modules, symbols, detail);
        related::name(&mut report.related, modules, symbols, detail);
        overflow::find_jumped_guard(&mut report);
        self.findings.explain(&mut report);
        stuck::relate(&mut report);
        memory::find_failure_in_raw_record(&mut report);
        memory::name_limit(&mut report);
        blame::assign(&mut report);
        report.missing.extend(symbols.missing());
        report::finish(&mut report);
        report
    }
}

fn name_frame(
    raw: &RawFrame,
    guess: bool,
    modules: &[Module],
    symbols: &Symbolizer,
    detail: Detail,
) -> Vec<Frame> {
    let module = process::module_at(modules, raw.code_address());
    let mut calls =
        module.map_or_else(Vec::new, |module| symbols.resolve(module, raw.code_address(), detail));
    calls.resize_with(calls.len().max(1), Default::default);
    let outermost = calls.len() - 1;
    let frames = calls.into_iter().enumerate().map(|(depth, symbol)| Frame {
        function: symbol.function,
        file: symbol.file,
        line: symbol.line,
        module: module.map(Module::name),
        inlined: depth < outermost,
        repeat: raw.repeat,
        guess,
        address: Some(raw.pc),
        offset: module.map(|module| process::Address(raw.pc - module.base)),
        stack_pointer: Some(raw.sp),
        note: note(raw).filter(|_| depth == 0),
        ..Frame::default()
    });
    frames.collect()
}

fn note(raw: &RawFrame) -> Option<String> {
    if raw.skipped > 0 {
        return Some(format!("{} frames are left out above this one", raw.skipped));
    }
    match raw.found_by {
        FoundBy::SignalFrame { .. } => Some("interrupted by a signal".to_owned()),
        FoundBy::PastGap { bytes } => {
            Some(format!("the frames in {bytes} bytes of stack above this one are not counted"))
        }
        _ => None,
    }
}
