//! Registers in the form that a minidump holds them.
//!
//! Vector registers are left out: string functions leave the text they last touched in them.

use crate::base::text::{Text, copy};
use crate::base::{Arch, Registers};

/// The `processor_architecture` that goes with [`encode`].
pub(crate) fn architecture(arch: Arch) -> u16 {
    match arch {
        Arch::X86_64 => 9,
        Arch::Aarch64 => 0x8003,
    }
}

/// `CONTEXT_AMD64` or `CONTEXT_ARM64_OLD`, as laid out in minidump-common 0.26, src/format.rs.
pub(crate) fn encode(registers: &Registers) -> Text<1233> {
    /// From `rax` to `rip`, as indexes of [`Registers::values`].
    const X86_64_ORDER: [usize; 17] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15, 16];
    let value = |index: usize| registers.values.get(index).copied().unwrap_or(0);
    let mut context = Text::EMPTY;
    context.fill(usize::MAX, |bytes| {
        let mut put = |offset: usize, index: usize, word: u64| {
            let at = offset.wrapping_add(index.wrapping_mul(8));
            copy(bytes.get_mut(at..).unwrap_or_default(), &word.to_le_bytes());
        };
        match registers.arch {
            Arch::X86_64 => {
                put(0x30, 0, 0x10_0003); // Control and integer registers.
                put(0x44, 0, value(17));
                X86_64_ORDER
                    .into_iter()
                    .enumerate()
                    .for_each(|(at, index)| put(0x78, at, value(index)));
                1232
            }
            Arch::Aarch64 => {
                put(0, 0, 0x8000_0002); // Integer registers.
                (0..34).for_each(|index| put(8, index, value(index)));
                796
            }
        }
    });
    context
}
