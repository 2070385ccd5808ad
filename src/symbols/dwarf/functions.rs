//! The functions of one unit, and the calls inlined into them.

use gimli::{Abbreviation, Reader as _, UnitOffset};

use super::UnitRef;
use super::entry::Attributes;
use crate::symbols::ranges::RangeMap;

/// Compilers number abbreviations from 1 up. Sizes are remembered for this many.
const REMEMBERED_SIZES: usize = 1024;

/// The entry of each function that has code, by address.
pub(super) struct Functions(RangeMap);

impl Functions {
    /// If the unit is damaged, keeps what comes before the damage.
    pub fn read(unit: UnitRef, code_start: u64) -> Self {
        let mut map = RangeMap::default();
        each_function(unit, &mut |offset, function| {
            function.each_range(unit, &mut |range| {
                if range.start >= code_start {
                    map.insert(range, offset.0);
                }
            })
        })
        .ok();
        map.sort();
        Self(map)
    }

    /// Where the function that holds `address` starts, or that piece of it.
    pub fn start_of(&self, address: u64) -> Option<u64> {
        self.0.holding(address).next().map(|(start, _)| start)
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

/// Most of a unit is types and variables, whose entries have a size that their abbreviation fixes.
/// Jumping over those is several times faster than stepping through their attributes.
fn each_function(
    unit: UnitRef,
    visit: &mut dyn FnMut(UnitOffset, Attributes) -> gimli::Result<()>,
) -> gimli::Result<()> {
    let mut sizes = [None::<u16>; REMEMBERED_SIZES];
    sizes[0] = Some(0);
    let (mut rest, end) =
        (unit.header.range_from(unit.root_offset()..)?, unit.length_including_self());
    while !rest.is_empty() {
        let offset = UnitOffset(end - rest.len());
        let mut remembered = sizes.get_mut(rest.read_uleb128()? as usize);
        if let Some(&mut Some(size)) = remembered {
            rest.skip(size.into())?;
            continue;
        }
        let mut entries = unit.entries_raw(Some(offset))?;
        let Some(shape) = entries.read_abbreviation()? else { continue };
        if shape.tag() == gimli::DW_TAG_subprogram && has_addresses(shape) {
            visit(offset, Attributes::read(&mut entries, shape)?)?;
        } else {
            entries.skip_attributes(shape.attributes())?;
            if let Some(size) = remembered.take() {
                let each = shape.attributes().iter().map(|it| it.size(&unit.header));
                *size = each.sum::<Option<usize>>().and_then(|sum| sum.try_into().ok());
            }
        }
        rest.skip(rest.len() - (end - entries.next_offset().0))?;
    }
    Ok(())
}

pub(super) fn has_addresses(shape: &Abbreviation) -> bool {
    let mut names = shape.attributes().iter().map(|attribute| attribute.name());
    names.any(|name| name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges)
}
