//! A Mach-O file in memory.

use object::LittleEndian as LE;
use object::macho::*;

use crate::base::text::Text;
use crate::base::{Address, Memory};
use crate::handler::notes::read_value;

const HEADER_SIZE: u64 = 32;
/// Bounds the commands of an image and the sections of a segment, whose counts may be wrecked.
const MOST_ENTRIES: u32 = 1024;

#[derive(Clone, Copy)]
pub(crate) struct MachOImage {
    pub base: Address,
    /// Of `__TEXT` alone: in the shared cache the other segments lie far away.
    pub size: u64,
    /// The UUID.
    pub build_id: Text<17>,
    /// What was added to the file's addresses.
    pub slide: u64,
    /// Whether it is in dyld's shared cache, and so has no file.
    #[cfg_attr(not(backend = "macos"), allow(dead_code))]
    pub is_in_cache: bool,
    command_count: u32,
}

type Segment = SegmentCommand64<LE>;

#[derive(Clone, Copy)]
pub(crate) struct Section {
    /// In memory.
    pub start: Address,
    pub size: u64,
    pub header: Section64<LE>,
}

impl MachOImage {
    /// The image whose header is at `base`.
    pub fn at(memory: &dyn Memory, base: Address) -> Option<Self> {
        // SAFETY: any bytes are eight integers.
        let [MH_MAGIC_64, _, _, _, command_count, _, flags, _] =
            (unsafe { read_value::<[u32; 8]>(memory, base) })?
        else {
            return None;
        };
        let is_in_cache = flags & MH_DYLIB_IN_CACHE.0 != 0;
        let mut image =
            Self { base, size: 0, build_id: Text::EMPTY, slide: 0, is_in_cache, command_count };
        let text = image.segment(memory, b"__TEXT")?;
        (image.size, image.slide) = (text.vmsize.get(LE), base.0.wrapping_sub(text.vmaddr.get(LE)));
        if let Some(command) = image.commands(memory, LC_UUID).next() {
            image.build_id.fill(16, |room| memory.read_some(command + 8, room));
        }
        Some(image)
    }

    /// Where each load command of this kind starts.
    pub fn commands<'a>(
        &self,
        memory: &'a dyn Memory,
        kind: LoadCommandType,
    ) -> impl Iterator<Item = Address> + use<'a> {
        let next = move |&command: &Address| {
            let size = memory.read_u32(command + 4).filter(|&size| size >= 8)?;
            Some(command + u64::from(size))
        };
        core::iter::successors(Some(self.base + HEADER_SIZE), next)
            .take(self.command_count.min(MOST_ENTRIES) as usize)
            .filter(move |&command| memory.read_u32(command) == Some(kind.0))
    }

    pub fn segment(&self, memory: &dyn Memory, name: &[u8]) -> Option<Segment> {
        let mut segments = self.segments(memory).map(|(_, segment)| segment);
        segments.find(|segment| is_named(&segment.segname, name))
    }

    pub fn sections<'a>(&self, memory: &'a dyn Memory) -> impl Iterator<Item = Section> + use<'a> {
        let slide = self.slide;
        self.segments(memory).flat_map(move |(command, segment)| {
            let first = command + size_of::<Segment>() as u64;
            (0..segment.nsects.get(LE).min(MOST_ENTRIES)).map_while(move |index| {
                let entry =
                    first + u64::from(index).wrapping_mul(size_of::<Section64<LE>>() as u64);
                // SAFETY: a section is integers only.
                let header: Section64<LE> = unsafe { read_value(memory, entry) }?;
                let (start, size) = (Address(header.addr.get(LE)) + slide, header.size.get(LE));
                Some(Section { start, size, header })
            })
        })
    }

    /// In any segment: the shared cache's builder moves sections from one to another.
    pub fn section(&self, memory: &dyn Memory, name: &[u8]) -> Option<Section> {
        self.sections(memory).find(|section| is_named(&section.header.sectname, name))
    }

    fn segments<'a>(
        &self,
        memory: &'a dyn Memory,
    ) -> impl Iterator<Item = (Address, Segment)> + use<'a> {
        // SAFETY: a segment is integers only.
        let read = move |command| Some((command, unsafe { read_value(memory, command) }?));
        self.commands(memory, LC_SEGMENT_64).filter_map(read)
    }
}

fn is_named(padded: &[u8; 16], name: &[u8]) -> bool {
    padded.split(|&byte| byte == 0).next() == Some(name)
}
