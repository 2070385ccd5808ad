//! Runs a line program (DWARF 5, section 6.2), from the start of any sequence.
//!
//! gimli can only start at the first, and the one table of Rust's `std` takes longer than the rest of a report.

use gimli::{LineProgramHeader, Reader as _};

use super::Reader;

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub address: u64,
    pub file: u32,
    /// Zero for code that belongs to no one line.
    pub line: u32,
}

const END_SEQUENCE: [u8; 3] = [0, 1, gimli::DW_LNE_end_sequence.0];
const SET_ADDRESS: [u8; 3] = [0, 9, gimli::DW_LNE_set_address.0];

/// What is left of a program.
#[derive(Clone, Copy)]
pub(super) struct Program {
    rest: Reader,
    encoding: gimli::LineEncoding,
    /// How many operands each standard opcode has.
    operands: &'static [u8],
}

impl Program {
    pub fn new(header: &LineProgramHeader<Reader>) -> Self {
        let operands = header.standard_opcode_lengths().slice();
        Self { rest: header.raw_program_buf(), encoding: header.line_encoding(), operands }
    }

    /// Where a sequence that begins at `address` seems to be, going by its bytes. Running it tells.
    pub fn skip_to(mut self, address: u64) -> Option<Self> {
        let (bytes, wanted) =
            (self.rest.slice(), [&SET_ADDRESS[..], &address.to_le_bytes()].concat());
        let before = &bytes[..memchr::memmem::find(bytes, &wanted)?];
        let end = before.windows(END_SEQUENCE.len()).rposition(|it| it == END_SEQUENCE);
        self.rest.skip(end.map_or(0, |end| end + END_SEQUENCE.len())).ok()?;
        Some(self)
    }

    /// Gives each row of the next sequence, and returns the address of its end. `None` after the last
    /// sequence, or where the program is damaged.
    pub fn run_sequence(&mut self, mut give: impl FnMut(Row)) -> Option<u64> {
        let Self { rest, encoding, operands } = self;
        let first_special = u8::try_from(operands.len() + 1).ok()?;
        let split = |opcode: u8| {
            let adjusted = opcode - first_special;
            Some((adjusted.checked_div(encoding.line_range)?, adjusted % encoding.line_range))
        };
        let (mut row, mut is_dropped) = (Row { address: 0, file: 1, line: 1 }, false);
        loop {
            let (opcode, mut steps, mut lines, mut bytes) = (rest.read_u8().ok()?, 0, 0, 0);
            match gimli::DwLns(opcode) {
                _ if opcode >= first_special => {
                    let (quotient, remainder) = split(opcode)?;
                    (steps, lines) =
                        (quotient.into(), i64::from(encoding.line_base) + i64::from(remainder));
                }
                gimli::DwLns(0) => {
                    let length = rest.read_uleb128().ok()?;
                    let mut extended = rest.split(length as usize).ok()?;
                    match gimli::DwLne(extended.read_u8().ok()?) {
                        gimli::DW_LNE_end_sequence => return Some(row.address),
                        gimli::DW_LNE_set_address => {
                            // A linker gives code that it dropped a low address, or one of the two highest.
                            let address = extended.read_u64().ok()?;
                            is_dropped = !(row.address..u64::MAX - 1).contains(&address);
                            row.address = if is_dropped { row.address } else { address };
                        }
                        _ => {}
                    }
                }
                gimli::DW_LNS_advance_pc => steps = rest.read_uleb128().ok()?,
                gimli::DW_LNS_const_add_pc => steps = split(u8::MAX)?.0.into(),
                gimli::DW_LNS_fixed_advance_pc => bytes = rest.read_u16().ok()?.into(),
                gimli::DW_LNS_advance_line => lines = rest.read_sleb128().ok()?,
                gimli::DW_LNS_set_file => row.file = rest.read_uleb128().ok()? as u32,
                _ => (0..operands[usize::from(opcode) - 1])
                    .try_for_each(|_| rest.skip_leb128())
                    .ok()?,
            }
            row.line = i64::from(row.line).saturating_add(lines).max(0) as u32;
            if !is_dropped {
                let advance = steps.wrapping_mul(encoding.minimum_instruction_length.into());
                row.address = row.address.checked_add(advance | bytes)?;
                if opcode >= first_special || opcode == gimli::DW_LNS_copy.0 {
                    give(row);
                }
            }
        }
    }
}
