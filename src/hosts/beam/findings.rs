//! What was read of the VM, and where it goes in a report.

use serde::Serialize;

use super::callback::Callback;
use crate::base::hosts::{announced_death, failed_allocation};
use crate::process::Address;
use crate::report::{Fact, Frame, HostFacts, Report, Thread};

/// The VM's functions that call a NIF or end the VM, which say nothing of the cause.
const MACHINERY: [&str; 8] = [
    "beam_jit_call_nif",
    "erts_call_dirty_nif",
    "erts_exit",
    "erl_assert_error",
    "erts_alc_fatal_error",
    "erts_alloc_enomem",
    "erts_alloc_n_enomem",
    "erts_realloc_n_enomem",
];

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(in crate::hosts) struct Findings {
    pub(super) facts: Vec<Fact>,
    pub(super) threads: Vec<ThreadFindings>,
    pub(super) missing: Vec<String>,
    /// For the first of the report's related stacks, in their order.
    pub(super) related: Vec<Vec<Fact>>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(super) struct ThreadFindings {
    pub id: u64,
    pub facts: Vec<Fact>,
    /// With the stack pointer of the frame that made the call.
    pub callback: Option<(Callback, Address)>,
    #[serde(rename = "seam")]
    pub insert_at: InsertAt,
    /// The Erlang function that the JIT's frame is in.
    pub running: Option<Frame>,
    /// Innermost first.
    pub calls: Vec<Frame>,
}

/// Where the Erlang frames belong among the native ones, which are known by their stack pointers.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(super) enum InsertAt {
    /// After the JIT's frame. Unless it was `bridged`, what follows it is not the native stack.
    Jit { sp: Address, bridged: bool },
    /// Before the scheduler loop.
    Loop { sp: Address },
    #[default]
    End,
}

impl Findings {
    pub fn each_text(&mut self, visit: &mut dyn FnMut(&str, &mut String)) {
        let of_threads = self.threads.iter_mut().flat_map(|thread| &mut thread.facts);
        let all = self.facts.iter_mut().chain(of_threads).chain(self.related.iter_mut().flatten());
        all.for_each(|fact| visit(&fact.name, &mut fact.value));
        for thread in &mut self.threads {
            for frame in thread.running.iter_mut().chain(&mut thread.calls) {
                frame.function.iter_mut().for_each(|function| visit("function", function));
                frame.file.iter_mut().for_each(|file| visit("file", file));
                frame.module.iter_mut().for_each(|module| visit("module", module));
            }
        }
    }

    pub fn explain(&self, report: &mut Report) {
        report.hosts.push(HostFacts { name: "beam".to_owned(), facts: self.facts.clone() });
        report.missing.extend(self.missing.iter().map(Into::into));
        for (stack, facts) in report.related.iter_mut().zip(&self.related) {
            stack.facts.extend_from_slice(facts);
            for frame in &mut stack.frames {
                let name = frame.function.take();
                frame.function = name.as_deref().and_then(nif_as_written).or(name);
            }
        }
        if let Some(size) = failed_allocation(&report.message) {
            report.memory.failed_allocation = Some(size);
        }
        let was_announced = announced_death(report.message.as_bytes()).is_some();
        for thread in &mut report.threads {
            if thread.crashed && was_announced {
                drop_printing(&mut thread.frames);
            }
            // What `erts_exit` calls has no name in a stripped VM.
            let inside_exit = thread.frames.iter().position(is_exit).unwrap_or(0);
            for (index, frame) in thread.frames.iter_mut().enumerate() {
                frame.machinery |= index < inside_exit;
                if let Some(name) = frame.function.as_deref().and_then(nif_as_written) {
                    frame.function = Some(name);
                }
                let name = frame.function.as_deref().unwrap_or_default();
                frame.machinery |= MACHINERY.iter().any(|prefix| name.starts_with(prefix));
            }
            if let Some(found) = self.threads.iter().find(|found| found.id == thread.id) {
                found.explain(thread);
            }
        }
    }
}

impl ThreadFindings {
    fn explain(&self, thread: &mut Thread) {
        let frames = &mut thread.frames;
        if let Some((callback, sp)) = self.callback {
            let caller = frames.iter().find(|frame| frame.stack_pointer == Some(sp));
            let caller = caller.and_then(|frame| frame.function.as_deref());
            thread.facts.push(Fact::new("context", callback.describe(caller)));
        }
        thread.facts.extend_from_slice(&self.facts);

        let is_at = |frame: &Frame, sp| frame.stack_pointer == Some(sp);
        let place = match self.insert_at {
            InsertAt::Jit { sp, bridged } => {
                let jit =
                    frames.iter().position(|frame| is_at(frame, sp) && frame.module.is_none());
                jit.map(|jit| {
                    frames.truncate(if bridged { frames.len() } else { jit + 1 });
                    frames[jit].note = Some("JIT code".to_owned());
                    frames[jit] = self.running.clone().unwrap_or_else(|| frames[jit].clone());
                    jit + 1
                })
            }
            InsertAt::Loop { sp } => frames.iter().position(|frame| is_at(frame, sp)),
            InsertAt::End => None,
        };
        let place = place.unwrap_or(frames.len());
        frames.splice(place..place, self.calls.iter().cloned());
    }
}

/// `#[rustler::nif]` moves the user's function into a closure of its own (Rustler 0.39).
#[inline(never)]
fn nif_as_written(name: &str) -> Option<String> {
    let (module, inside) = name.split_once("::_::__INVENTORY::nif_func::wrapper::")?;
    let (_closure, function) = inside.split_once("::")?;
    (!function.starts_with('{')).then(|| format!("{module}::{function}"))
}

/// An announced death is reported from inside the VM's call of `write`, whose frames say nothing of the cause.
fn drop_printing(frames: &mut Vec<Frame>) {
    let is_vm =
        |frame: &Frame| frame.module.as_deref().is_some_and(|name| name.starts_with("beam"));
    let first = frames.iter().position(is_exit).or_else(|| frames.iter().position(is_vm));
    frames.drain(..first.unwrap_or(0));
}

fn is_exit(frame: &Frame) -> bool {
    frame.function.as_deref() == Some("erts_exit")
}
