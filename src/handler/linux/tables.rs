//! Stage 0's unwind tables.

use std::ops::Range;

use framehop::ExplicitModuleSectionInfo;
use gimli::CallFrameInstruction as Op;
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};

use crate::handler::cpu;
use crate::unwind::{MOST_REMEMBERED, Numbers};

/// One module's unwind tables, in place in memory.
pub(crate) struct Tables {
    pub code: Range<u64>,
    pub eh_frame_hdr: &'static [u8],
    pub eh_frame: &'static [u8],
}

impl Tables {
    pub fn sections(&self) -> ExplicitModuleSectionInfo<&'static [u8]> {
        let place = |bytes: &[u8]| Some(bytes.as_ptr() as u64..bytes.as_ptr_range().end as u64);
        ExplicitModuleSectionInfo {
            base_svma: self.code.start,
            eh_frame_svma: place(self.eh_frame),
            eh_frame: Some(self.eh_frame),
            eh_frame_hdr_svma: place(self.eh_frame_hdr),
            eh_frame_hdr: Some(self.eh_frame_hdr),
            ..Default::default()
        }
    }

    /// Whether framehop unwinds exactly here. Elsewhere it follows the frame pointer without saying so.
    pub fn covers(&self, address: u64) -> Option<()> {
        (self.reading(address)? == Reading::Exact).then_some(())
    }

    /// Whether framehop might never return from unwinding here.
    pub fn is_endless(&self, address: u64) -> bool {
        self.reading(address) == Some(Reading::Endless)
    }

    fn reading(&self, address: u64) -> Option<Reading> {
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(self.eh_frame_hdr.as_ptr() as u64)
            .set_eh_frame(self.eh_frame.as_ptr() as u64);
        let header = EhFrameHdr::new(self.eh_frame_hdr, LittleEndian).parse(&bases, 8).ok()?;
        let entries = EhFrame::new(self.eh_frame, LittleEndian);
        let pointer = header.table()?.lookup(address, &bases).ok()?.direct().ok()?;
        let offset = pointer.checked_sub(self.eh_frame.as_ptr() as u64)? as usize;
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
                        true => return Some(Reading::Endless),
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
        Some(if is_exact { Reading::Exact } else { Reading::Guess })
    }
}

/// What framehop 0.16 would make of a function's table entry.
#[derive(PartialEq, Eq)]
enum Reading {
    Exact,
    Guess,
    /// An expression jumps backwards, and framehop puts no limit on a loop.
    Endless,
}
