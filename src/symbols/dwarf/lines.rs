//! The line table of one unit.

use std::ops::Range;

use super::program::{Program, Row};
use super::{Unit, UnitRef};
use crate::symbols::ranges::RangeMap;

/// Each search reads much of the table, so after this many it is quicker to decode all of it.
const MOST_SEARCHES: u32 = 32;

/// Decoded only as far as the addresses asked about, since this is the slowest step of a lookup.
pub(super) struct Lines {
    /// What is left to decode.
    program: Option<Program>,
    searches: u32,
    code_start: u64,
    rows: Vec<Row>,
    /// The rows of each run of contiguous code.
    sequences: Vec<Range<usize>>,
    by_address: RangeMap,
}

impl Lines {
    pub fn new(unit: &Unit, code_start: u64) -> Self {
        let program = unit.line_program.as_ref().map(|program| Program::new(program.header()));
        let (searches, rows, sequences, by_address) = Default::default();
        Self { program, searches, code_start, rows, sequences, by_address }
    }

    /// `function` is where the function that holds `address` starts.
    pub fn at(&mut self, address: u64, function: Option<u64>) -> Option<Row> {
        if self.program.is_some() && self.by_address.at(address).next().is_none() {
            let mut found =
                function.and_then(|it| self.search(it)).is_some_and(|it| it.contains(&address));
            // Growing by a quarter at least keeps the sorts few, whatever the order of lookups.
            let enough = if found { 0 } else { self.rows.len() * 5 / 4 };
            while (!found || self.rows.len() < enough)
                && let Some(extent) = self.decode_next()
            {
                found |= extent.contains(&address);
            }
            self.by_address.sort();
        }
        let rows = &self.rows[self.sequences[self.by_address.at(address).next()?].clone()];
        rows[..rows.partition_point(|row| row.address <= address)].last().copied()
    }

    /// Decodes the whole table, for the addresses that it covers.
    pub fn extents(mut self) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || self.decode_next())
    }

    /// Decodes the sequence that begins at `start`. Every Rust function has its own.
    fn search(&mut self, start: u64) -> Option<Range<u64>> {
        self.searches = self.searches.saturating_add(1);
        let mut program =
            self.program.filter(|_| self.searches <= MOST_SEARCHES)?.skip_to(start)?;
        self.decode(&mut program, start..start.saturating_add(1))
    }

    /// `None` at the end of the table, or where it is damaged.
    fn decode_next(&mut self) -> Option<Range<u64>> {
        let mut program = self.program.take()?;
        let extent = self.decode(&mut program, self.code_start..u64::MAX)?;
        self.program = Some(program);
        Some(extent)
    }

    /// Keeps the program's next sequence if it begins within `wanted`. If not, its extent is empty.
    fn decode(&mut self, program: &mut Program, wanted: Range<u64>) -> Option<Range<u64>> {
        let (first, rows) = (self.rows.len(), &mut self.rows);
        let end = program.run_sequence(|row| match rows[first..].last_mut() {
            // Of several rows for one address, the last describes the instruction.
            Some(last) if last.address == row.address => *last = row,
            _ => rows.push(row),
        });
        let start = rows.get(first).map(|row| row.address).filter(|it| wanted.contains(it));
        let Some((start, end)) = start.zip(end) else {
            rows.truncate(first);
            return end.map(|_| 0..0);
        };
        self.by_address.insert(start..end, self.sequences.len());
        self.sequences.push(first..self.rows.len());
        Some(start..end)
    }
}

/// About how much memory the unit's table takes once it is all decoded.
pub(super) fn decoded_size(unit: &Unit) -> usize {
    const BYTES_PER_ROW: usize = 4;
    let encoded = unit.line_program.as_ref().map_or(0, |program| program.header().unit_length());
    encoded / BYTES_PER_ROW * size_of::<Row>()
}

/// The path of the file with this number in the unit's table.
pub(super) fn file_path(unit: UnitRef, number: u64) -> Option<String> {
    let header = unit.line_program.as_ref()?.header();
    // Before DWARF 5, files count from 1, and 0 means none.
    let file = header.file(number).filter(|_| number > 0 || header.version() >= 5)?;
    let directory = file.directory(header).filter(|_| file.directory_index() != 0);
    let directory = directory.and_then(|directory| unit.attr_string(directory).ok());
    let mut path = String::new();
    for part in [unit.comp_dir, directory, Some(unit.attr_string(file.path_name()).ok()?)] {
        let Some(part) = part.filter(|part| !part.is_empty()) else { continue };
        if part.starts_with(b"/") {
            path.clear();
        } else if !path.is_empty() && !path.ends_with('/') {
            path.push('/');
        }
        path.push_str(&part.to_string_lossy());
    }
    Some(path)
}
