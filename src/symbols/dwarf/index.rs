//! Which unit holds an address, found while reading as little as possible.

use std::collections::HashSet;
use std::sync::Arc;

use gimli::{
    AttributeValue, DebugAbbrev, DebugAbbrevOffset, DebugAddrBase, DebugInfoOffset,
    DebugLocListsBase, DebugRngListsBase, DebugStrOffsetsBase, Reader as _, Section, UnitHeader,
    UnitType,
};

use super::entry::Attributes;
use super::lines::Lines;
use super::{Dwarf, Reader, Unit};
use crate::symbols::ranges::RangeMap;

/// `.debug_aranges`, and the root entries of the units that it leaves out.
pub(super) struct UnitIndex {
    ranges: RangeMap,
    in_aranges: HashSet<usize>,
    /// The first unit not yet visited; `None` after the last.
    next: Option<usize>,
    visited: usize,
    code_start: u64,
    /// The table and abbreviation of the last root that cannot have code. LLVM leaves thousands of such
    /// units, for what it inlined from elsewhere.
    codeless: Option<(usize, u64)>,
}

impl UnitIndex {
    pub fn new(dwarf: &Dwarf, code_start: u64) -> Self {
        let (mut ranges, mut in_aranges) = (RangeMap::default(), HashSet::new());
        let mut headers = dwarf.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            let (unit, mut entries) = (header.debug_info_offset().0, header.entries());
            let mut covered = false;
            while let Ok(Some(entry)) = entries.next() {
                if entry.address() >= code_start {
                    ranges.insert(entry.range().begin..entry.range().end, unit);
                }
                covered = true;
            }
            in_aranges.extend(covered.then_some(unit));
        }
        ranges.sort();
        Self { ranges, in_aranges, next: Some(0), visited: 0, code_start, codeless: None }
    }

    /// The offsets of the units, among those known so far, that claim `address`.
    pub fn at(&self, address: u64) -> Vec<usize> {
        self.ranges.at(address).collect()
    }

    /// Indexes more units, in batches that grow so that sorting stays cheap. False if none is left.
    pub fn grow(&mut self, dwarf: &Dwarf, out_of_time: &dyn Fn() -> bool) -> bool {
        let (before, mut changed) = (self.visited, false);
        while self.visited < before * 2 + 16
            && (!self.visited.is_multiple_of(16) || !out_of_time())
            && let Some(offset) = self.next.take()
            && let Ok(header) = dwarf.unit_header(DebugInfoOffset(offset))
        {
            self.visited += 1;
            self.next = Some(offset + header.length_including_self());
            let has_code = matches!(header.type_(), UnitType::Compilation | UnitType::Skeleton(_));
            if has_code && !self.in_aranges.contains(&offset) {
                // A damaged unit does not hide the ones after it.
                self.add(dwarf, header, offset).ok();
                changed = true;
            }
        }
        if changed {
            self.ranges.sort();
        }
        self.visited > before
    }

    fn add(&mut self, dwarf: &Dwarf, header: UnitHeader<Reader>, at: usize) -> gimli::Result<()> {
        let code = header.range_from(header.root_offset()..)?.read_uleb128()?;
        let shape = Some((header.debug_abbrev_offset().0, code));
        if shape == self.codeless && header.version() > 2 {
            return Ok(());
        }
        let unit = root_only(dwarf, header, code)?;
        let mut entries = unit.entries_raw(None)?;
        let root = entries.read_abbreviation()?.ok_or(gimli::Error::MissingUnitDie)?;
        if !super::functions::has_addresses(root) {
            self.codeless = shape;
        }
        let attributes = Attributes::read(&mut entries, root)?;
        let mut has_ranges = false;
        attributes.each_range(unit.unit_ref(dwarf), &mut |range| {
            has_ranges = true;
            if range.start >= self.code_start {
                self.ranges.insert(range, at);
            }
        })?;
        // DWARF 2 has no way to say that a unit's code is in several pieces.
        if !has_ranges && header.version() == 2 {
            let lines = Lines::new(&dwarf.unit(header)?, self.code_start);
            lines.extents().for_each(|range| self.ranges.insert(range, at));
        }
        Ok(())
    }
}

/// A unit of which only the root entry can be read. `Dwarf::unit` would also parse every
/// abbreviation and the table of files, which is most of the cost of visiting a unit.
fn root_only(dwarf: &Dwarf, header: UnitHeader<Reader>, code: u64) -> gimli::Result<Unit> {
    let mut table = *dwarf.debug_abbrev.reader();
    table.skip(header.debug_abbrev_offset().0)?;
    let abbreviations = DebugAbbrev::from(declaration(table, code)?);
    let mut unit = Unit {
        header,
        abbreviations: Arc::new(abbreviations.abbreviations(DebugAbbrevOffset(0))?),
        name: None,
        comp_dir: None,
        low_pc: 0,
        str_offsets_base: DebugStrOffsetsBase(0),
        addr_base: DebugAddrBase(0),
        loclists_base: DebugLocListsBase(0),
        rnglists_base: DebugRngListsBase(0),
        line_program: None,
        dwo_id: None,
    };
    let root = unit.entry(header.root_offset())?;
    for attribute in root.attrs() {
        match attribute.value() {
            AttributeValue::DebugAddrBase(base) => unit.addr_base = base,
            AttributeValue::DebugRngListsBase(base) => unit.rnglists_base = base,
            _ => {}
        }
    }
    if let Some(low_pc) = root.attr_value(gimli::DW_AT_low_pc) {
        unit.low_pc = dwarf.attr_address(&unit, low_pc)?.unwrap_or(0);
    }
    Ok(unit)
}

/// The bytes that declare abbreviation `code` (DWARF 5, section 7.5.3).
fn declaration(mut table: Reader, code: u64) -> gimli::Result<Reader> {
    loop {
        let mut start = table;
        let declared = table.read_uleb128()?;
        if declared == 0 {
            return Err(gimli::Error::MissingUnitDie);
        }
        let _tag_and_children = (table.read_uleb128()?, table.read_u8()?);
        while let (_name @ 1.., form) = (table.read_uleb128()?, table.read_uleb128()?) {
            if form == u64::from(gimli::DW_FORM_implicit_const.0) {
                table.skip_leb128()?;
            }
        }
        if declared == code {
            return start.split(start.len() - table.len());
        }
    }
}
