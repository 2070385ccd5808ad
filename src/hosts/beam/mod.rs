//! The Erlang VM: which process called the NIF, and from where.
//!
//! The VM is read from outside, while it is stopped, so a healthy NIF call costs nothing. Its
//! structures are recognised by their shape and checked against each other. No symbol is needed.

mod arguments;
mod callback;
mod code;
mod emulator;
mod findings;
mod globals;
mod jit;
#[cfg(all(test, backend = "linux"))]
mod mac_tests;
#[cfg(backend = "linux")]
mod memory;
mod metadata;
mod process;
mod related;
#[cfg(backend = "linux")]
pub(crate) mod running;
mod scheduler;
mod stack;
mod terms;
#[cfg(test)]
mod tests;
mod thread;
mod words;

use std::path::Path;

use code::Code;
use emulator::Emulator;
pub(super) use findings::Findings;
use findings::ThreadFindings;
use globals::Globals;
#[cfg(backend = "linux")]
pub(crate) use memory::Census;
#[cfg(checks)]
pub(crate) use scheduler::place_of_current_process;
use scheduler::{Scheduler, Schedulers};
use terms::Terms;
use thread::SchedulerThread;

use super::Inspection;
use crate::process::{Address, Memory, Module, Thread, module_at};
use crate::report::Fact;
use crate::symbols::Symbolizer;
use crate::unwind::{Bridge, RawFrame, Stack};

/// Parts of schedulers' thread names (`erl_process.c`, OTP 25 to 29).
const SCHEDULER_NAMES: [&str; 4] = ["sched", "_dirty_", "erts_dcpus", "erts_dios"];

pub(super) struct Inspector {
    emulator: Emulator,
    globals: Globals,
    modules: Vec<Module>,
    nif_libraries: Vec<Module>,
}

impl Inspector {
    pub fn prepare(modules: &[Module], memory: &dyn Memory, symbols: &Symbolizer) -> Option<Self> {
        let emulator = Emulator::find(modules, symbols)?;
        let is_nif = |module: &&Module| {
            let has = |name| symbols.find(module, name).is_some();
            // The plugin is a NIF too, but its frames on a stack are stand-ins, not callbacks.
            has_nif_extension(&module.path) && has("nif_init") && !has("initialize_lastgasp_plugin")
        };
        Some(Self {
            globals: Globals::find(&emulator, memory),
            emulator,
            modules: modules.to_vec(),
            nif_libraries: modules.iter().filter(is_nif).cloned().collect(),
        })
    }

    pub fn bridge(&self) -> Option<&dyn Bridge> {
        self.emulator.build.jit.then_some(&self.emulator)
    }

    pub fn inspect(&self, inspection: &Inspection<'_>) -> Findings {
        let build = &self.emulator.build;
        let terms = match build.unrecognised() {
            Some(reason) => Err(reason),
            None => Terms::new(inspection.process.memory, build.release, &self.globals)
                .ok_or_else(|| "the VM's atom table is damaged, or is not made yet".to_owned()),
        };
        let mut found = Findings { facts: self.facts(terms.as_ref().ok()), ..Findings::default() };
        match terms {
            Ok(terms) => self.inspect_threads(inspection, &terms, &mut found),
            Err(reason) => found.missing.push(format!("Erlang processes and frames: {reason}")),
        }
        found
    }

    fn facts(&self, terms: Option<&Terms<'_>>) -> Vec<Fact> {
        let build = &self.emulator.build;
        let mut facts = vec![
            Fact::new("otp", build.release.to_string()),
            Fact::new("erts", build.erts.as_str()),
            Fact::new("flavor", if build.jit { "jit" } else { "emu" }),
        ];
        let node = terms.zip(self.globals.node).and_then(|(terms, node)| terms.atom(node));
        facts.extend(node.map(|node| Fact::new("node", node)));
        let paths = self.nif_libraries.iter().map(|library| library.path.to_string_lossy());
        facts.extend(paths.map(|path| Fact::new("nif_library", path)));
        facts
    }

    fn inspect_threads(
        &self,
        inspection: &Inspection<'_>,
        terms: &Terms<'_>,
        found: &mut Findings,
    ) {
        let mut code = Code::new(terms, &self.globals);
        let pids = inspection.related_processes.iter();
        found.related =
            pids.map(|&pid| related::process_facts(terms, &self.globals, pid)).collect();
        let mut known = Schedulers::default();
        for (thread, native) in inspection.threads.iter().zip(inspection.stacks) {
            let (id, crashed) = (thread.id, thread.id == inspection.crashed_thread);
            let scheduler = match thread.thread_pointer {
                Some(pointer) => known.of_thread(inspection.process.os, terms.memory, pointer),
                None => inspection
                    .above_stack(native)
                    .and_then(|at| Scheduler::above_stack(terms.memory, at)),
            };
            if let Some(scheduler) = scheduler {
                let keep_nif_arguments = inspection.options.keep_nif_arguments;
                let thread = SchedulerThread {
                    vm: self,
                    terms,
                    scheduler,
                    native,
                    mappings: inspection.process.mappings,
                    crashed,
                    keep_nif_arguments,
                    logger_keys: inspection.options.logger_keys.map(|keys| keys.to_string()),
                };
                let thread = thread.inspect(id, &mut code, &mut found.missing);
                found.threads.push(thread);
            } else if crashed {
                self.inspect_other_thread(thread, native, found);
            }
        }
    }

    fn inspect_other_thread(&self, thread: &Thread, native: &Stack, found: &mut Findings) {
        // Only the two wrappers of `enif_thread_create` can be between such a thread's start and the library.
        let mut outermost = native.frames.iter().rev().map(RawFrame::code_address);
        let mut vm_frames = 0;
        let in_library = outermost.any(|pc| {
            vm_frames += usize::from(self.emulator.image.contains(&pc));
            self.is_in_nif_library(pc)
        });
        // A thread that a NIF starts inherits its scheduler's name, so a name alone proves nothing.
        let name = thread.name.as_deref().unwrap_or_default();
        let may_be_scheduler = SCHEDULER_NAMES.iter().any(|part| name.contains(part));
        if in_library && vm_frames <= 2 && (native.cut_short.is_none() || !may_be_scheduler) {
            let facts = vec![Fact::new("context", "a NIF library's own thread")];
            found.threads.push(ThreadFindings { id: thread.id, facts, ..Default::default() });
        } else if may_be_scheduler {
            let reason = "the Erlang process and its frames: no scheduler was found on this thread";
            found.missing.push(reason.to_owned());
        }
    }

    fn is_in_module(&self, address: Address) -> bool {
        module_at(&self.modules, address).is_some()
    }

    fn is_in_nif_library(&self, address: Address) -> bool {
        module_at(&self.nif_libraries, address).is_some()
    }
}

/// `load_nif` adds `.so`, which spares us the system's versioned libraries. On macOS that name is
/// often a link to a `.dylib`, and dyld records where it leads.
fn has_nif_extension(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "so" || it == "dylib" && !path.starts_with("/usr/lib"))
}
