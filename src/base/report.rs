//! What the handler and the reporter must agree on: the kinds of report, and the names on disk.

use core::iter::repeat;

use serde::Serialize;

/// The `format` of `report.json` that this version writes, and the highest it reads.
pub(crate) const FORMAT: u32 = 1;

pub(crate) const DUMP: &str = "crash.dmp";
pub(crate) const SUMMARY: &str = "summary.txt";
pub(crate) const JSON: &str = "report.json";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Segfault,
    BusError,
    IllegalInstruction,
    Arithmetic,
    Trap,
    BadSyscall,
    Abort,
    Panic,
    StackOverflow,
    OutOfMemory,
    MemoryPressure,
    Exit,
    MemoryError,
    NifMisuse,
    #[default]
    Snapshot,
    Hang,
}

impl Kind {
    /// As `report.json` spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Segfault => "segfault",
            Self::BusError => "bus_error",
            Self::IllegalInstruction => "illegal_instruction",
            Self::Arithmetic => "arithmetic",
            Self::Trap => "trap",
            Self::BadSyscall => "bad_syscall",
            Self::Abort => "abort",
            Self::Panic => "panic",
            Self::StackOverflow => "stack_overflow",
            Self::OutOfMemory => "out_of_memory",
            Self::MemoryPressure => "memory_pressure",
            Self::Exit => "exit",
            Self::MemoryError => "memory_error",
            Self::NifMisuse => "nif_misuse",
            Self::Snapshot => "snapshot",
            Self::Hang => "hang",
        }
    }
}

/// Whether `name` has the form `20261225T051446.123456Z-4711`.
pub(crate) fn is_id(name: &str) -> bool {
    const SHAPE: &str = "00000000T000000.000000Z-0";
    let fits = |(byte, shape): (u8, u8)| shape == byte || (shape == b'0' && byte.is_ascii_digit());
    name.len() >= SHAPE.len() && name.bytes().zip(SHAPE.bytes().chain(repeat(b'0'))).all(fits)
}
