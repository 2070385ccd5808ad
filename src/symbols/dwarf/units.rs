//! The units of one file, each parsed when it is first needed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use gimli::{DebugInfoOffset, SectionId, UnitOffset};

use super::{Dwarf, Reader, Unit};
use crate::symbols::object_file::ObjectFile;

/// The sections that lead from an address to a line. The others are never decompressed.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// How many bytes must be decompressed before the first lookup in `object`.
pub(in crate::symbols) fn cost_of_opening(object: &ObjectFile) -> u64 {
    NEEDED.iter().map(|id| object.cost_of(id.name())).fold(0, u64::saturating_add)
}

pub(super) struct Units {
    pub dwarf: Dwarf,
    /// The units of the file that `.gnu_debugaltlink` names.
    pub shared: Option<Box<Units>>,
    /// Where each unit ends, for as many as have been stepped over.
    ends: RefCell<Vec<usize>>,
    parsed: RefCell<HashMap<usize, Rc<Unit>>>,
}

impl Units {
    pub fn new(dwarf: Dwarf) -> Self {
        Self { dwarf, shared: None, ends: RefCell::default(), parsed: RefCell::default() }
    }

    pub fn load(object: &ObjectFile, shared: Option<&ObjectFile>) -> Result<Self, &'static str> {
        let dwarf = Dwarf::load(|id| {
            let bytes = if NEEDED.contains(&id) { object.section(id.name())? } else { &[] };
            Ok(Reader::new(bytes, gimli::LittleEndian))
        });
        let mut units = Self::new(dwarf?);
        if let Some(shared) = shared {
            let shared = Self::load(shared, None)?;
            // Through this copy gimli reads the shared strings, and nothing else.
            units.dwarf.set_sup(Dwarf { debug_str: shared.dwarf.debug_str, ..Dwarf::default() });
            units.shared = Some(Box::new(shared));
        }
        Ok(units)
    }

    /// The unit whose header is at `offset`.
    pub fn at(&self, offset: usize) -> gimli::Result<Rc<Unit>> {
        if let Some(unit) = self.parsed.borrow().get(&offset) {
            return Ok(unit.clone());
        }
        let unit = Rc::new(self.dwarf.unit(self.dwarf.unit_header(DebugInfoOffset(offset))?)?);
        self.parsed.borrow_mut().insert(offset, unit.clone());
        Ok(unit)
    }

    /// The unit that holds the entry at `offset`, and the entry's place in it.
    pub fn holding(&self, offset: DebugInfoOffset) -> Option<(Rc<Unit>, UnitOffset)> {
        let mut ends = self.ends.borrow_mut();
        while let end = ends.last().copied().unwrap_or(0)
            && end <= offset.0
        {
            let header = self.dwarf.unit_header(DebugInfoOffset(end)).ok()?;
            ends.push(end + header.length_including_self());
        }
        let before = &ends[..ends.partition_point(|&end| end <= offset.0)];
        let unit = self.at(before.last().copied().unwrap_or(0)).ok()?;
        let place = offset.to_unit_offset(&unit.header)?;
        Some((unit, place))
    }

    pub fn forget_parsed(&self) {
        self.parsed.take();
    }
}
