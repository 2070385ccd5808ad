//! A module's code and tables, from its file if that is at hand, else from the process's memory.

use std::ops::Deref;
use std::rc::Rc;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::process::{Address, Memory, MemoryExt, Module};

/// The most that is copied out of memory for one table.
const LARGEST_TABLE: usize = 256 << 20;
/// Program headers follow the file header.
const HEADERS_SIZE: usize = 4096;

#[derive(Clone)]
pub(super) enum Bytes {
    File(&'static [u8]),
    Copied(Rc<Vec<u8>>),
}

impl Default for Bytes {
    fn default() -> Self {
        Self::File(&[])
    }
}

impl Deref for Bytes {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        match self {
            Self::File(bytes) => bytes,
            Self::Copied(bytes) => bytes,
        }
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

pub(super) struct Binary<'a> {
    file: Option<&'static [u8]>,
    memory: &'a dyn Memory,
    base: Address,
    /// The address that the linker gave to the module's base.
    pub linked_base: u64,
    /// Where a program starts, as linked; otherwise zero.
    pub entry: u64,
    /// How many bytes at the base are the file's and the program's headers.
    pub headers_size: u64,
    loaded: Vec<Segment>,
    eh_frame_hdr: Option<Segment>,
}

impl<'a> Binary<'a> {
    pub fn of_elf(
        module: &Module,
        file: Option<&'static [u8]>,
        memory: &'a dyn Memory,
    ) -> Option<Self> {
        let headers = match file {
            Some(file) => Bytes::File(file),
            None => Bytes::Copied(memory.read_up_to(module.base, HEADERS_SIZE).into()),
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
        // A tool that edits the file may have moved the program headers away.
        let follow = header.e_phoff(LE) == size_of_val(header) as u64;
        let headers_size =
            (size_of_val(header) + if follow { size_of_val(segments) } else { 0 }) as u64;
        Some(Self {
            file,
            memory,
            base: module.base,
            linked_base,
            entry,
            headers_size,
            loaded,
            eh_frame_hdr,
        })
    }

    /// A Mach-O module, of which only the segment that starts with its header is read.
    pub fn of_segment(
        module: &Module,
        file: Option<&'static [u8]>,
        memory: &'a dyn Memory,
        linked_base: u64,
        size: u64,
    ) -> Self {
        let loaded = vec![Segment { linked_at: linked_base, offset: 0, size }];
        Self {
            file,
            memory,
            base: module.base,
            linked_base,
            entry: 0,
            headers_size: 0,
            loaded,
            eh_frame_hdr: None,
        }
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
        let bytes = match self.file {
            Some(file) => {
                let rest =
                    file.get(segment.offset.checked_add(skip)? as usize..).unwrap_or_default();
                Bytes::File(&rest[..rest.len().min(size as usize)])
            }
            None => {
                let address = self.base + linked_at.wrapping_sub(self.linked_base);
                Bytes::Copied(
                    self.memory.read_up_to(address, LARGEST_TABLE.min(size as usize)).into(),
                )
            }
        };
        Some(Section { linked_at, bytes })
    }

    pub fn eh_frame_hdr(&self) -> Option<Section> {
        self.eh_frame_hdr.and_then(|segment| self.read(segment.linked_at, segment.size))
    }
}
