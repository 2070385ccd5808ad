//! How far stage 0 can trust framehop with a function's DWARF table.

use gimli::CallFrameInstruction as Op;
use gimli::{BaseAddresses, EhFrame, LittleEndian, UnwindSection};

use super::cpu;
use crate::unwind::{MOST_REMEMBERED, Numbers};

/// What framehop 0.16 would make of a function's table entry.
#[derive(PartialEq, Eq)]
pub(super) enum Reading {
    Exact,
    /// It follows the frame pointer, without saying so.
    Guess,
    /// An expression jumps backwards, and framehop puts no limit on a loop.
    Endless,
}

impl Reading {
    /// Of the entry at `offset` in a loaded `eh_frame`. `None` unless it covers `address`.
    pub fn of(eh_frame: &[u8], offset: usize, address: u64) -> Option<Self> {
        let bases = BaseAddresses::default().set_eh_frame(eh_frame.as_ptr() as u64);
        let entries = EhFrame::new(eh_frame, LittleEndian);
        let entry = entries.fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;

        let Numbers { sp, fp, .. } = Numbers::of(cpu::ARCH);
        // `DW_OP_bra` or `DW_OP_skip`, and a negative distance.
        let jumps_back = |bytes: &[u8]| matches!(bytes, [0x28 | 0x2f, _, 0x80..=0xff]);
        let (mut is_exact, mut remembered) = (true, 0i32);
        for mut program in
            [entry.cie().instructions(&entries, &bases), entry.instructions(&entries, &bases)]
        {
            while let Some(instruction) = program.next().transpose() {
                match instruction {
                    Ok(
                        Op::DefCfaExpression { expression }
                        | Op::Expression { expression, .. }
                        | Op::ValExpression { expression, .. },
                    ) => match expression.get(&entries).ok()?.0.windows(3).any(jumps_back) {
                        true => return Some(Self::Endless),
                        false => is_exact = false,
                    },
                    Ok(
                        Op::DefCfa { register, .. }
                        | Op::DefCfaSf { register, .. }
                        | Op::DefCfaRegister { register },
                    ) => is_exact &= register.0 == sp || register.0 == fp,
                    Ok(Op::RememberState) => remembered = remembered.wrapping_add(1),
                    Ok(Op::RestoreState) => remembered = remembered.wrapping_sub(1),
                    // Signing the return address is an error here, as it is to framehop.
                    Ok(Op::Register { .. }) | Err(_) => is_exact = false,
                    Ok(_) => {}
                }
                is_exact &= remembered <= MOST_REMEMBERED;
            }
        }
        Some(if is_exact { Self::Exact } else { Self::Guess })
    }
}
