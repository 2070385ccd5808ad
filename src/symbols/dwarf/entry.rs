//! The attributes of a function, an inlined call or a unit that say where and what it is.

use std::ops::Range;

use gimli::{Abbreviation, AttributeValue, EntriesRaw, UnitOffset};

use super::units::Units;
use super::{Reader, Unit, UnitRef};

/// How many references are followed in search of a name. Real chains have two; a loop has no end.
const MAX_REFERENCES: u32 = 16;

type Value = AttributeValue<Reader>;

#[derive(Default)]
pub(super) struct Attributes {
    low_pc: Option<Value>,
    high_pc: Option<Value>,
    ranges: Option<Value>,
    name: Option<Value>,
    linkage_name: Option<Value>,
    /// The entry that this one is a copy or the definition of.
    origin: Option<Value>,
    pub call_file: Option<u64>,
    pub call_line: Option<u64>,
}

/// What debug info calls a function.
#[derive(Clone, Copy, Default)]
pub(super) struct Names {
    pub linkage: Option<Reader>,
    pub plain: Option<Reader>,
}

impl Attributes {
    pub fn read(entries: &mut EntriesRaw<Reader>, shape: &Abbreviation) -> gimli::Result<Self> {
        let mut found = Self::default();
        for &specification in shape.attributes() {
            let attribute = entries.read_attribute(specification)?;
            let slot = match attribute.name() {
                gimli::DW_AT_low_pc => &mut found.low_pc,
                gimli::DW_AT_high_pc => &mut found.high_pc,
                gimli::DW_AT_ranges => &mut found.ranges,
                gimli::DW_AT_name => &mut found.name,
                gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                    &mut found.linkage_name
                }
                gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => &mut found.origin,
                gimli::DW_AT_call_file => {
                    found.call_file = attribute.udata_value();
                    continue;
                }
                gimli::DW_AT_call_line => {
                    found.call_line = attribute.udata_value();
                    continue;
                }
                _ => continue,
            };
            *slot = Some(attribute.value());
        }
        Ok(found)
    }

    pub fn each_range(
        &self,
        unit: UnitRef,
        visit: &mut dyn FnMut(Range<u64>),
    ) -> gimli::Result<()> {
        if let Some(ranges) = self.ranges
            && let Some(mut ranges) = unit.attr_ranges(ranges)?
        {
            while let Some(range) = ranges.next()? {
                visit(range.begin..range.end);
            }
        } else if let (Some(low), Some(high)) = (self.low_pc, self.high_pc)
            && let Some(start) = unit.attr_address(low)?
        {
            let end = match high {
                AttributeValue::Udata(size) => start.checked_add(size),
                _ => unit.attr_address(high)?,
            };
            visit(start..end.unwrap_or(start));
        }
        Ok(())
    }

    pub fn names(&self, units: &Units, unit: &Unit) -> Names {
        self.names_within(units, unit, MAX_REFERENCES)
    }

    fn names_within(&self, units: &Units, unit: &Unit, references: u32) -> Names {
        let text = |value: Option<Value>| units.dwarf.attr_string(unit, value?).ok();
        let own = Names { linkage: text(self.linkage_name), plain: text(self.name) };
        if own.linkage.is_some() || references == 0 {
            return own;
        }
        let of_entry = |units: &Units, unit: &Unit, offset: UnitOffset| {
            let mut entries = unit.entries_raw(Some(offset)).ok()?;
            let shape = entries.read_abbreviation().ok()??;
            Some(Self::read(&mut entries, shape).ok()?.names_within(units, unit, references - 1))
        };
        let in_another_unit = |units: &Units, offset| {
            let (unit, offset) = units.holding(offset)?;
            of_entry(units, &unit, offset)
        };
        let inherited = match self.origin {
            Some(Value::UnitRef(offset)) => of_entry(units, unit, offset),
            Some(Value::DebugInfoRef(offset)) => in_another_unit(units, offset),
            Some(Value::DebugInfoRefSup(offset)) => {
                units.shared.as_ref().and_then(|shared| in_another_unit(shared, offset))
            }
            _ => None,
        };
        let inherited = inherited.unwrap_or_default();
        Names { linkage: inherited.linkage, plain: own.plain.or(inherited.plain) }
    }
}
