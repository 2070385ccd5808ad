//! The frames and facts that a native unwinder cannot name. Each host is one module.

#![forbid(unsafe_code)]

pub(crate) mod beam;
pub(crate) mod lean;

use serde::Serialize;

use crate::base::text::Text;
use crate::process::{Address, Isolation, Process, Thread, mapping_at};
use crate::report::{Kind, Missing, Report};
use crate::symbols::Symbolizer;
use crate::unwind::{Bridge, Stack};

#[derive(Clone, Copy, Default)]
pub(crate) struct HostOptions {
    pub keep_nif_arguments: bool,
    /// Which of the crashed Erlang process's `logger` metadata to keep.
    pub logger_keys: Option<Text<1024>>,
}

/// A stopped process, as a host may read it.
pub(crate) struct Inspection<'a> {
    pub process: &'a Process<'a>,
    pub threads: &'a [Thread],
    /// One for each thread, in the same order.
    pub stacks: &'a [Stack],
    pub crashed_thread: u64,
    /// Threads that may be stuck, whose work is wanted although they did not crash.
    pub suspects: &'a [u64],
    /// The cause as the signal alone tells it. A fatal `exit` arrives as [`Kind::Abort`].
    pub kind: Kind,
    pub options: HostOptions,
    /// The Erlang process of each related stack, as a term.
    pub related_processes: &'a [u64],
    pub isolation: Isolation,
}

impl Inspection<'_> {
    /// Where to look for the thread-local storage of a thread that has no known thread pointer. glibc
    /// and musl put it just above the outermost frame, at the end of the stack's mapping.
    fn above_stack(&self, stack: &Stack) -> Option<Address> {
        const USUAL_STORAGE: u64 = 8 << 10;
        let outermost = stack.frames.last()?.sp;
        match stack.cut_short {
            None => Some(outermost),
            Some(_) => {
                Some(mapping_at(self.process.mappings, outermost)?.range.end - USUAL_STORAGE)
            }
        }
    }
}

/// The hosts found in a process, ready to read it.
pub(crate) struct Inspectors {
    beam: Option<beam::Inspector>,
    lean: Option<lean::Runtime>,
}

impl Inspectors {
    /// Does the slow work, such as finding symbols. The process may still be running.
    pub fn prepare(
        process: &Process<'_>,
        symbols: &Symbolizer,
        isolation: Isolation,
        missing: &mut Vec<Missing>,
    ) -> Self {
        let Process { modules, memory, has_heap, .. } = *process;
        let beam = || has_heap.then(|| beam::Inspector::prepare(modules, memory, symbols))?;
        let lean = || has_heap.then(|| lean::Runtime::find(modules, memory, symbols))?;
        Self {
            beam: isolated("Erlang", isolation, missing, beam),
            lean: isolated("Lean", isolation, missing, lean),
        }
    }

    pub fn bridge(&self) -> Option<&dyn Bridge> {
        self.beam.as_ref().and_then(beam::Inspector::bridge)
    }

    /// Reads the hosts' state. The process is stopped meanwhile, so this is quick.
    pub fn inspect(&self, inspection: &Inspection<'_>, missing: &mut Vec<Missing>) -> Findings {
        let beam = || Some(self.beam.as_ref()?.inspect(inspection));
        let lean = || Some(self.lean.as_ref()?.inspect(inspection));
        Findings {
            beam: isolated("Erlang", inspection.isolation, missing, beam),
            lean: isolated("Lean", inspection.isolation, missing, lean),
        }
    }
}

fn isolated<T>(
    language: &str,
    isolation: Isolation,
    missing: &mut Vec<Missing>,
    step: impl FnOnce() -> Option<T>,
) -> Option<T> {
    isolation.run(step).unwrap_or_else(|| {
        missing.push(
            format!("{language} frames: reading the host's state failed or took too long").into(),
        );
        None
    })
}

/// What the hosts read. The minidump stores it, so a field is never renamed or removed.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Findings {
    beam: Option<beam::Findings>,
    lean: Option<lean::Findings>,
}

impl Findings {
    /// Visits each text that was read from the process, with the name of its fact or field.
    pub fn each_text(&mut self, visit: &mut dyn FnMut(&str, &mut String)) {
        self.beam.iter_mut().for_each(|beam| beam.each_text(visit));
        self.lean.iter_mut().for_each(|lean| lean.each_text(visit));
    }

    /// Adds frames and facts to a report whose native frames are named, and may correct its cause.
    pub fn explain(&self, report: &mut Report) {
        self.beam.iter().for_each(|beam| beam.explain(report));
        self.lean.iter().for_each(|lean| lean.explain(report));
    }
}
