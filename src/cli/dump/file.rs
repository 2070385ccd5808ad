//! The standard streams of a minidump, as the process that analysis reads.

use std::io;
use std::path::Path;

use memmap2::Mmap;
use minidump::format::MINIDUMP_STREAM_TYPE as StreamType;
use minidump::system_info::{Cpu, Os as DumpOs};
use minidump::{
    CodeView, Minidump, MinidumpContext, MinidumpException, MinidumpLinuxMaps, MinidumpModule,
    MinidumpModuleList, MinidumpSystemInfo, MinidumpThreadList, MinidumpThreadNames,
};

use super::memory::Pieces;
use crate::cli::input;
use crate::handler::minidump::stream::{EVIDENCE, REPORT};
use crate::process::{Address, Arch, Mapping, Module, Os, Registers, Thread};

/// Only a full-memory dump goes past 4 GiB.
const LARGEST_FILE: u64 = 64 << 30;
const MOST_STREAMS: usize = 4096;
/// For each stream that is parsed into memory. It allows 300,000 threads or 150,000 modules.
const LARGEST_LIST: usize = 16 << 20;
/// The limit for all the names in one list, which may all point at the same bytes.
const MOST_NAME_BYTES: u64 = 64 << 20;

pub(super) struct Dump<'a> {
    pub file: Minidump<'a, &'a [u8]>,
    pub system: MinidumpSystemInfo,
    pub os: Os,
    pub arch: Arch,
    /// The thread that the exception names has the registers of the fault.
    pub threads: Vec<Thread>,
    pub modules: Vec<Module>,
    /// The first module that the dump lists.
    pub executable: Option<String>,
    pub mappings: Vec<Mapping>,
    pub memory: Pieces<'a>,
}

pub(in crate::cli) fn is_minidump(start: &[u8]) -> bool {
    start.starts_with(b"MDMP") || start.starts_with(b"PMDM")
}

pub(super) fn map(path: &Path) -> io::Result<Mmap> {
    let file = input::open(path, LARGEST_FILE)?;
    // SAFETY: reports are replaced by renaming and never rewritten, so the bytes do not change.
    unsafe { Mmap::map(&file) }
}

impl<'a> Dump<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, String> {
        let file = open(bytes)?;
        let system: MinidumpSystemInfo =
            file.get_stream().map_err(damaged("system information"))?;
        let (os, arch) = platform(&system)?;
        let list: MinidumpThreadList = file.get_stream().map_err(damaged("thread list"))?;
        let names = file.get_stream::<MinidumpThreadNames>().unwrap_or_default();
        let exception = file.get_stream::<MinidumpException>().ok();
        let threads = list.threads.iter().map(|thread| {
            let id = thread.raw.thread_id;
            let fault = exception.as_ref().filter(|exception| exception.thread_id == id);
            let fault = fault.and_then(|exception| exception.context(&system, None));
            let context = fault.or_else(|| thread.context(&system, None));
            Thread {
                id: id.into(),
                name: names.get_name(id).map(String::from).filter(|name| !name.is_empty()),
                registers: context.and_then(|context| registers(arch, &context)),
                thread_pointer: None,
            }
        });
        let threads: Vec<_> = threads.collect();
        if threads.is_empty() {
            return Err("the minidump lists no thread".to_owned());
        }

        let loaded = match file.get_stream::<MinidumpModuleList>() {
            Err(minidump::Error::StreamNotFound) => MinidumpModuleList::new(),
            list => list.map_err(damaged("module list"))?,
        };
        let executable = loaded.main_module().map(|module| module.name.clone());
        let modules = loaded.by_addr().map(|loaded| module(os, loaded)).collect();
        let (mappings, memory) = (mappings(&file), memory(bytes, &file, &list)?);
        Ok(Self { file, system, os, arch, threads, modules, executable, mappings, memory })
    }

    pub fn stream(&self, kind: u32) -> Option<&[u8]> {
        self.file.get_raw_stream(kind).ok().filter(|bytes| !bytes.is_empty())
    }
}

/// Opens a dump, after checking for damage and huge sizes that the `minidump` crate would accept.
fn open(bytes: &[u8]) -> Result<Minidump<'_, &[u8]>, String> {
    if !is_minidump(bytes) {
        return Err("not a minidump".to_owned());
    } else if bytes.starts_with(b"PMDM") {
        return Err("the minidump is from a big-endian machine, which is not supported".to_owned());
    } else if word(bytes, 8).is_some_and(|streams| streams > MOST_STREAMS) {
        return Err(format!("the minidump is damaged: it claims over {MOST_STREAMS} streams"));
    }
    let file = Minidump::read(bytes).map_err(|error| match error {
        minidump::Error::VersionMismatch => "the minidump has an unknown version".to_owned(),
        _ => cut_off(bytes),
    })?;
    for stream in file.all_streams() {
        let (start, size) = (stream.location.rva as usize, stream.location.data_size as usize);
        let body =
            bytes.get(start..).and_then(|rest| rest.get(..size)).ok_or_else(|| cut_off(bytes))?;
        let is = |kind: StreamType| stream.stream_type == kind as u32;
        // The size of an entry, and where in it the offset of its name is.
        let names = match () {
            () if is(StreamType::ModuleListStream) => name_bytes(bytes, body, 108, 20),
            () if is(StreamType::ThreadNamesStream) => name_bytes(bytes, body, 12, 4),
            () => 0,
        };
        let is_ours = [EVIDENCE, REPORT].contains(&stream.stream_type);
        if names > MOST_NAME_BYTES || (size > LARGEST_LIST && !is_ours) {
            return Err(format!("the minidump's stream {:#x} is too large", stream.stream_type));
        }
    }
    Ok(file)
}

fn name_bytes(bytes: &[u8], list: &[u8], entry_size: usize, name_at: usize) -> u64 {
    let length = |entry| word(bytes, word(entry, name_at)?).filter(|&length| length < bytes.len());
    list.rchunks_exact(entry_size).filter_map(length).map(|length| length as u64).sum()
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

fn cut_off(bytes: &[u8]) -> String {
    format!("the minidump is cut off after {} bytes", bytes.len())
}

fn damaged(part: &str) -> impl Fn(minidump::Error) -> String {
    move |error| match error {
        minidump::Error::StreamNotFound => format!("the minidump has no {part}"),
        _ => format!("the minidump's {part} is cut off or damaged"),
    }
}

fn platform(system: &MinidumpSystemInfo) -> Result<(Os, Arch), String> {
    let os = match system.os {
        DumpOs::Linux | DumpOs::Android => Os::Linux,
        DumpOs::MacOs | DumpOs::Ios => Os::MacOs,
        other => {
            return Err(format!(
                "the minidump is from {other}; only Linux and macOS are supported"
            ));
        }
    };
    match system.cpu {
        Cpu::X86_64 => Ok((os, Arch::X86_64)),
        Cpu::Arm64 => Ok((os, Arch::Aarch64)),
        other => {
            Err(format!("the minidump's CPU is {other}; only x86_64 and aarch64 are supported"))
        }
    }
}

fn registers(arch: Arch, context: &MinidumpContext) -> Option<Registers> {
    use minidump::MinidumpRawContext::{Amd64, Arm64, OldArm64};
    let flags = match &context.raw {
        Amd64(raw) => raw.eflags,
        Arm64(raw) => raw.cpsr,
        OldArm64(raw) => raw.cpsr,
        _ => return None,
    };
    let mut registers = Registers { arch, values: [0; 34] };
    for (value, name) in registers.values.iter_mut().zip(arch.register_names()) {
        *value = context.get_register(name).unwrap_or(flags.into());
    }
    // A thread that could not be stopped is written with blank registers.
    Some(registers).filter(|registers| registers.pc().0 != 0 || registers.sp().0 != 0)
}

fn module(os: Os, loaded: &MinidumpModule) -> Module {
    let mut build_id = match &loaded.codeview_info {
        Some(CodeView::Elf(info)) => info.build_id.clone(),
        // Read as a GUID: a Mach-O UUID was byte-swapped to fit, and an ELF build id was not.
        Some(CodeView::Pdb70(info)) => {
            let guid = &info.signature;
            let (first, second, third) = match os {
                Os::MacOs => {
                    (guid.data1.to_be_bytes(), guid.data2.to_be_bytes(), guid.data3.to_be_bytes())
                }
                Os::Linux => {
                    (guid.data1.to_le_bytes(), guid.data2.to_le_bytes(), guid.data3.to_le_bytes())
                }
            };
            [&first[..], &second, &third, &guid.data4].concat()
        }
        _ => Vec::new(),
    };
    if build_id.iter().all(|&byte| byte == 0) {
        build_id.clear();
    }
    Module {
        base: Address(loaded.raw.base_of_image),
        size: loaded.raw.size_of_image.into(),
        path: loaded.name.trim_end_matches(" (deleted)").into(),
        build_id,
        mapped_file: None,
    }
}

fn mappings<'a>(file: &Minidump<'a, &'a [u8]>) -> Vec<Mapping> {
    let maps = file.get_stream::<MinidumpLinuxMaps>().unwrap_or_default();
    // `by_addr` takes each end as inclusive, and so drops a mapping that touches the one before.
    let mappings = maps.iter().map(|line| Mapping {
        range: Address(line.map.address.0)..Address(line.map.address.1),
        readable: line.is_readable(),
        writable: line.is_writable(),
        executable: line.is_executable(),
        file_offset: line.map.offset,
        name: Default::default(),
    });
    let mut mappings: Vec<_> = mappings.filter(|mapping| !mapping.range.is_empty()).collect();
    mappings.sort_by_key(|mapping| mapping.range.start);
    mappings
}

fn memory<'a>(
    bytes: &'a [u8],
    file: &Minidump<'a, &'a [u8]>,
    threads: &MinidumpThreadList<'_>,
) -> Result<Pieces<'a>, String> {
    let mut pieces = Vec::new();
    let mut add = |start: u64, offset: u64, size: u64| {
        let rest = usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..));
        let piece = rest.and_then(|rest| rest.get(..usize::try_from(size).ok()?));
        pieces.extend(piece.filter(|_| offset > 0).map(|piece| (Address(start), piece)));
        piece.map(drop).ok_or_else(|| cut_off(bytes))
    };
    for stack in threads.threads.iter().map(|thread| &thread.raw.stack) {
        add(stack.start_of_memory_range, stack.memory.rva.into(), stack.memory.data_size.into())?;
    }
    // The crate ties these to a borrow of `file`, so they are found again in `bytes`.
    for piece in file.get_memory().iter().flat_map(|list| list.iter()) {
        let offset = piece.bytes().as_ptr().addr() - bytes.as_ptr().addr();
        add(piece.base_address(), offset as u64, piece.size())?;
    }
    Ok(Pieces::new(pieces))
}
