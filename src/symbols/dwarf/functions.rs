//! The functions of one unit, and the calls inlined into them.

use gimli::UnitOffset;

use super::UnitRef;
use super::entry::Attributes;
use crate::symbols::ranges::RangeMap;

/// The entry of each function that has code, by address.
pub(super) struct Functions(RangeMap);

impl Functions {
    /// Of a damaged unit, keeps what comes before the damage.
    pub fn read(unit: UnitRef, code_start: u64) -> Self {
        let mut map = RangeMap::default();
        let mut read_all = || -> gimli::Result<()> {
            let mut entries = unit.entries_raw(None)?;
            while !entries.is_empty() {
                let offset = entries.next_offset().0;
                let Some(shape) = entries.read_abbreviation()? else { continue };
                let has_code = shape.tag() == gimli::DW_TAG_subprogram
                    && (shape.attributes().iter())
                        .any(|it| matches!(it.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges));
                if !has_code {
                    entries.skip_attributes(shape.attributes())?;
                    continue;
                }
                Attributes::read(&mut entries, shape)?.each_range(unit, &mut |range| {
                    if range.start >= code_start {
                        map.insert(range, offset);
                    }
                })?;
            }
            Ok(())
        };
        read_all().ok();
        map.sort();
        Self(map)
    }

    /// The function that holds `address`, then each call inlined there, outermost first.
    pub fn calls_at(&self, unit: UnitRef, address: u64) -> gimli::Result<Vec<Attributes>> {
        let Some(offset) = self.0.at(address).next() else { return Ok(Vec::new()) };
        let mut entries = unit.entries_raw(Some(UnitOffset(offset)))?;
        let mut calls = Vec::new();
        // The depth of the last call found, and that of an entry whose children cannot match.
        let (mut inside, mut passing) = (-1, isize::MAX);
        while entries.next_depth() > inside && !entries.is_empty() {
            let depth = entries.next_depth();
            let Some(shape) = entries.read_abbreviation()? else { continue };
            if depth <= passing {
                let is_nested = depth > 0 && shape.tag() == gimli::DW_TAG_subprogram;
                passing = if is_nested { depth } else { isize::MAX };
            }
            let is_call = depth == 0 || shape.tag() == gimli::DW_TAG_inlined_subroutine;
            if depth > passing || !is_call {
                entries.skip_attributes(shape.attributes())?;
                continue;
            }
            let call = Attributes::read(&mut entries, shape)?;
            let mut holds = false;
            call.each_range(unit, &mut |range| holds |= range.contains(&address))?;
            if holds {
                calls.push(call);
                inside = depth;
            } else {
                passing = depth;
            }
        }
        Ok(calls)
    }
}
