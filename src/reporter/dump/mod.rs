//! The memory that goes into the full minidump.

mod annotations;
mod encode;

use std::collections::BTreeMap;

use super::system_streams::SystemStreams;
use super::{Target, isolate, redact, stacks};
use crate::base::Settings;
use crate::handler::incident::{Incident, Plan};
use crate::handler::privacy::{self, Content, Secrets};
use crate::process::{self, Address, MemoryExt, Module, Process, Thread};
use crate::unwind::Stack;

/// How much is copied of each end of a stack.
const CRASHED_STACK: u64 = 256 << 10;
const OTHER_STACK: u64 = 32 << 10;
/// How much code is copied around the faulting instruction, for readers that decode it.
const CODE: u64 = 256;
/// The size of a thread's entry, context and name.
const THREAD_BYTES: u64 = 1400;

pub(super) struct Dump {
    incident: Incident,
    /// The marked thread first, each with the start of its innermost piece of stack.
    threads: Vec<(Thread, Option<Address>)>,
    /// Copies of stack memory, sorted by address.
    stacks: Vec<(Address, Vec<u8>)>,
    code: Option<(Address, Vec<u8>)>,
    modules: Vec<Module>,
    os_version: String,
    system_streams: Option<SystemStreams>,
    /// The text of Linux's memory map, or nothing.
    maps: Vec<u8>,
    has_every_thread: bool,
}

impl Dump {
    /// Copies memory out of the stopped process. Threads and stacks get half of the cap at most.
    pub fn capture(
        process: &Process<'_>,
        threads: &[Thread],
        stacks: &BTreeMap<u64, Stack>,
        incident: &Incident,
        plan: &Plan,
        target: &Target,
    ) -> Self {
        let mut threads: Vec<_> = threads
            .iter()
            .filter(|thread| thread.registers.is_some())
            .filter_map(|thread| Some((thread, stacks.get(&thread.id)?)))
            .collect();
        let marked =
            threads.iter().position(|(thread, _)| thread.id == incident.marked_thread).unwrap_or(0);
        threads[..=marked].rotate_right(1);
        let mut dump = Self {
            incident: *incident,
            threads: Vec::new(),
            stacks: Vec::new(),
            code: None,
            modules: process.modules.to_vec(),
            os_version: target.os_version().unwrap_or_default(),
            system_streams: isolate(plan.settings.deadline / 4, || {
                SystemStreams::of(target.system_dump()?)
            })
            .flatten()
            .filter(|streams| streams.body().len() as u64 <= plan.settings.max_dump_size / 4),
            maps: target.maps.clone(),
            has_every_thread: true,
        };
        let mut room = plan.settings.max_dump_size / 2;
        for (index, &(thread, stack)) in threads.iter().enumerate() {
            let Some(rest) = room.checked_sub(THREAD_BYTES) else {
                dump.has_every_thread = false;
                break;
            };
            room = rest;
            let share = room / (threads.len() - index) as u64;
            let limit = if index == 0 {
                CRASHED_STACK.min(room / 4)
            } else {
                OTHER_STACK.min(share.max(2048) / 2)
            };
            let pieces = stacks::pieces(stack, limit & !7, process, &plan.landmarks);
            for piece in &pieces {
                let bytes = process
                    .memory
                    .read_up_to(piece.start, (piece.end - piece.start).min(room) as usize);
                room -= bytes.len() as u64;
                dump.add_stack(piece.start, bytes);
            }
            dump.threads.push((thread.clone(), pieces.first().map(|piece| piece.start)));
        }
        let start = incident.registers.pc() - CODE / 2;
        let is_code = process::module_at(process.modules, start).is_some();
        dump.code = is_code.then(|| (start, process.memory.read_up_to(start, CODE as usize)));
        dump
    }

    /// Readers drop regions that overlap, so the lower one is cut short.
    fn add_stack(&mut self, start: Address, mut bytes: Vec<u8>) {
        let place = self.stacks.partition_point(|&(other, _)| other < start);
        if let Some(&(next, _)) = self.stacks.get(place) {
            bytes.truncate((next - start) as usize);
        }
        if bytes.is_empty() {
            return;
        }
        if let Some((before, earlier)) = self.stacks[..place].last_mut() {
            earlier.truncate((start - *before) as usize);
        }
        self.stacks.insert(place, (start, bytes));
    }

    pub fn redact(&mut self, secrets: &Secrets, target: &Target, settings: &Settings) {
        let names = self.threads.iter_mut().filter_map(|(thread, _)| thread.name.as_mut());
        names.for_each(|name| redact::text(name, Content::Message, secrets));
        for module in &mut self.modules {
            let mut path = module.path.to_string_lossy().into_owned();
            redact::text(&mut path, Content::Path, secrets);
            // minidump-writer's list of modules would still have the secret.
            self.system_streams.take_if(|_| path != module.path.to_string_lossy());
            module.path = path.into();
        }
        secrets.blank(&mut self.maps, Content::Path);
        if !secrets.is_complete() {
            self.stacks.clear();
        }
        for &mut (start, ref mut bytes) in &mut self.stacks {
            secrets.blank(bytes, Content::Stack);
            if settings.scrub_stacks {
                let stack = process::mapping_at(&target.mappings, start)
                    .map(|mapping| mapping.range.clone());
                let stack = stack.unwrap_or(start..start + bytes.len() as u64);
                privacy::scrub(bytes, |word| {
                    stack.contains(&word) || process::module_at(&target.modules, word).is_some()
                });
            }
        }
    }
}
