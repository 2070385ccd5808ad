//! The segments and notes of an ELF core file, as Linux, gdb and qemu-user write them.
//!
//! The layouts are those of Linux 6.1: include/linux/elfcore.h and fs/binfmt_elf.c.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::pod::{self, Pod};

use crate::process::{Address, Arch, Mapping, Memory, Registers, Thread, path_from};
use crate::report::Bytes;
use crate::reporter::landmarks;

/// Each is far above what a process can have by default.
const MOST_SEGMENTS: u64 = 1 << 20;
const MOST_NOTES: usize = 1 << 20;
const LARGEST_NOTE: u64 = 64 << 20;

const NT_PRSTATUS: u32 = 1;
const NT_PRPSINFO: u32 = 3;
const NT_AUXV: u32 = 6;
const NT_ARM_TLS: u32 = 0x401;
const NT_SIGINFO: u32 = 0x5349_4749;
const NT_FILE: u32 = 0x4649_4c45;
/// For each of [`Arch::register_names`], its place in `user_regs_struct`.
const X86_64_ORDER: [usize; 18] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16, 18];
const X86_64_FS_BASE: usize = 21;

/// A mapping of the process, whose first `dumped` bytes were to be written at `offset`.
pub(super) struct Segment {
    pub mapping: Mapping,
    pub dumped: u64,
    offset: u64,
}

pub(super) struct Core {
    file: File,
    pub arch: Arch,
    pub size: u64,
    /// What its headers promise.
    pub whole_size: u64,
    /// Sorted by address.
    pub segments: Vec<Segment>,
    pub notes: Notes,
}

#[derive(Default)]
pub(super) struct Notes {
    pub pid: u32,
    /// The one that took the signal comes first.
    pub threads: Vec<Thread>,
    pub signal: i32,
    /// The first thread's `siginfo_t`. qemu-user writes none.
    pub signal_info: Option<Vec<u8>>,
    pub auxiliary: Vec<u8>,
    /// The mappings of files, without their permissions. qemu-user lists none.
    pub files: Vec<Mapping>,
    pub is_by_gdb: bool,
}

impl Core {
    pub fn read(file: File) -> Result<Self, String> {
        let size = file.metadata().map_err(|error| error.to_string())?.len();
        let cut = || "the core file is cut off or damaged within its headers".to_owned();
        let header: FileHeader64<LE> = read_one(&file, 0).ok_or_else(cut)?;
        let is_64_bit = pod::bytes_of(&header).starts_with(b"\x7fELF\x02\x01");
        let arch = match header.e_machine.get(LE) {
            elf::EM_X86_64 if is_64_bit => Arch::X86_64,
            elf::EM_AARCH64 if is_64_bit => Arch::Aarch64,
            _ => return Err("only core files of x86_64 and aarch64 can be read".into()),
        };
        let count = match header.e_phnum.get(LE) {
            elf::PN_XNUM => read_one::<SectionHeader64<LE>>(&file, header.e_shoff.get(LE))
                .map(|first| first.sh_info.get(LE).into())
                // That header is at the very end. The notes follow the table, and come first in it.
                .or_else(|| {
                    let notes: ProgramHeader64<LE> = read_one(&file, header.e_phoff.get(LE))?;
                    let table = notes.p_offset.get(LE).checked_sub(header.e_phoff.get(LE))?;
                    Some(table / size_of_val(&notes) as u64)
                }),
            count => Some(count.into()),
        };
        let table = count.filter(|&count| count <= MOST_SEGMENTS).and_then(|count| {
            read_at(&file, header.e_phoff.get(LE), count * size_of::<ProgramHeader64<LE>>() as u64)
        });
        let table = table.ok_or_else(cut)?;
        let headers: &[ProgramHeader64<LE>] = pod::slice_from_all_bytes(&table).unwrap_or_default();
        let place = |it: &ProgramHeader64<LE>| {
            it.p_offset.get(LE)..it.p_offset.get(LE).saturating_add(it.p_filesz.get(LE))
        };
        let of_type = |kind| headers.iter().filter(move |it| it.p_type.get(LE) == kind);
        let whole_size = headers.iter().map(|it| place(it).end).max().unwrap_or(0);
        let mut segments: Vec<_> = of_type(elf::PT_LOAD).filter_map(Segment::new).collect();
        segments.sort_by_key(|segment| segment.mapping.range.start);
        segments.dedup_by(|later, earlier| later.mapping.range.start < earlier.mapping.range.end);
        let notes = of_type(elf::PT_NOTE).next().map(|it| Notes::read(&file, arch, place(it)));
        match notes.filter(|notes| !notes.threads.is_empty()) {
            Some(notes) => Ok(Self { file, arch, size, whole_size, segments, notes }),
            None if size < whole_size => Err(format!(
                "the core file is cut off at {} of {}, before the threads' registers, which gdb writes last",
                Bytes(size),
                Bytes(whole_size)
            )),
            None => Err("the core file is damaged, or not from Linux: it lists no thread".into()),
        }
    }

    pub fn auxiliary(&self, key: libc::c_ulong) -> Address {
        landmarks::auxiliary(&self.notes.auxiliary, key)
    }

    pub fn segment_at(&self, address: Address) -> Option<&Segment> {
        let after = self.segments.partition_point(|it| it.mapping.range.start <= address);
        self.segments[..after].last().filter(|it| it.mapping.range.contains(&address))
    }
}

/// What the file itself holds, up to the end of one segment.
impl Memory for Core {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let Some(segment) = self.segment_at(address) else { return 0 };
        let skip = address - segment.mapping.range.start;
        let count = segment.dumped.saturating_sub(skip).min(buffer.len() as u64) as usize;
        let offset = segment.offset.saturating_add(skip);
        // The unwinder may probe gigabytes of absent stack, a page at a time.
        if count == 0 || offset >= self.size {
            return 0;
        }
        self.file.read_at(&mut buffer[..count], offset).unwrap_or(0)
    }
}

impl Segment {
    fn new(header: &ProgramHeader64<LE>) -> Option<Self> {
        let (start, size) = (header.p_vaddr.get(LE), header.p_memsz.get(LE));
        let range = Address(start)..Address(start.checked_add(size).filter(|_| size > 0)?);
        let mapping = with_permissions(Mapping { range, ..Mapping::default() }, header);
        let dumped = header.p_filesz.get(LE).min(size);
        Some(Self { mapping, dumped, offset: header.p_offset.get(LE) })
    }
}

pub(super) fn with_permissions(mapping: Mapping, header: &ProgramHeader64<LE>) -> Mapping {
    let [readable, writable, executable] =
        [elf::PF_R, elf::PF_W, elf::PF_X].map(|flag| header.p_flags.get(LE).contains(flag));
    Mapping { readable, writable, executable, ..mapping }
}

impl Notes {
    /// Takes what there is, up to the first note that is cut off.
    fn read(file: &File, arch: Arch, Range { mut start, end }: Range<u64>) -> Self {
        let mut notes = Self::default();
        for _ in 0..MOST_NOTES {
            let Some(head) = read_at(file, start, 16).filter(|_| start < end) else { break };
            let [name_size, size, kind] = [0, 4, 8].map(|at| integer(&head, at) as u32);
            let body = start + 12 + u64::from(name_size).next_multiple_of(4);
            let read = || read_at(file, body, size.into());
            match &head[12..] {
                b"CORE" | b"LINU" => drop(notes.add(arch, kind, read)),
                b"GDB\0" => notes.is_by_gdb = true,
                _ if name_size == 0 => break,
                _ => {}
            }
            start = body + u64::from(size).next_multiple_of(4);
        }
        notes
    }

    fn add(&mut self, arch: Arch, kind: u32, read: impl Fn() -> Option<Vec<u8>>) -> Option<()> {
        match kind {
            NT_PRSTATUS => {
                let status = read()?;
                let thread = thread(arch, &status)?;
                if self.threads.is_empty() {
                    self.signal = (integer(&status, 12) as i16).into();
                }
                self.threads.push(thread);
            }
            NT_ARM_TLS => {
                self.threads.last_mut()?.thread_pointer = Some(Address(integer(&read()?, 0)))
            }
            NT_PRPSINFO => self.pid = integer(&read()?, 24) as u32,
            NT_SIGINFO if self.threads.len() == 1 => self.signal_info = read(),
            NT_AUXV => self.auxiliary = read()?,
            NT_FILE => self.files = mapped_files(&read()?)?,
            _ => {}
        }
        Some(())
    }
}

fn thread(arch: Arch, status: &[u8]) -> Option<Thread> {
    let saved = status.get(112..)?.as_chunks().0;
    let saved = |index: usize| saved.get(index).copied().map(u64::from_le_bytes);
    let mut values = [0; 34];
    for (index, value) in values.iter_mut().enumerate().take(arch.register_names().len()) {
        *value = saved(if arch == Arch::X86_64 { X86_64_ORDER[index] } else { index })?;
    }
    let pointer = saved(X86_64_FS_BASE).filter(|&base| arch == Arch::X86_64 && base != 0);
    Some(Thread {
        id: (integer(status, 32) as u32).into(),
        registers: Some(Registers { arch, values }),
        thread_pointer: pointer.map(Address),
        ..Thread::default()
    })
}

/// A count, the size of a page, then each start, end and offset in pages, and then each path.
fn mapped_files(note: &[u8]) -> Option<Vec<Mapping>> {
    let (count, page) = (usize::try_from(integer(note, 0)).ok()?, integer(note, 8));
    let (table, paths) = note.get(16..)?.split_at_checked(count.checked_mul(24)?)?;
    let files = table.chunks(24).zip(paths.split(|&byte| byte == 0)).map(|(entry, path)| Mapping {
        range: Address(integer(entry, 0))..Address(integer(entry, 8)),
        file_offset: integer(entry, 16).wrapping_mul(page),
        name: path_from(path),
        readable: true,
        ..Mapping::default()
    });
    Some(files.filter(|file| !file.range.is_empty()).collect())
}

/// The eight bytes at `at`, with zeros for those past the end. A cast gives a narrower field.
pub(super) fn integer(bytes: &[u8], at: usize) -> u64 {
    let mut word = [0; 8];
    crate::base::text::copy(&mut word, bytes.get(at..).unwrap_or_default());
    u64::from_le_bytes(word)
}

fn read_at(file: &File, offset: u64, size: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (size <= LARGEST_NOTE).then_some(size)? as usize];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

fn read_one<T: Pod>(file: &File, offset: u64) -> Option<T> {
    pod::from_bytes(&read_at(file, offset, size_of::<T>() as u64)?).ok().map(|(value, _)| *value)
}
