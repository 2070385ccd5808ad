//! Symbol tables. A symbol names only the addresses from its start to its size.

use std::cell::OnceCell;
use std::ffi::CStr;

use object::elf::{self, FileHeader64, Sym64};
use object::read::elf::{GnuHashTable, Sym, VersionTable};
use object::read::macho::Nlist;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SectionKind, macho};

use super::object_file::{Elf, MachO};
use super::pages::PageIndex;

/// Which of several names for one address is the public one: the lowest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Binding {
    Global,
    Weak,
    Local,
}

#[derive(Clone, Copy)]
struct Entry {
    start: u64,
    size: u64,
    name: u32,
    binding: Binding,
    is_code: bool,
}

enum Entries {
    Elf(&'static [Sym64<LittleEndian>]),
    MachO(Vec<Entry>),
}

type Header = FileHeader64<LittleEndian>;
type ElfTable = object::read::elf::SymbolTable<'static, Header>;

pub(super) struct SymbolTable {
    /// It lists only what the module exports.
    pub is_dynamic: bool,
    entries: Entries,
    strings: &'static [u8],
    by_address: OnceCell<PageIndex>,
    /// The dynamic linker's own index, which spares a search the 24 MB of names in Lean's library.
    by_name: Option<(GnuHashTable<'static, Header>, ElfTable)>,
}

impl SymbolTable {
    fn new(entries: Entries, strings: &'static [u8], is_dynamic: bool) -> Self {
        Self { is_dynamic, entries, strings, by_address: OnceCell::new(), by_name: None }
    }

    pub fn of_elf(file: &Elf<'static>) -> Vec<Self> {
        let tables = [(file.elf_dynamic_symbol_table(), true), (file.elf_symbol_table(), false)];
        let tables = tables.into_iter().filter_map(|(table, is_dynamic)| {
            let strings = file.section_by_index(table.string_section()).ok()?.data().ok()?;
            let hash = file.elf_section_table().gnu_hash(LittleEndian, file.data()).ok().flatten();
            let by_name = hash.filter(|_| is_dynamic).map(|(hash, _)| (hash, *table));
            Some(Self { by_name, ..Self::new(Entries::Elf(table.symbols()), strings, is_dynamic) })
        });
        tables.collect()
    }

    /// Mach-O symbols have no size. One ends where the next symbol, function or section begins.
    pub fn of_mach_o(file: &MachO<'static>, base: u64) -> Option<Self> {
        let (mut strings, mut bounds) = (None, Vec::new());
        let part =
            |offset: u32, size: u32| file.data().get(offset as usize..)?.get(..size as usize);
        let mut commands = file.macho_load_commands().ok()?;
        while let Ok(Some(command)) = commands.next() {
            if let Ok(Some(table)) = command.symtab() {
                strings = part(table.stroff.get(LittleEndian), table.strsize.get(LittleEndian));
            } else if command.cmd() == macho::LC_FUNCTION_STARTS
                && let Ok(starts) = command.data::<macho::LinkeditDataCommand<LittleEndian>>()
            {
                let gaps =
                    part(starts.dataoff.get(LittleEndian), starts.datasize.get(LittleEndian));
                let mut gaps = gimli::EndianSlice::new(gaps.unwrap_or(&[]), gimli::LittleEndian);
                let mut start = base;
                while let Ok(gap @ 1..) = gimli::Reader::read_uleb128(&mut gaps) {
                    start = start.wrapping_add(gap);
                    bounds.push(start);
                }
            }
        }
        let entries = file.symbols().filter(ObjectSymbol::is_definition).filter_map(|symbol| {
            let section = file.section_by_index(symbol.section_index()?).ok()?;
            // The symbol for the file's header claims the first section, but lies before it.
            (symbol.address() >= section.address()).then_some(Entry {
                start: symbol.address(),
                size: 0,
                // Past the underscore that the linker puts before every name.
                name: (symbol.macho_symbol().n_strx(LittleEndian))
                    .saturating_add(symbol.name_bytes().ok()?.starts_with(b"_").into()),
                binding: if symbol.is_global() { Binding::Global } else { Binding::Local },
                is_code: section.kind() == SectionKind::Text,
            })
        });
        let mut entries: Vec<_> = entries.collect();
        bounds.extend(entries.iter().map(|entry| entry.start));
        bounds.extend(file.sections().map(|it| it.address().saturating_add(it.size())));
        bounds.sort_unstable();
        for entry in &mut entries {
            let end = bounds.get(bounds.partition_point(|&bound| bound <= entry.start));
            entry.size = end.map_or(0, |end| end - entry.start);
        }
        Some(Self::new(Entries::MachO(entries), strings?, false))
    }

    /// The names of the function that holds `address`: more than one if it has aliases.
    pub fn functions_at(&self, address: u64) -> Vec<(&'static [u8], Binding)> {
        let index = || PageIndex::new((0..self.len()).map(|index| self.extent(index)));
        let holding = self.by_address.get_or_init(index).near(address).filter(|&index| {
            let (start, size) = self.extent(index);
            address.wrapping_sub(start) < size.max(1)
        });
        let found: Vec<_> = holding.filter_map(|index| self.function(index)).collect();
        let innermost = found.iter().map(|entry| entry.start).max();
        let aliases = found.iter().filter(|entry| Some(entry.start) == innermost);
        aliases.filter_map(|entry| Some((self.name(entry)?, entry.binding))).collect()
    }

    /// The address and size of the function or variable with this name.
    pub fn find(&self, name: &str) -> Option<(u64, u64)> {
        if let Some((hashes, table)) = &self.by_name {
            let (name, versions) = (name.as_bytes(), VersionTable::default());
            let (index, _) =
                hashes.find(LittleEndian, name, elf::gnu_hash(name), None, table, &versions)?;
            return self.entry(index.0).map(|entry| (entry.start, entry.size));
        }
        let mut entries = (0..self.len()).filter_map(|index| self.entry(index));
        let found = entries.find(|entry| {
            let text = self.strings.get(entry.name as usize..).unwrap_or_default();
            text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes())
        });
        found.map(|entry| (entry.start, entry.size))
    }

    /// The address and name of every function that has a size.
    #[cfg(feature = "cli")]
    pub fn functions(&self) -> impl Iterator<Item = (u64, &'static [u8])> {
        let sized = (0..self.len()).filter_map(|i| self.function(i)).filter(|it| it.size > 0);
        sized.filter_map(|entry| Some((entry.start, self.name(&entry)?)))
    }

    pub fn has_locals(&self) -> bool {
        (0..self.len()).filter_map(|i| self.function(i)).any(|it| it.binding == Binding::Local)
    }

    fn len(&self) -> usize {
        match &self.entries {
            Entries::Elf(symbols) => symbols.len(),
            Entries::MachO(entries) => entries.len(),
        }
    }

    /// The two fields that a pass over the table needs, without decoding the rest.
    fn extent(&self, index: usize) -> (u64, u64) {
        match &self.entries {
            Entries::Elf(symbols) => {
                (symbols[index].st_value(LittleEndian), symbols[index].st_size(LittleEndian))
            }
            Entries::MachO(entries) => (entries[index].start, entries[index].size),
        }
    }

    fn function(&self, index: usize) -> Option<Entry> {
        self.entry(index).filter(|entry| entry.is_code)
    }

    /// `None` for what has no address in the module: imports, files, sections, thread-locals.
    fn entry(&self, index: usize) -> Option<Entry> {
        let symbol = match &self.entries {
            Entries::Elf(symbols) => &symbols[index],
            Entries::MachO(entries) => return Some(entries[index]),
        };
        let (start, size) = self.extent(index);
        let is_code = match symbol.st_type() {
            _ if symbol.is_undefined(LittleEndian) || symbol.is_absolute(LittleEndian) => None,
            elf::STT_FUNC | elf::STT_GNU_IFUNC => Some(true),
            elf::STT_NOTYPE => Some(size > 0),
            elf::STT_OBJECT => Some(false),
            _ => None,
        }?;
        let binding = match symbol.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            _ => Binding::Global,
        };
        Some(Entry { start, size, name: symbol.st_name(LittleEndian), binding, is_code })
    }

    fn name(&self, entry: &Entry) -> Option<&'static [u8]> {
        let name = CStr::from_bytes_until_nul(self.strings.get(entry.name as usize..)?).ok()?;
        Some(name.to_bytes()).filter(|name| !name.is_empty())
    }
}
