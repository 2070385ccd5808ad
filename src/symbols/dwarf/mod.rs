//! From an address to inlined calls, file and line, through DWARF 2 to 5.
//!
//! The `addr2line` crate opens every unit before its first answer. A dying process cannot wait
//! for that, so this reads through `gimli` only the units that it is asked about.

mod entry;
mod functions;
mod index;
mod lines;
mod program;
mod split;
mod units;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use functions::Functions;
use index::UnitIndex;
use lines::Lines;
pub(super) use split::SplitFiles;
use units::Units;
pub(super) use units::cost_of_opening;

use super::names::{self, RustCrate};
use super::object_file::ObjectFile;

type Reader = gimli::EndianSlice<'static, gimli::LittleEndian>;
type Dwarf = gimli::Dwarf<Reader>;
type Unit = gimli::Unit<Reader>;
type UnitRef<'a> = gimli::UnitRef<'a, Reader>;

/// Parsed units are dropped when they take about this much memory.
const CACHE_SIZE: usize = 96 << 20;
/// A guess at the memory that a unit takes apart from its line table.
const UNIT_OVERHEAD: usize = 32 << 10;
const C_DIALECTS: [gimli::DwLang; 5] = [
    gimli::DW_LANG_C,
    gimli::DW_LANG_C89,
    gimli::DW_LANG_C99,
    gimli::DW_LANG_C11,
    gimli::DW_LANG_C17,
];

/// One function at an address, as debug info describes it.
#[derive(Default)]
pub(super) struct Call {
    pub linkage_name: Option<String>,
    /// As written in the source.
    pub name: Option<String>,
    /// For a Rust function with no linkage name: its name after the module of its file.
    pub rust_path: Option<String>,
    /// The language has no namespaces, so `name` is the whole name.
    pub is_c: bool,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// A unit that has been asked about.
struct CodeUnit {
    unit: Rc<Unit>,
    /// Where the functions are, if `unit` is only a skeleton.
    split: Option<(Units, Unit)>,
    functions: Functions,
    lines: RefCell<Lines>,
    is_c: bool,
}

pub(super) struct DebugInfo {
    units: Units,
    index: RefCell<UnitIndex>,
    code_start: u64,
    split_files: SplitFiles,
    /// The first `.dwo` file that was needed and not found.
    pub lost_split_file: OnceCell<PathBuf>,
    /// The first reason why a unit could not be read.
    pub damage: OnceCell<gimli::Error>,
    cache: RefCell<HashMap<usize, Rc<CodeUnit>>>,
    cache_size: Cell<usize>,
}

impl DebugInfo {
    /// `shared` is the file that `object` names in `.gnu_debugaltlink`.
    pub fn new(
        object: &ObjectFile,
        shared: Option<&ObjectFile>,
        split_files: SplitFiles,
    ) -> Result<Self, &'static str> {
        let units = Units::load(object, shared)?;
        Ok(Self {
            index: RefCell::new(UnitIndex::new(&units.dwarf, object.code_start)),
            units,
            code_start: object.code_start,
            split_files,
            lost_split_file: OnceCell::new(),
            damage: OnceCell::new(),
            cache: RefCell::default(),
            cache_size: Cell::new(0),
        })
    }

    /// The functions at `address`, innermost first. Empty if no unit describes it.
    pub fn calls_at(&self, address: u64, out_of_time: &dyn Fn() -> bool) -> Vec<Call> {
        let mut index = self.index.borrow_mut();
        loop {
            for offset in index.at(address) {
                match self.code_unit(offset).and_then(|unit| unit.calls_at(&self.units, address)) {
                    Ok(calls) if calls.is_empty() => {}
                    Ok(calls) => return calls,
                    Err(error) => _ = self.damage.set(error),
                }
            }
            if !index.grow(&self.units.dwarf, out_of_time) {
                return Vec::new();
            }
        }
    }

    fn code_unit(&self, offset: usize) -> gimli::Result<Rc<CodeUnit>> {
        if let Some(unit) = self.cache.borrow().get(&offset) {
            return Ok(unit.clone());
        }
        if self.cache_size.get() > CACHE_SIZE {
            self.cache.take();
            self.cache_size.take();
            self.units.forget_parsed();
        }
        let unit = self.units.at(offset)?;
        let split = unit.dwo_id.and_then(|_| {
            let split = self.split_files.unit(&self.units.dwarf, &unit);
            split.map_err(|path| self.lost_split_file.set(path)).ok()
        });
        let (units, full) = split.as_ref().map_or((&self.units, &*unit), |(a, b)| (a, b));
        let functions = Functions::read(full.unit_ref(&units.dwarf), self.code_start);
        let lines = RefCell::new(Lines::new(&unit, self.code_start));
        self.cache_size.set(self.cache_size.get() + lines::decoded_size(&unit) + UNIT_OVERHEAD);
        let language = full.entry(full.root_offset())?.attr_value(gimli::DW_AT_language);
        let is_c = C_DIALECTS.iter().any(|&c| language == Some(gimli::AttributeValue::Language(c)));
        let unit = Rc::new(CodeUnit { unit, split, functions, lines, is_c });
        self.cache.borrow_mut().insert(offset, unit.clone());
        Ok(unit)
    }
}

impl CodeUnit {
    fn calls_at(&self, units: &Units, address: u64) -> gimli::Result<Vec<Call>> {
        let with_files = self.unit.unit_ref(&units.dwarf);
        let (units, unit) = self.split.as_ref().map_or((units, &*self.unit), |(a, b)| (a, b));
        let text = |text: Option<Reader>| text.map(|text| text.to_string_lossy().into_owned());
        let unit_name = text(unit.name).unwrap_or_default();
        let is_rust = unit_name.contains(".rs/@/");
        let rust_crate =
            RustCrate::of_unit(&unit_name, &text(self.unit.comp_dir).unwrap_or_default());

        let row = self.lines.borrow_mut().at(address, self.functions.start_of(address));
        let mut place = (row.map(|row| row.file.into()), row.map(|row| row.line.into()));
        let mut entries = self.functions.calls_at(unit.unit_ref(&units.dwarf), address)?;
        // Assembly has lines, but often no functions.
        entries.resize_with(entries.len().max(row.is_some().into()), Default::default);
        let calls = entries.iter().rev().map(|entry| {
            let (file, line) = std::mem::replace(&mut place, (entry.call_file, entry.call_line));
            let file = file.and_then(|number| lines::file_path(with_files, number));
            let found = entry.names(units, unit);
            let name = text(found.plain);
            let bare = name.as_deref().filter(|_| is_rust && found.linkage.is_none());
            Call {
                linkage_name: text(found.linkage),
                rust_path: bare.map(|it| names::qualify(it, file.as_deref(), rust_crate.as_ref())),
                name,
                is_c: self.is_c,
                file,
                line: line.and_then(|line| u32::try_from(line).ok()).filter(|&line| line > 0),
            }
        });
        Ok(calls.collect())
    }
}
