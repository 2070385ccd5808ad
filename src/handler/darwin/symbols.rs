//! The symbol table of a loaded image: what it imports, and what its functions are called.

use object::LittleEndian as LE;
use object::macho::*;
use object::read::macho::Nlist;

use super::image::MachOImage;
use crate::base::{Address, Memory};
use crate::handler::notes::read_value;

const MOST_SYMBOLS: u32 = 1 << 22;

type Entry = Nlist64<LE>;

#[derive(Clone, Copy)]
pub(crate) struct Symbols<'a> {
    memory: &'a dyn Memory,
    image: MachOImage,
    /// Where the file would start, going by `__LINKEDIT`, which holds all the tables.
    file_start: Address,
    entries: Address,
    count: u32,
    names: Address,
}

impl<'a> Symbols<'a> {
    pub fn of(memory: &'a dyn Memory, image: &MachOImage) -> Option<Self> {
        let segment = image.segment(memory, b"__LINKEDIT")?;
        let file_start = Address(segment.vmaddr.get(LE)) + image.slide - segment.fileoff.get(LE);
        let command = image.commands(memory, LC_SYMTAB).next()?;
        // SAFETY: any bytes are five integers.
        let [_, _, entries, count, names]: [u32; 5] = unsafe { read_value(memory, command) }?;
        let [entries, names] = [entries, names].map(|offset| file_start + u64::from(offset));
        let count = count.min(MOST_SYMBOLS);
        Some(Self { memory, image: *image, file_start, entries, count, names })
    }

    /// Each pointer that dyld bound to a symbol, and where that symbol's name is.
    pub fn imports(self) -> impl Iterator<Item = (Address, Address)> + use<'a> {
        const INDIRECT_TABLE_AT: u64 = 56;
        let Self { memory, image, .. } = self;
        let command = image.commands(memory, LC_DYSYMTAB).next();
        let table = command.and_then(|command| memory.read_u32(command + INDIRECT_TABLE_AT));
        let kinds = [S_NON_LAZY_SYMBOL_POINTERS, S_LAZY_SYMBOL_POINTERS];
        let sections =
            image.sections(memory).filter(move |it| kinds.contains(&it.header.flags.get(LE).typ()));
        sections.flat_map(move |section| {
            let first_indirect = section.header.reserved1.get(LE);
            let slots = 0..(section.size / 8).min(MOST_SYMBOLS.into());
            let numbered = slots.map_while(move |slot| {
                let place = slot.wrapping_add(first_indirect.into()).wrapping_mul(4);
                let number = memory.read_u32(self.file_start + u64::from(table?) + place)?;
                Some((section.start + slot.wrapping_mul(8), number))
            });
            // The marks for local and absolute pointers are numbers past the end of the table.
            numbered.filter_map(move |(slot, number)| Some((slot, self.name(self.entry(number)?))))
        })
    }

    /// Where the name of the function around `address` is. Symbols have no sizes, so this is only
    /// right for an image that has all of its own.
    pub fn function_at(self, address: Address) -> Option<Address> {
        let text = self.image.section(self.memory, b"__text");
        let text = text.filter(|text| address - text.start < text.size)?;
        let start = |entry: &Entry| Address(entry.n_value.get(LE)) + self.image.slide;
        (0..self.count)
            .map_while(|number| self.entry(number))
            .filter(Entry::is_definition)
            .filter(|entry| (text.start..=address).contains(&start(entry)))
            .max_by_key(|entry| (entry.n_value.get(LE), entry.n_type.contains(N_EXT)))
            .map(|entry| self.name(entry))
    }

    fn entry(self, number: u32) -> Option<Entry> {
        let place = self.entries + u64::from(number).wrapping_mul(size_of::<Entry>() as u64);
        // SAFETY: an entry is integers only.
        (number < self.count).then(|| unsafe { read_value(self.memory, place) })?
    }

    fn name(self, entry: Entry) -> Address {
        self.names + u64::from(entry.n_strx.get(LE))
    }
}
