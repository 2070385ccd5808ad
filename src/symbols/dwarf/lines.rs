//! The line table of one unit.

use std::ops::Range;

use super::{Unit, UnitRef};
use crate::symbols::ranges::RangeMap;

#[derive(Clone, Copy)]
pub(super) struct Row {
    address: u64,
    pub file: u32,
    /// Zero for code that belongs to no one line.
    pub line: u32,
}

#[derive(Default)]
pub(super) struct Lines {
    rows: Vec<Row>,
    /// The rows of each run of contiguous code, and the address at which it ends.
    sequences: Vec<(Range<usize>, u64)>,
    by_address: RangeMap,
}

impl Lines {
    /// Of a damaged table, keeps the sequences that come before the damage.
    pub fn read(unit: &Unit, code_start: u64) -> Self {
        let mut lines = Self::default();
        let Some(program) = unit.line_program.clone() else { return lines };
        let (mut program, mut first) = (program.rows(), 0);
        while let Ok(Some((_, row))) = program.next_row() {
            let address = row.address();
            if row.end_sequence() {
                match lines.rows.get(first).filter(|row| row.address >= code_start) {
                    Some(row) => {
                        lines.by_address.insert(row.address..address, lines.sequences.len());
                        lines.sequences.push((first..lines.rows.len(), address));
                    }
                    None => lines.rows.truncate(first),
                }
                first = lines.rows.len();
                continue;
            }
            // Of several rows for one address, the last describes the instruction.
            if lines.rows[first..].last().is_some_and(|last| last.address == address) {
                lines.rows.pop();
            }
            let line = row.line().map_or(0, |line| line.get() as u32);
            lines.rows.push(Row { address, file: row.file_index() as u32, line });
        }
        lines.by_address.sort();
        lines
    }

    pub fn at(&self, address: u64) -> Option<Row> {
        let (rows, _) = &self.sequences[self.by_address.at(address).next()?];
        let rows = &self.rows[rows.clone()];
        rows[..rows.partition_point(|row| row.address <= address)].last().copied()
    }

    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.sequences.iter().map(|(rows, end)| self.rows[rows.start].address..*end)
    }

    pub fn heap_size(&self) -> usize {
        size_of::<Row>() * self.rows.capacity()
    }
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
