//! The full minidump, laid out with minidump-writer's serializers.
//!
//! Its one-call writer is not used: it stops the process with SIGSTOP, which the parent sees, and it
//! copies the whole environment and stacks of any size.

use minidump_writer::mem_writer::{
    Buffer, MemoryArrayWriter, MemoryWriter, MemoryWriterError, write_string_to_location,
};
use minidump_writer::minidump_format::*;

use super::graft::Graft;
use super::stacks;
use crate::analysis::{EVIDENCE_STREAM, Evidence, REPORT_STREAM};
use crate::config::Settings;
use crate::handler::incident::{Incident, Plan};
use crate::handler::privacy::{self, Secrets};
use crate::handler::{context, os};
use crate::process::{self, Address, Module, Process, Thread};
use crate::sorted::SortedMap;
use crate::sys::Target;
use crate::sys::reporter::isolate;
use crate::unwind::Stack;

type Result<T> = std::result::Result<T, MemoryWriterError>;

/// Of each end of a stack.
const CRASHED_STACK: u64 = 256 << 10;
const OTHER_STACK: u64 = 32 << 10;
/// Around the faulting instruction, for readers that decode it.
const CODE: u64 = 256;
/// A thread's entry, context and name.
const THREAD_BYTES: u64 = 1400;
const MOST_STREAMS: usize = 12;

pub(super) struct Dump {
    incident: Incident,
    /// The marked thread first, each with the start of its innermost piece of stack.
    threads: Vec<(Thread, Option<Address>)>,
    /// By address.
    stacks: Vec<(Address, Vec<u8>)>,
    code: Option<(Address, Vec<u8>)>,
    modules: Vec<Module>,
    os_version: String,
    graft: Option<Graft>,
    texts: Vec<(u32, Vec<u8>)>,
    has_every_thread: bool,
}

impl Dump {
    /// Copies memory out of the stopped process. Threads and stacks get half of the cap at most.
    pub fn capture(
        process: &Process<'_>,
        stacks: &[Stack],
        incident: &Incident,
        plan: &Plan,
        target: &Target,
    ) -> Self {
        let mut threads: Vec<_> = process
            .threads
            .iter()
            .zip(stacks)
            .filter(|(thread, _)| thread.registers.is_some())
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
            graft: isolate(plan.settings.deadline / 4, || Graft::of(target.system_dump()?))
                .flatten()
                .filter(|graft| graft.body().len() as u64 <= plan.settings.max_dump_size / 4),
            texts: target
                .text_streams()
                .into_iter()
                .map(|(kind, text)| (kind, text.to_vec()))
                .collect(),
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

    /// Readers drop regions that overlap, so the lower one gives way.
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
        for &mut (start, ref mut bytes) in &mut self.stacks {
            secrets.blank(bytes);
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

    /// The file, and a line for `missing` if the cap kept anything out. What goes in first matters most.
    pub fn encode(
        &self,
        evidence: &Evidence,
        report: &[u8],
        cap: u64,
    ) -> Result<(Buffer, Option<String>)> {
        let mut file = Writer { buffer: Buffer::with_capacity(256 << 10), streams: Vec::new() };
        let mut header = MemoryWriter::<MDRawHeader>::alloc(&mut file.buffer)?;
        if let Some(graft) = &self.graft {
            file.buffer.write_all(graft.body());
            file.streams.extend(graft.streams.clone());
            file.align();
        }
        let mut directory =
            MemoryArrayWriter::<MDRawDirectory>::alloc_array(&mut file.buffer, MOST_STREAMS)?;
        if self.graft.is_none() {
            self.write_system(&mut file)?;
        }
        self.write_process(&mut file)?;
        self.write_threads(&mut file)?;
        let mut is_whole = (self.graft.is_some() || self.write_modules(&mut file, cap * 3 / 4)?)
            && self.has_every_thread;

        let evidence = serde_json::to_vec(evidence).unwrap_or_default();
        let texts = self.texts.iter().map(|(kind, text)| (*kind, text.as_slice()));
        for (kind, bytes) in [(EVIDENCE_STREAM, evidence.as_slice()), (REPORT_STREAM, report)]
            .into_iter()
            .chain(texts)
        {
            match file.buffer.position() + bytes.len() as u64 + 8 <= cap {
                true => file.stream(kind, |buffer| {
                    buffer.write_all(bytes);
                    Ok(())
                })?,
                false => is_whole = false,
            }
        }

        let stream_count = file.streams.len() as u32;
        for (index, stream) in file.streams.into_iter().enumerate() {
            directory.set_value_at(&mut file.buffer, stream, index)?;
        }
        let value = MDRawHeader {
            signature: MD_HEADER_SIGNATURE,
            version: MD_HEADER_VERSION,
            stream_count,
            stream_directory_rva: directory.position,
            checksum: 0,
            time_date_stamp: (self.incident.time.0 / 1_000_000) as u32,
            flags: 0,
        };
        header.set_value(&mut file.buffer, value)?;
        Ok((
            file.buffer,
            (!is_whole).then(|| {
                "part of crash.dmp: it would have passed LASTGASP_MAX_DUMP_SIZE".to_owned()
            }),
        ))
    }

    fn write_system(&self, file: &mut Writer) -> Result<()> {
        // SAFETY: the struct is integers only.
        let mut system: MDRawSystemInfo = unsafe { std::mem::zeroed() };
        system.processor_architecture = context::architecture(self.incident.registers.arch);
        system.number_of_processors = 1;
        system.platform_id = os::MINIDUMP_PLATFORM;
        system.csd_version_rva = write_string_to_location(&mut file.buffer, &self.os_version)?.rva;
        file.stream(MDStreamType::SystemInfoStream as u32, |buffer| {
            MemoryWriter::alloc_with_val(buffer, system).map(drop)
        })
    }

    fn write_process(&self, file: &mut Writer) -> Result<()> {
        // Its size, the flag for a process id, the id, and three unused times.
        let misc = [24, 1, self.incident.pid, 0, 0, 0];
        file.stream(MDStreamType::MiscInfoStream as u32, |buffer| {
            MemoryArrayWriter::alloc_from_array(buffer, &misc).map(drop)
        })
    }

    fn write_threads(&self, file: &mut Writer) -> Result<()> {
        let code = self.code.iter().filter(|(_, bytes)| !bytes.is_empty());
        let regions: SortedMap<_, _> = (self.stacks.iter().chain(code))
            .map(|&(start, ref bytes)| {
                (
                    start,
                    MDMemoryDescriptor {
                        start_of_memory_range: start.0,
                        memory: file.bytes(bytes),
                    },
                )
            })
            .collect();
        let (mut threads, mut names) = (Vec::new(), Vec::new());
        for (thread, stack) in &self.threads {
            let Some(registers) = &thread.registers else { continue };
            let thread_id = thread.id as u32;
            threads.push(MDRawThread {
                thread_id,
                suspend_count: 0,
                priority_class: 0,
                priority: 0,
                teb: 0,
                stack: stack.and_then(|start| regions.get(&start).copied()).unwrap_or_default(),
                thread_context: file.bytes(context::encode(registers).as_bytes()),
            });
            if let Some(name) = &thread.name {
                let thread_name_rva = write_string_to_location(&mut file.buffer, name)?.rva.into();
                names.push(MDRawThreadName { thread_id, thread_name_rva });
            }
        }
        if let Some(marked) = threads.first() {
            let (exception_code, exception_flags) = os::exception_code(&self.incident);
            let exception_address = self.incident.fault.known_address().unwrap_or_default().0;
            let exception = MDRawExceptionStream {
                thread_id: marked.thread_id,
                __align: 0,
                exception_record: MDException {
                    exception_code,
                    exception_flags,
                    exception_address,
                    ..Default::default()
                },
                thread_context: marked.thread_context,
            };
            file.stream(MDStreamType::ExceptionStream as u32, |buffer| {
                MemoryWriter::alloc_with_val(buffer, exception).map(drop)
            })?;
        }
        file.list(MDStreamType::ThreadListStream, threads.len(), |buffer| {
            MemoryArrayWriter::alloc_from_iter(buffer, threads).map(drop)
        })?;
        file.list(MDStreamType::ThreadNamesStream, names.len(), |buffer| {
            MemoryArrayWriter::alloc_from_iter(buffer, names).map(drop)
        })?;
        file.list(MDStreamType::MemoryListStream, regions.len(), |buffer| {
            MemoryArrayWriter::alloc_from_iter(buffer, regions.into_values()).map(drop)
        })
    }

    /// Whether all of them fitted below the offset `limit`.
    fn write_modules(&self, file: &mut Writer, limit: u64) -> Result<bool> {
        let mut entries = Vec::new();
        for module in &self.modules {
            if file.buffer.position() + 108 * entries.len() as u64 > limit {
                break;
            }
            let id = os::code_view(&module.build_id, module.path.as_os_str().as_encoded_bytes());
            entries.push(MDRawModule {
                base_of_image: module.base.0,
                size_of_image: module.size.try_into().unwrap_or(u32::MAX),
                module_name_rva: write_string_to_location(
                    &mut file.buffer,
                    &module.path.to_string_lossy(),
                )?
                .rva,
                cv_record: if module.build_id.is_empty() {
                    Default::default()
                } else {
                    file.bytes(id.as_bytes())
                },
                ..Default::default()
            });
        }
        let count = entries.len();
        file.list(MDStreamType::ModuleListStream, count, |buffer| {
            MemoryArrayWriter::alloc_from_iter(buffer, entries).map(drop)
        })?;
        Ok(count == self.modules.len())
    }
}

struct Writer {
    buffer: Buffer,
    streams: Vec<MDRawDirectory>,
}

impl Writer {
    fn bytes(&mut self, bytes: &[u8]) -> MDLocationDescriptor {
        self.align();
        let rva = self.buffer.position() as u32;
        self.buffer.write_all(bytes);
        MDLocationDescriptor { rva, data_size: bytes.len() as u32 }
    }

    fn stream(
        &mut self,
        stream_type: u32,
        write: impl FnOnce(&mut Buffer) -> Result<()>,
    ) -> Result<()> {
        self.align();
        let rva = self.buffer.position() as u32;
        write(&mut self.buffer)?;
        let location = MDLocationDescriptor { rva, data_size: self.buffer.position() as u32 - rva };
        self.streams.push(MDRawDirectory { stream_type, location });
        Ok(())
    }

    fn list(
        &mut self,
        kind: MDStreamType,
        count: usize,
        entries: impl FnOnce(&mut Buffer) -> Result<()>,
    ) -> Result<()> {
        self.stream(kind as u32, |buffer| {
            MemoryWriter::alloc_with_val(buffer, count as u32).and_then(|_| entries(buffer))
        })
    }

    fn align(&mut self) {
        let padding = self.buffer.position().wrapping_neg() as usize % 8;
        self.buffer.write_all(&[0; 8][..padding]);
    }
}
