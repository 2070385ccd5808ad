//! One frame's registers, as far as they are known.

use super::window::Window;
use super::{FoundBy, RawFrame};
use crate::process::{Address, Arch, Numbers, Registers};

/// DWARF numbers of the general registers are below this on both architectures.
pub(super) const REGISTER_COUNT: usize = 33;

/// Takes the bits that are no part of an address off a pointer.
#[derive(Clone, Copy)]
pub(super) struct Masks {
    code: u64,
    data: u64,
}

impl Masks {
    /// A signature fills the bits above the address space, whose size is inferred from `highest`.
    pub fn new(arch: Arch, highest: Address) -> Self {
        /// The fewest address bits that arm64 kernels use in practice.
        const SMALLEST_SPACE: u64 = (1 << 39) - 1;
        match arch {
            Arch::X86_64 => Self { code: u64::MAX, data: u64::MAX },
            Arch::Aarch64 => Self {
                code: u64::MAX >> highest.0.max(SMALLEST_SPACE).leading_zeros(),
                data: u64::MAX >> 8,
            },
        }
    }

    #[inline]
    pub fn strip(self, Pointers { pc, sp, fp }: Pointers) -> Pointers {
        Pointers { pc: self.code(pc.0), sp: self.data(sp.0), fp: self.data(fp.0) }
    }

    /// Without pointer authentication's signature.
    #[inline]
    pub fn code(self, pointer: u64) -> Address {
        Address(pointer & self.code)
    }

    /// Without the tag in the top byte.
    #[inline]
    pub fn data(self, pointer: u64) -> Address {
        Address(pointer & self.data)
    }
}

/// A register's value. One that was saved is read only if a table asks for it, which is rare.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Unknown,
    Value(u64),
    SavedAt(Address),
}

impl Slot {
    #[inline(always)]
    pub fn value(self, stack: &mut Window) -> Option<u64> {
        match self {
            Self::Unknown => None,
            Self::Value(value) => Some(value),
            Self::SavedAt(address) => stack.word(address),
        }
    }
}

/// The three registers that an ordinary frame needs.
#[derive(Clone, Copy)]
pub(super) struct Pointers {
    pub pc: Address,
    pub sp: Address,
    pub fp: Address,
}

impl From<&RawFrame> for Pointers {
    fn from(frame: &RawFrame) -> Self {
        Self { pc: frame.pc, sp: frame.sp, fp: frame.fp }
    }
}

#[derive(Clone)]
pub(super) struct Cursor {
    pub frame: RawFrame,
    /// By DWARF number. For pc, sp and fp, `frame` is what counts.
    pub slots: [Slot; REGISTER_COUNT],
}

impl Cursor {
    /// A frame of which only pc, sp and fp are known.
    pub fn bare(Pointers { pc, sp, fp }: Pointers, found_by: FoundBy) -> Self {
        let frame = RawFrame::new(pc, sp, fp, found_by);
        Self { frame, slots: [Slot::Unknown; REGISTER_COUNT] }
    }

    /// A frame that was stopped with all its registers.
    pub fn interrupted(registers: &Registers, masks: Masks, found_by: FoundBy) -> Self {
        let (sp, fp) = (masks.data(registers.sp().0), masks.data(registers.fp().0));
        let mut cursor = Self::bare(Pointers { pc: registers.pc(), sp, fp }, found_by);
        let count = usize::from(Numbers::of(registers.arch).pc);
        for (slot, &value) in cursor.slots.iter_mut().zip(&registers.values[..count]) {
            *slot = Slot::Value(value);
        }
        cursor
    }
}
