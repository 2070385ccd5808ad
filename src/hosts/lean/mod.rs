//! Lean 4: the names of interpreted and compiled declarations, what was being elaborated, and why
//! Lean gave up.

mod calls;
mod death;
mod elaboration;
mod frames;
#[cfg(test)]
mod fuzz;
mod interleave;
mod interpreter;
mod kernel;
#[cfg(all(test, backend = "linux"))]
mod mac_tests;
mod mangling;
mod name;
mod objects;
mod oleans;
mod phase;
#[cfg(backend = "linux")]
pub(crate) mod running;
mod runtime;
mod source;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use self::calls::Calls;
use self::death::Death;
use self::elaboration::Elaboration;
use self::interleave::{Interleaved, interleave};
use self::interpreter::{Function, THREAD_LOCAL_REACH};
pub(super) use self::runtime::Runtime;
use super::Inspection;
use crate::process::Address;
use crate::report::{Fact, HostFacts, Kind, Report};

impl Runtime {
    pub(super) fn inspect(&self, inspection: &Inspection<'_>) -> Findings {
        let process = inspection.process;
        let mut findings = Findings {
            version: self.version.clone(),
            readable: true,
            interpreter: self.interpreter.as_ref().map(|code| code.range.clone()),
            file: file_argument(process.command_line),
            ..Findings::default()
        };
        if matches!(inspection.kind, Kind::Segfault | Kind::BusError) {
            findings.oleans =
                inspection.isolation.run(|| oleans::suspects(process)).unwrap_or_default();
        }
        for (thread, stack) in inspection.threads.iter().zip(inspection.stacks) {
            let crashed = thread.id == inspection.crashed_thread;
            if crashed && inspection.kind == Kind::Abort {
                findings.death = Death::read(process, &stack.frames, self);
            }
            let Some(code) = self.interpreter.as_ref() else {
                continue;
            };
            let read_name = |address| Function::read(process, address);
            let estimate = || Some(inspection.above_stack(stack)? + THREAD_LOCAL_REACH);
            let thread_pointer = thread.thread_pointer.or_else(estimate);
            let interleaved = inspection.isolation.run(|| {
                let calls = Calls::read(process, thread_pointer, stack, code)?;
                Some(interleave(&stack.frames, &calls, &read_name))
            });
            let (failed, interleaved) = (interleaved.is_none(), interleaved.flatten());
            let Elaboration { file, mut facts } = match crashed
                || interleaved.is_some()
                || inspection.suspects.contains(&thread.id)
            {
                true => Elaboration::read(process.memory, &stack.frames),
                false => Elaboration::default(),
            };
            let checked = kernel::declaration(process.memory, &stack.frames, &self.kernel_entries);
            facts.retain(|fact| checked.is_none() || fact.name != "declaration");
            facts.extend(checked.map(|name| Fact::new("checking", name)));
            findings.threads.insert(thread.id, ThreadFindings { interleaved, facts, failed });
            findings.file = findings.file.or(file);
        }
        findings
    }
}

/// `lean` takes a path, and a file worker a URI.
fn file_argument(command_line: &[String]) -> Option<String> {
    let (program, arguments) = command_line.split_first()?;
    let is_file = |argument: &&String| argument.ends_with(".lean") && !argument.starts_with('-');
    arguments.iter().find(is_file).filter(|_| program.rsplit('/').next() == Some("lean")).cloned()
}

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(super) struct Findings {
    version: Option<String>,
    /// False in a dump from a lastgasp that read the memory of one release of Lean only.
    readable: bool,
    interpreter: Option<Range<Address>>,
    file: Option<String>,
    death: Option<Death>,
    /// Imported files that could explain a fault.
    oleans: Vec<Fact>,
    threads: BTreeMap<u64, ThreadFindings>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
struct ThreadFindings {
    #[serde(rename = "woven")]
    interleaved: Option<Interleaved>,
    facts: Vec<Fact>,
    /// Reading the interpreter's calls failed, or took too long.
    failed: bool,
}

impl Findings {
    pub fn each_text(&mut self, visit: &mut dyn FnMut(&str, &mut String)) {
        self.file.iter_mut().for_each(|file| visit("file", file));
        self.death.iter_mut().for_each(|death| visit("message", &mut death.message));
        let facts = self.threads.values_mut().flat_map(|thread| &mut thread.facts);
        facts.chain(&mut self.oleans).for_each(|fact| visit(&fact.name, &mut fact.value));
    }

    pub fn explain(&self, report: &mut Report) {
        let facts = [("version", &self.version), ("file", &self.file)];
        let facts = facts.iter().filter_map(|(name, value)| Some(Fact::new(name, value.as_ref()?)));
        let facts = facts.chain(self.oleans.iter().cloned()).collect();
        report.hosts.push(HostFacts { name: "lean".into(), facts });
        if let Some(death) = &self.death {
            (report.kind, report.message) = (death.kind, death.message.clone());
        }
        if !self.readable {
            let reason = "the lastgasp that wrote this dump did not read this release of Lean";
            report.lacks(format!("interpreted Lean frames: {reason}"));
        }
        for thread in &mut report.threads {
            frames::translate(&mut thread.frames, self.interpreter.as_ref());
            let found = self.threads.get(&thread.id);
            thread.facts.extend(phase::of(&thread.frames).map(|it| Fact::new("phase", it)));
            thread.facts.extend(found.iter().flat_map(|found| found.facts.iter().cloned()));
            let interleaved = found.and_then(|found| found.interleaved.as_ref());
            if let Some(interleaved) = interleaved {
                thread.frames = frames::merge(&thread.frames, interleaved);
            }
            frames::fold_elaborator(&mut thread.frames);
            if found.is_some_and(|found| found.failed)
                || interleaved.is_none() && frames::is_interpreting(&thread.frames)
                || interleaved
                    .is_some_and(|interleaved| interleaved.guess || interleaved.unnamed > 0)
            {
                report.missing.push(format!(
                    "some interpreted Lean frames of thread {}: the interpreter's call stack could \
                     not all be read, or matched to the native one",
                    thread.id
                ).into());
            }
        }
        for stack in &mut report.memory.heap {
            frames::translate(&mut stack.frames, self.interpreter.as_ref());
        }
    }
}
