//! A module's ELF image, from its file if that is at hand, else from the process's memory.

use std::ops::{Deref, Range};
use std::sync::Arc;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::process::{Address, Memory, Module};
use crate::symbols::FileBytes;

/// The most that is copied out of memory, or inflated, for one table.
const LARGEST_TABLE: usize = 256 << 20;
/// Program headers follow the file header.
const HEADERS_SIZE: usize = 4096;

/// A shared piece of a file, or a copy of memory.
#[derive(Clone)]
pub(super) struct Bytes {
    whole: FileBytes,
    range: Range<usize>,
}

impl Bytes {
    /// Cut off where the file ends.
    fn within(whole: &FileBytes, offset: u64, size: u64) -> Self {
        let length = (**whole).as_ref().len() as u64;
        let range = offset.min(length) as usize..offset.saturating_add(size).min(length) as usize;
        Self { whole: whole.clone(), range }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), whole: Arc::new(bytes) }
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Deref for Bytes {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &(*self.whole).as_ref()[self.range.clone()]
    }
}

/// Bytes, and the address that the linker gave them.
#[derive(Clone)]
pub(super) struct Section {
    pub linked_at: u64,
    pub bytes: Bytes,
}

#[derive(Clone, Copy)]
struct Segment {
    linked_at: u64,
    offset: u64,
    size: u64,
}

pub(super) struct Image<'a> {
    pub file: Option<FileBytes>,
    memory: &'a dyn Memory,
    base: Address,
    /// The address that the linker gave to the module's base.
    pub linked_base: u64,
    /// Where a program starts, as linked; otherwise zero.
    pub entry: u64,
    loaded: Vec<Segment>,
    eh_frame_hdr: Option<Segment>,
}

impl<'a> Image<'a> {
    pub fn open(module: &Module, file: Option<FileBytes>, memory: &'a dyn Memory) -> Option<Self> {
        let headers = match &file {
            Some(file) => Bytes::within(file, 0, u64::MAX),
            None => memory.read_up_to(module.base, HEADERS_SIZE).into(),
        };
        let header = FileHeader64::<LE>::parse(&*headers).ok()?;
        let segments = header.program_headers(LE, &*headers).ok()?;
        let of_type = |wanted| {
            segments.iter().filter(move |header| header.p_type(LE) == wanted).map(|header| {
                let (offset, size) = header.file_range(LE);
                Segment { linked_at: header.p_vaddr(LE), offset, size }
            })
        };
        let loaded: Vec<_> = of_type(elf::PT_LOAD).collect();
        let linked_base = loaded.first().map(|first| first.linked_at.wrapping_sub(first.offset))?;
        let eh_frame_hdr = of_type(elf::PT_GNU_EH_FRAME).next();
        let entry = header.e_entry(LE);
        Some(Self { file, memory, base: module.base, linked_base, entry, loaded, eh_frame_hdr })
    }

    /// An image of another format, of which only the segment that starts with its header is read.
    pub fn of_segment(
        module: &Module,
        file: Option<FileBytes>,
        memory: &'a dyn Memory,
        linked_base: u64,
        size: u64,
    ) -> Self {
        let loaded = vec![Segment { linked_at: linked_base, offset: 0, size }];
        Self { file, memory, base: module.base, linked_base, entry: 0, loaded, eh_frame_hdr: None }
    }

    /// The address that the linker gave to what is now at `address`.
    pub fn linked(&self, address: Address) -> Option<u64> {
        self.linked_base.checked_add(address - self.base)
    }

    /// Up to `limit` bytes; fewer where their segment ends.
    pub fn read(&self, linked_at: u64, limit: u64) -> Option<Section> {
        let (segment, skip) = self.loaded.iter().find_map(|segment| {
            let skip = linked_at.checked_sub(segment.linked_at)?;
            (skip < segment.size).then_some((segment, skip))
        })?;
        let size = limit.min(segment.size - skip);
        let bytes = match &self.file {
            Some(file) => Bytes::within(file, segment.offset.checked_add(skip)?, size),
            None => {
                let address = self.base + linked_at.wrapping_sub(self.linked_base);
                self.memory.read_up_to(address, size.min(LARGEST_TABLE as u64) as usize).into()
            }
        };
        Some(Section { linked_at, bytes })
    }

    pub fn eh_frame_hdr(&self) -> Option<Section> {
        self.eh_frame_hdr.and_then(|segment| self.read(segment.linked_at, segment.size))
    }
}

/// A section by name, inflated if need be. Only files have section headers.
pub(super) fn section(file: &FileBytes, name: &str) -> Option<Section> {
    let data = (**file).as_ref();
    let sections = FileHeader64::<LE>::parse(data).ok()?.sections(LE, data).ok()?;
    let (_, header) = sections.section_by_name(LE, name.as_bytes())?;
    let bytes = match header.compression(LE, data).ok()? {
        Some((_, offset, size)) => {
            let packed = Bytes::within(file, offset, size);
            let inflate = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
            inflate(&packed, LARGEST_TABLE).ok()?.into()
        }
        None => header.file_range(LE).map(|(offset, size)| Bytes::within(file, offset, size))?,
    };
    Some(Section { linked_at: header.sh_addr(LE), bytes })
}
