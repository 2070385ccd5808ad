//! The layout of a minidump. The handler writes it to a fixed buffer, and the reporter to a `Vec`.
//!
//! The structures are those of minidump-common 0.26, src/format.rs.

use crate::base::text::{Text, characters, copy};
use crate::base::{Address, Arch, Registers};

/// The types of stream.
pub(crate) mod stream {
    pub const THREAD_LIST: u32 = 3;
    pub const MODULE_LIST: u32 = 4;
    pub const MEMORY_LIST: u32 = 5;
    pub const EXCEPTION: u32 = 6;
    pub const SYSTEM_INFO: u32 = 7;
    pub const MISC_INFO: u32 = 15;
    pub const THREAD_NAMES: u32 = 24;
    /// Our own: the `Evidence`, as JSON.
    pub const EVIDENCE: u32 = 0x4c47_0001;
    /// Our own: a copy of `report.json`.
    pub const REPORT: u32 = 0x4c47_0002;
}

pub(crate) const HEADER_BYTES: usize = 32;
/// Where the header has the number of streams, and the offset of their directory.
pub(crate) const STREAM_COUNT_AT: usize = 8;
pub(crate) const DIRECTORY_AT: usize = 12;
/// A directory entry is a stream's type and its [`Location`].
pub(crate) const DIRECTORY_ENTRY_BYTES: usize = 12;
const MODULE_BYTES: usize = 108;
const MOST_STREAMS: usize = 12;

/// Where a dump is written.
pub(crate) trait Sink {
    fn append(&mut self, bytes: &[u8]);
    fn written(&mut self) -> &mut [u8];
}

impl<const N: usize> Sink for Text<N> {
    fn append(&mut self, bytes: &[u8]) {
        self.push(bytes);
    }

    fn written(&mut self) -> &mut [u8] {
        self.as_bytes_mut()
    }
}

/// A part of the file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub size: u32,
    pub offset: u32,
}

/// A copy of the process's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    pub start: Address,
    pub bytes: Location,
}

#[derive(Clone, Copy)]
pub(crate) struct Thread {
    pub id: u32,
    pub stack: Region,
    pub context: Location,
}

#[derive(Clone, Copy)]
pub(crate) struct Module {
    pub base: Address,
    pub size: u32,
    pub path: Location,
    pub code_view: Location,
}

/// Appends to a dump, which is valid after each call. Streams refer to data that was added before them.
pub(crate) struct Writer<'a> {
    sink: &'a mut dyn Sink,
    directory: usize,
    streams: usize,
}

impl<'a> Writer<'a> {
    /// Starts a dump in an empty sink. `body` goes directly after the header.
    pub fn new(sink: &'a mut dyn Sink, unix_time: u32, body: &[u8]) -> Self {
        const SIGNATURE: u32 = u32::from_le_bytes(*b"MDMP");
        const VERSION: u32 = 0xa793;
        let mut dump = Self { sink, directory: 0, streams: 0 };
        dump.words(&[SIGNATURE, VERSION, 0, 0, 0, unix_time, 0, 0]);
        dump.sink.append(body);
        let directory = dump.bytes(&[0; MOST_STREAMS * DIRECTORY_ENTRY_BYTES]).offset;
        dump.set_word(DIRECTORY_AT, directory);
        Self { directory: directory as usize, ..dump }
    }

    /// The size of the file so far, plus that of a list of `modules` modules.
    pub fn size_with(&mut self, modules: usize) -> u64 {
        self.sink.written().len().saturating_add(modules.saturating_mul(MODULE_BYTES)) as u64
    }

    #[inline(never)]
    pub fn bytes(&mut self, bytes: &[u8]) -> Location {
        self.aligned(|dump| dump.sink.append(bytes))
    }

    /// Stores UTF-8 as UTF-16, after its size in bytes.
    pub fn string(&mut self, text: &[u8]) -> Location {
        self.aligned(|dump| {
            let units: usize = characters(text).map(char::len_utf16).sum();
            dump.words(&[(units as u32).wrapping_mul(2)]);
            for character in characters(text).chain(['\0']) {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    dump.sink.append(&unit.to_le_bytes());
                }
            }
        })
    }

    pub fn thread(&mut self, id: u64, registers: &Registers, stack: Region) -> Thread {
        Thread { id: id as u32, stack, context: self.bytes(context(registers).as_bytes()) }
    }

    /// `record` is the CodeView record that holds the build id, or empty.
    pub fn module(&mut self, base: Address, size: u64, path: &[u8], record: &[u8]) -> Module {
        let (size, path) = (size.try_into().unwrap_or(u32::MAX), self.string(path));
        let code_view = if record.is_empty() { Location::default() } else { self.bytes(record) };
        Module { base, size, path, code_view }
    }

    pub fn system_info(&mut self, arch: Arch, platform: u32, os_version: &[u8]) {
        const ONE_PROCESSOR: u32 = 1 << 16;
        // The `processor_architecture` that goes with `context`.
        let arch = if arch == Arch::X86_64 { 9 } else { 0x8003 };
        let os_version = self.string(os_version);
        self.stream(stream::SYSTEM_INFO, |dump| {
            dump.words(&[arch, ONE_PROCESSOR, 0, 0, 0, platform, os_version.offset, 0]);
            dump.words(&[0; 6]); // The CPU's details.
        });
    }

    pub fn process_id(&mut self, pid: u32) {
        const SIZE: u32 = 24;
        const HAS_PROCESS_ID: u32 = 1;
        self.stream(stream::MISC_INFO, |dump| dump.words(&[SIZE, HAS_PROCESS_ID, pid, 0, 0, 0]));
    }

    pub fn exception(&mut self, thread: &Thread, (code, flags): (u32, u32), address: Address) {
        self.stream(stream::EXCEPTION, |dump| {
            dump.words(&[thread.id, 0, code, flags, 0, 0]);
            dump.address(address);
            dump.words(&[0; 32]); // No parameters.
            dump.location(thread.context);
        });
    }

    pub fn thread_list(&mut self, threads: &[Thread]) {
        self.list(stream::THREAD_LIST, threads, |dump, thread| {
            dump.words(&[thread.id, 0, 0, 0, 0, 0]);
            dump.region(&thread.stack);
            dump.location(thread.context);
        });
    }

    /// Each is a thread's id and a [`string`](Self::string).
    pub fn thread_names(&mut self, names: &[(u32, Location)]) {
        self.list(stream::THREAD_NAMES, names, |dump, &(id, name)| {
            dump.words(&[id, name.offset, 0])
        });
    }

    pub fn memory_list(&mut self, regions: &[Region]) {
        self.list(stream::MEMORY_LIST, regions, Self::region);
    }

    pub fn module_list(&mut self, modules: &[Module]) {
        self.list(stream::MODULE_LIST, modules, |dump, module| {
            dump.address(module.base);
            dump.words(&[module.size, 0, 0, module.path.offset]);
            dump.words(&[0; 13]); // The file's version.
            dump.location(module.code_view);
            dump.words(&[0; 6]);
        });
    }

    /// A stream of `parts`, one after the other.
    pub fn raw_stream(&mut self, kind: u32, parts: &[&[u8]]) {
        self.stream(kind, |dump| parts.iter().for_each(|part| dump.sink.append(part)));
    }

    /// Enters a stream that is already in the file in the directory.
    #[inline(never)]
    pub fn register(&mut self, kind: u32, location: Location) {
        if self.streams < MOST_STREAMS {
            let entry =
                self.directory.wrapping_add(self.streams.wrapping_mul(DIRECTORY_ENTRY_BYTES));
            for (at, word) in [(0, kind), (4, location.size), (8, location.offset)] {
                self.set_word(entry.wrapping_add(at), word);
            }
            self.streams = self.streams.wrapping_add(1);
            self.set_word(STREAM_COUNT_AT, self.streams as u32);
        }
    }

    fn list<T>(&mut self, kind: u32, entries: &[T], write: fn(&mut Self, &T)) {
        self.stream(kind, |dump| {
            dump.words(&[entries.len() as u32]);
            entries.iter().for_each(|entry| write(dump, entry));
        });
    }

    fn stream(&mut self, kind: u32, write: impl FnOnce(&mut Self)) {
        let location = self.aligned(write);
        self.register(kind, location);
    }

    fn aligned(&mut self, write: impl FnOnce(&mut Self)) -> Location {
        let offset = self.align();
        write(self);
        Location { size: (self.sink.written().len() as u32).wrapping_sub(offset), offset }
    }

    /// Pads the file, and returns its new size.
    #[inline(never)]
    fn align(&mut self) -> u32 {
        let padding = self.sink.written().len().wrapping_neg() % 8;
        self.sink.append([0; 8].get(..padding).unwrap_or_default());
        self.sink.written().len() as u32
    }

    fn region(&mut self, region: &Region) {
        self.address(region.start);
        self.location(region.bytes);
    }

    fn location(&mut self, location: Location) {
        self.words(&[location.size, location.offset]);
    }

    fn address(&mut self, address: Address) {
        self.sink.append(&address.0.to_le_bytes());
    }

    #[inline(never)]
    fn words(&mut self, words: &[u32]) {
        words.iter().for_each(|word| self.sink.append(&word.to_le_bytes()));
    }

    #[inline(never)]
    fn set_word(&mut self, at: usize, word: u32) {
        copy(self.sink.written().get_mut(at..).unwrap_or_default(), &word.to_le_bytes());
    }
}

/// `CONTEXT_AMD64` or `CONTEXT_ARM64_OLD`.
/// Vector registers are left out: string functions leave the text they last touched in them.
fn context(registers: &Registers) -> Text<1233> {
    /// From `rax` to `rip`, as indexes of [`Registers::values`].
    const X86_64_ORDER: [usize; 17] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15, 16];
    let value = |index: usize| registers.values.get(index).copied().unwrap_or(0);
    let mut context = Text::EMPTY;
    context.fill(usize::MAX, |bytes| {
        let mut put = |offset: usize, index: usize, word: u64| {
            let at = offset.wrapping_add(index.wrapping_mul(8));
            copy(bytes.get_mut(at..).unwrap_or_default(), &word.to_le_bytes());
        };
        match registers.arch {
            Arch::X86_64 => {
                put(0x30, 0, 0x10_0003); // Control and integer registers.
                put(0x44, 0, value(17));
                X86_64_ORDER
                    .into_iter()
                    .enumerate()
                    .for_each(|(at, index)| put(0x78, at, value(index)));
                1232
            }
            Arch::Aarch64 => {
                put(0, 0, 0x8000_0002); // Integer registers.
                (0..34).for_each(|index| put(8, index, value(index)));
                796
            }
        }
    });
    context
}
