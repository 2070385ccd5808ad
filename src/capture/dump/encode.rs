//! The full minidump, laid out with minidump-writer's serializers.
//!
//! Its one-call writer is not used: it stops the process with SIGSTOP, which the parent sees, and it
//! copies the whole environment and stacks of any size.

use minidump_writer::mem_writer::{
    Buffer, MemoryArrayWriter, MemoryWriter, MemoryWriterError, write_string_to_location,
};
use minidump_writer::minidump_format::*;

use super::Dump;
use crate::analysis::{EVIDENCE_STREAM, Evidence, REPORT_STREAM};
use crate::handler::{context, os};
use crate::sorted::SortedMap;

type Result<T> = std::result::Result<T, MemoryWriterError>;

const MOST_STREAMS: usize = 12;

impl Dump {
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
