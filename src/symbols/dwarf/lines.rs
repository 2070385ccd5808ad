//! The line table of one unit.

use std::ops::Range;

use super::{Reader, Unit, UnitRef};
use crate::symbols::ranges::RangeMap;

#[derive(Clone, Copy)]
pub(super) struct Row {
    address: u64,
    pub file: u32,
    /// Zero for code that belongs to no one line.
    pub line: u32,
}

type Program = gimli::LineRows<Reader, gimli::IncompleteLineProgram<Reader>, usize>;

/// Decoded only as far as the addresses asked about, since this is the slowest step of a lookup.
pub(super) struct Lines {
    /// What is left to decode.
    program: Option<Program>,
    code_start: u64,
    rows: Vec<Row>,
    /// The rows of each run of contiguous code.
    sequences: Vec<Range<usize>>,
    by_address: RangeMap,
}

impl Lines {
    pub fn new(unit: &Unit, code_start: u64) -> Self {
        let program = unit.line_program.clone().map(|program| program.rows());
        let (rows, sequences, by_address) = Default::default();
        Self { program, code_start, rows, sequences, by_address }
    }

    pub fn at(&mut self, address: u64) -> Option<Row> {
        if self.program.is_some() && self.by_address.at(address).next().is_none() {
            // Growing by a quarter at least keeps the sorts few, whatever the order of lookups.
            let (enough, mut found) = (self.rows.len() * 5 / 4, false);
            while (!found || self.rows.len() < enough)
                && let Some(extent) = self.decode_sequence()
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
        std::iter::from_fn(move || self.decode_sequence())
    }

    /// `None` at the end of the table, or where it is damaged.
    fn decode_sequence(&mut self) -> Option<Range<u64>> {
        let (program, first) = (self.program.as_mut()?, self.rows.len());
        while let Ok(Some((_, row))) = program.next_row() {
            let address = row.address();
            if !row.end_sequence() {
                // Of several rows for one address, the last describes the instruction.
                if self.rows[first..].last().is_some_and(|last| last.address == address) {
                    self.rows.pop();
                }
                let line = row.line().map_or(0, |line| line.get() as u32);
                self.rows.push(Row { address, file: row.file_index() as u32, line });
            } else if let Some(start) =
                self.rows.get(first).filter(|it| it.address >= self.code_start)
            {
                let extent = start.address..address;
                self.by_address.insert(extent.clone(), self.sequences.len());
                self.sequences.push(first..self.rows.len());
                return Some(extent);
            } else {
                self.rows.truncate(first);
            }
        }
        self.program = None;
        None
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
