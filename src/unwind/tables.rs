//! Finds the DWARF table entry for an address: in `.eh_frame`, else in `.debug_frame`.

use std::cell::OnceCell;

use framehop::ExplicitModuleSectionInfo;
use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    LittleEndian, ParsedEhFrameHdr, UnwindSection, Vendor,
};

use super::binary::{Binary, Bytes, Section};
use super::framehop::Framehop;
use super::mach_o::{Compact, Found};
use super::row::{Row, Scratch};
use crate::process::{Address, Arch, Memory, Module, READS_MACH_O};
use crate::symbols::Symbolizer;

pub(super) type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// The unwind tables of one module.
pub(super) struct Tables<'a> {
    pub binary: Binary<'a>,
    arch: Arch,
    module: &'a Module,
    files: &'a Symbolizer,
    /// `.eh_frame` with the linker's search table. It needs no index of ours, whatever its size.
    searchable: Option<Searchable>,
    /// Only a Mach-O file has this, and then nothing else is searched.
    compact: Option<Compact>,
    unsearchable: OnceCell<Option<Indexed>>,
    debug_frame: OnceCell<Option<Indexed>>,
}

struct Searchable {
    header: Section,
    eh_frame: Section,
    framehop: Framehop,
}

/// A section that came with no search table, and the start and offset of each entry, sorted.
struct Indexed {
    section: Section,
    starts: Vec<(u64, usize)>,
}

impl<'a> Tables<'a> {
    pub fn open(
        arch: Arch,
        module: &'a Module,
        memory: &'a dyn Memory,
        files: &'a Symbolizer,
    ) -> Option<Self> {
        let (binary, compact) = match Binary::of_elf(module, files.binary(module), memory) {
            Some(binary) => (binary, None),
            None if !READS_MACH_O => return None,
            None => Compact::open(arch, module, files.binary(module), memory)
                .map(|(binary, compact)| (binary, Some(compact)))?,
        };
        let searchable = binary.eh_frame_hdr().and_then(|header| {
            let linked_at = parse_header(&header)?.eh_frame_ptr().direct().ok()?;
            let eh_frame = binary.read(linked_at, u64::MAX)?;
            let range = |it: &Section| {
                Some(it.linked_at..it.linked_at.saturating_add(it.bytes.len() as u64))
            };
            let sections = ExplicitModuleSectionInfo {
                base_svma: binary.linked_base,
                eh_frame_hdr_svma: range(&header),
                eh_frame_hdr: Some(header.bytes.clone()),
                eh_frame_svma: range(&eh_frame),
                eh_frame: Some(eh_frame.bytes.clone()),
                ..Default::default()
            };
            let framehop = Framehop::new(arch, module, sections);
            Some(Searchable { header, eh_frame, framehop })
        });
        let (unsearchable, debug_frame) = Default::default();
        Some(Self { binary, arch, module, files, searchable, compact, unsearchable, debug_frame })
    }

    pub fn row(&self, address: Address, interrupted: bool, scratch: &mut Scratch) -> Option<Row> {
        let linked = self.binary.linked(address)?;
        if READS_MACH_O && let Some(compact) = &self.compact {
            return match compact.find(&self.binary, linked, interrupted)? {
                Found::Row(row) => Some(row),
                Found::Dwarf(offset) => {
                    let section = compact.eh_frame.as_ref()?;
                    let (table, bases) = (self.eh_frame(section), bases(section));
                    let entry = entry_at(&table, &bases, offset, linked)?;
                    Row::read(self.arch, section, &table, &bases, &entry, linked, scratch)
                }
            };
        }
        self.eh_frame_row(linked, scratch).or_else(|| self.debug_frame_row(linked, scratch))
    }

    fn eh_frame_row(&self, linked: u64, scratch: &mut Scratch) -> Option<Row> {
        let (section, offset) = match &self.searchable {
            Some(Searchable { header, eh_frame, .. }) => {
                let entry = parse_header(header)?.table()?.lookup(linked, &bases(header)).ok()?;
                let offset = entry.direct().ok()?.checked_sub(eh_frame.linked_at)?;
                (eh_frame, u32::try_from(offset).ok()? as usize)
            }
            None => {
                let indexed = self.unsearchable.get_or_init(|| {
                    let section = self.section(".eh_frame")?;
                    let starts = starts(&self.eh_frame(&section), &bases(&section));
                    Some(Indexed { section, starts })
                });
                indexed.as_ref()?.find(linked)?
            }
        };
        let (table, bases) = (self.eh_frame(section), bases(section));
        let entry = entry_at(&table, &bases, offset, linked)?;
        let mut row = Row::read(self.arch, section, &table, &bases, &entry, linked, scratch)?;
        if let Some(Searchable { framehop, .. }) = &self.searchable
            && row
                .layout()
                .is_some_and(|layout| framehop.understands(layout, &table, &bases, &entry))
        {
            row.framehop = Some(framehop.clone());
        }
        Some(row)
    }

    fn debug_frame_row(&self, linked: u64, scratch: &mut Scratch) -> Option<Row> {
        let bases = BaseAddresses::default();
        let indexed = self.debug_frame.get_or_init(|| {
            let section = self.section(".debug_frame")?;
            let starts = starts(&self.debug_frame(&section), &bases);
            Some(Indexed { section, starts })
        });
        let (section, offset) = indexed.as_ref()?.find(linked)?;
        let table = self.debug_frame(section);
        let entry = entry_at(&table, &bases, offset, linked)?;
        Row::read(self.arch, section, &table, &bases, &entry, linked, scratch)
    }

    fn section(&self, name: &str) -> Option<Section> {
        let (linked_at, bytes) = self.files.section(self.module, name)?;
        Some(Section { linked_at, bytes: Bytes::File(bytes) })
    }

    fn eh_frame<'s>(&self, section: &'s Section) -> EhFrame<Slice<'s>> {
        let mut table = EhFrame::new(&section.bytes, LittleEndian);
        table.set_address_size(8);
        table.set_vendor(self.vendor());
        table
    }

    fn debug_frame<'s>(&self, section: &'s Section) -> DebugFrame<Slice<'s>> {
        let mut table = DebugFrame::new(&section.bytes, LittleEndian);
        table.set_address_size(8);
        table.set_vendor(self.vendor());
        table
    }

    fn vendor(&self) -> Vendor {
        match self.arch {
            Arch::X86_64 => Vendor::Default,
            Arch::Aarch64 => Vendor::AArch64,
        }
    }
}

impl Indexed {
    fn find(&self, linked: u64) -> Option<(&Section, usize)> {
        let after = self.starts.partition_point(|&(start, _)| start <= linked);
        self.starts[..after].last().map(|&(_, offset)| (&self.section, offset))
    }
}

/// Pointers in either section are relative to the section itself.
fn bases(section: &Section) -> BaseAddresses {
    BaseAddresses::default().set_eh_frame(section.linked_at).set_eh_frame_hdr(section.linked_at)
}

/// `None` unless the header has a search table, and a count that fits it.
fn parse_header(header: &Section) -> Option<ParsedEhFrameHdr<Slice<'_>>> {
    let bases = bases(header);
    let parsed = EhFrameHdr::new(&header.bytes, LittleEndian).parse(&bases, 8).ok()?;
    let count = Iterator::size_hint(&parsed.table()?.iter(&bases)).1?;
    (count <= header.bytes.len()).then_some(parsed)
}

fn entry_at<'s, T: UnwindSection<Slice<'s>>>(
    table: &T,
    bases: &BaseAddresses,
    offset: usize,
    linked: u64,
) -> Option<FrameDescriptionEntry<Slice<'s>>> {
    let entry = table.fde_from_offset(bases, offset.into(), T::cie_from_offset).ok()?;
    entry.contains(linked).then_some(entry)
}

/// A bad entry is passed over; a bad length ends the list.
fn starts<'s, T: UnwindSection<Slice<'s>>>(table: &T, bases: &BaseAddresses) -> Vec<(u64, usize)> {
    let mut starts = Vec::new();
    let mut entries = table.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        // The linker leaves the entries of discarded functions in place, at address zero.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(T::cie_from_offset)
            && entry.initial_address() != 0
            && entry.len() != 0
        {
            starts.push((entry.initial_address(), entry.offset()));
        }
    }
    starts.sort_unstable();
    starts
}
