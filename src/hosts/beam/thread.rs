//! What Erlang was doing on one thread.

use super::callback::Callback;
use super::code::Code;
use super::findings::{InsertAt, ThreadFindings};
use super::process::ErlangProcess;
use super::scheduler::{Scheduler, SchedulerKind};
use super::terms::Terms;
use super::{Inspector, arguments, has_nif_extension, jit, metadata, stack};
use crate::process::{Address, Arch, Mapping, mapping_at};
use crate::report::{Fact, Frame};
use crate::unwind::{FoundBy, RawFrame, Stack};

/// How much of an Erlang stack is read, in words.
const CRASHED_STACK_LIMIT: u64 = 32 << 10;
const OTHER_STACK_LIMIT: u64 = 2 << 10;
/// The JIT puts little on the native stack besides the scheduler's registers.
const JIT_STACK_USE: u64 = 256;

/// A scheduler's thread.
pub(super) struct SchedulerThread<'a> {
    pub vm: &'a Inspector,
    pub terms: &'a Terms<'a>,
    pub scheduler: Scheduler,
    pub native: &'a Stack,
    pub mappings: &'a [Mapping],
    pub crashed: bool,
    pub keep_nif_arguments: bool,
    pub logger_keys: Option<String>,
}

impl SchedulerThread<'_> {
    /// Adds to `missing` what could not be read of the crashed thread.
    pub fn inspect(
        &self,
        id: u64,
        code: &mut Code<'_>,
        missing: &mut Vec<String>,
    ) -> ThreadFindings {
        let mut miss = |what: &str| missing.extend(self.crashed.then(|| what.to_owned()));
        let process = self.scheduler.process.and_then(|at| ErlangProcess::read(self.terms, at));
        let jit = self.jit_frame(process.as_ref());
        let callback = self.callback();
        let in_load = matches!(callback, Some((Callback::Load, _)));
        let mut found =
            ThreadFindings { id, callback, insert_at: self.insert_at(jit), ..Default::default() };
        if let Some(process) = &process {
            found.facts = self.process_facts(process);
            found.running = jit.and_then(|frame| name_jit_frame(frame, code));
            match self.calls(process, jit, in_load, code) {
                Some(calls) => found.calls = calls,
                None => {
                    miss("Erlang callers: the VM had not saved the process's stack at this point")
                }
            }
        } else if self.scheduler.process.is_some() {
            miss("the Erlang process and its frames: its record is damaged, or was being changed");
        }
        if self.crashed || process.is_some() {
            found.facts.push(Fact::new("scheduler", self.scheduler.kind.name()));
        }
        if let (true, Some(process), Some(keys)) = (self.crashed, &process, &self.logger_keys) {
            found.facts.extend(metadata::facts(self.terms, process, keys));
        }
        found
    }

    fn process_facts(&self, process: &ErlangProcess<'_>) -> Vec<Fact> {
        let nif = process.current_function().filter(|_| self.scheduler.in_nif);
        let (nif, arity) = nif.unzip();
        let arguments = arity.zip(self.scheduler.process).filter(|_| self.keep_nif_arguments);
        let arguments = arguments.map(|(arity, process)| {
            let jit = self.vm.emulator.build.jit;
            arguments::describe(self.terms, jit, self.scheduler.registers, process, arity)
        });
        let facts = [
            ("nif", nif),
            ("erlang_process", process.pid()),
            ("registered_name", process.registered_name()),
            ("initial_call", process.initial_call()),
            ("started_as", process.started_as()),
            ("arguments", arguments),
        ];
        facts.into_iter().filter_map(|(name, value)| Some(Fact::new(name, value?))).collect()
    }

    /// `None` where the stack cannot be trusted.
    fn calls(
        &self,
        process: &ErlangProcess<'_>,
        jit: Option<&RawFrame>,
        in_load: bool,
        code: &mut Code<'_>,
    ) -> Option<Vec<Frame>> {
        let (arch, memory) = (self.vm.emulator.arch, self.terms.memory);
        let innermost = if self.scheduler.in_nif || in_load {
            None
        } else if self.scheduler.kind != SchedulerKind::Normal {
            code.running(process.saved_instruction())
        } else {
            let jit = jit.filter(|frame| frame.code_address() != frame.pc)?;
            jit::saved_the_stack(arch, jit.pc, memory).then_some(())?;
            // On aarch64 the JIT's shared code keeps its return address on the native stack.
            let has_record =
                arch == Arch::Aarch64 && (jit.sp..self.scheduler.registers).contains(&jit.fp);
            has_record.then(|| code.caller(memory.read_address(jit.fp + 8)?)).flatten()
        };
        let limit = if self.crashed { CRASHED_STACK_LIMIT } else { OTHER_STACK_LIMIT };
        let mut calls = stack::walk(code, memory, process.stack(), limit);
        calls.splice(..0, innermost);
        Some(calls)
    }

    /// A JIT inside a NIF is in no module either, so the VM's is told by the stack it runs on.
    fn jit_frame(&self, process: Option<&ErlangProcess<'_>>) -> Option<&RawFrame> {
        let emulator = &self.vm.emulator;
        if !emulator.build.jit || self.scheduler.kind != SchedulerKind::Normal {
            return None;
        }
        self.proven_frames().iter().find(|frame| {
            let on_our_stack = self.scheduler.registers - frame.sp <= JIT_STACK_USE
                || process.is_some_and(|process| process.block().contains(&frame.sp));
            on_our_stack && self.may_be_jit_code(frame)
        })
    }

    /// The target of a wild call is in no module either, nor is a library that was overwritten.
    fn may_be_jit_code(&self, frame: &RawFrame) -> bool {
        let address = frame.code_address();
        let is_generated =
            |mapping: &Mapping| mapping.executable && !has_nif_extension(&mapping.name);
        !self.vm.is_in_module(address)
            && match self.mappings {
                [] => !(self.scheduler.in_nif && address == frame.pc),
                mappings => mapping_at(mappings, address).is_some_and(is_generated),
            }
    }

    fn insert_at(&self, jit: Option<&RawFrame>) -> InsertAt {
        if let Some(frame) = jit {
            let bridged = self.native.frames.iter().any(|frame| frame.found_by == FoundBy::Host);
            return InsertAt::Jit { sp: frame.sp, bridged };
        }
        if let Some(above) = self.native.frames.iter().find(|it| it.found_by == FoundBy::Host) {
            return InsertAt::Loop { sp: above.sp };
        }
        // From the outside, a scheduler's stack is a thread wrapper, a thread function and the loop.
        let in_vm = self.native.frames.iter().rev().filter(|frame| self.is_in_vm(frame));
        let whole = self.native.cut_short.is_none();
        in_vm.skip(2).find(|_| whole).map_or(InsertAt::End, |frame| InsertAt::Loop { sp: frame.sp })
    }

    /// With the stack pointer of the VM's frame that made the call.
    fn callback(&self) -> Option<(Callback, Address)> {
        if self.scheduler.in_nif {
            return None;
        }
        // A wrapper of the checks may stand between the VM and the library.
        let mut is_under_library = false;
        self.proven_frames().windows(3).find_map(|frames| {
            let [callee, caller, outer] = frames else { return None };
            is_under_library |= self.vm.is_in_nif_library(callee.code_address());
            (self.is_in_vm(caller) && std::mem::take(&mut is_under_library)).then_some(())?;
            let (memory, process) = (self.terms.memory, self.scheduler.process);
            let callback = Callback::find(memory, caller.sp..outer.sp, process, self.terms.release);
            Some((callback?, caller.sp))
        })
    }

    fn proven_frames(&self) -> &[RawFrame] {
        if self.native.is_confirmed() {
            return &self.native.frames;
        }
        self.native.frames.split(|frame| frame.found_by.is_guess()).next().unwrap_or_default()
    }

    fn is_in_vm(&self, frame: &RawFrame) -> bool {
        self.vm.emulator.image.contains(&frame.code_address())
    }
}

fn name_jit_frame(frame: &RawFrame, code: &mut Code<'_>) -> Option<Frame> {
    Some(Frame { address: Some(frame.pc), ..code.running(frame.code_address())? })
}
