//! The little that is read from machine code: where a call went, and a constant passed to it.

use super::RawFrame;
use crate::process::{Address, Arch, Memory, Process};

#[derive(Clone, Copy)]
pub(crate) struct MachineCode<'a> {
    pub arch: Arch,
    pub memory: &'a dyn Memory,
}

impl<'a> MachineCode<'a> {
    pub fn of(process: &Process<'a>) -> Self {
        Self { arch: process.arch, memory: process.memory }
    }

    /// The function that `frame` is calling, unless the call goes through a register.
    pub fn callee(self, frame: &RawFrame) -> Option<Address> {
        let end = Some(frame.pc).filter(|&pc| pc != frame.code_address())?;
        let target = match self.arch {
            Arch::X86_64 => match self.bytes(end - 6)? {
                [_, 0xe8] => self.relative(end)?,
                [0xff, 0x15] => self.memory.read_address(self.relative(end)?)?,
                _ => return None,
            },
            Arch::Aarch64 => {
                let bl = self.memory.read_u32(end - 4).filter(|word| word >> 26 == 0b100101)?;
                end - 4 + (signed(bl, 26) << 2)
            }
        };
        Some(self.import_behind(target).unwrap_or(target))
    }

    /// The address that is loaded as the first argument just before the call that `frame` is in.
    pub fn constant_argument(self, frame: &RawFrame) -> Option<Address> {
        match self.arch {
            // `lea rdi, [rip + offset]`, then a call of five or six bytes.
            Arch::X86_64 => [frame.pc - 5, frame.pc - 6].into_iter().find_map(|call| {
                (self.bytes(call - 7)? == [0x48, 0x8d, 0x3d]).then(|| self.relative(call))?
            }),
            // `adrp x0, page`, `add x0, x0, offset`, `bl`.
            Arch::Aarch64 => {
                let add = self.memory.read_u32(frame.pc - 8)?;
                (add & 0xffc0_03ff == 0x9100_0000).then_some(())?;
                Some(self.page(frame.pc - 12, 0)? + u64::from(add >> 10 & 0xfff))
            }
        }
    }

    /// Where the entry of a procedure linkage table at `stub` jumps.
    fn import_behind(self, stub: Address) -> Option<Address> {
        let slot = match self.arch {
            Arch::X86_64 => match self.bytes::<7>(stub)? {
                [0xff, 0x25, ..] => self.relative(stub + 6)?,
                [0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25, _] => self.relative(stub + 10)?,
                [0xf3, 0x0f, 0x1e, 0xfa, 0xf2, 0xff, 0x25] => self.relative(stub + 11)?,
                _ => return None,
            },
            // `adrp x16, page`, `ldr x17, [x16, offset]`.
            Arch::Aarch64 => {
                let load = self.memory.read_u32(stub + 4)?;
                (load & 0xffc0_03ff == 0xf940_0211).then_some(())?;
                self.page(stub, 16)? + u64::from(load >> 10 & 0xfff) * 8
            }
        };
        self.memory.read_address(slot)
    }

    fn bytes<const N: usize>(self, address: Address) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.memory.read(address, &mut bytes).map(|()| bytes)
    }

    /// The operand of the x86 instruction that ends, with a 32-bit offset, at `end`.
    fn relative(self, end: Address) -> Option<Address> {
        Some(end + signed(self.memory.read_u32(end - 4)?, 32))
    }

    /// What an `adrp` at `address` puts in `register`.
    fn page(self, address: Address, register: u32) -> Option<Address> {
        let adrp = self.memory.read_u32(address)?;
        let pages = signed((adrp >> 5) << 2 | adrp >> 29 & 3, 21);
        (adrp & 0x9f00_001f == 0x9000_0000 | register)
            .then(|| Address(address.0 & !0xfff) + (pages << 12))
    }
}

/// The low `bits` of `value`, sign-extended.
fn signed(value: u32, bits: u32) -> u64 {
    ((i64::from(value) << (64 - bits)) >> (64 - bits)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Regions;
    use crate::unwind::FoundBy;

    /// The x86 forms are covered by the tests on the real Lean. These words are from GNU as.
    #[test]
    fn an_aarch64_call_is_followed_through_the_linkage_table() {
        let words: [u32; 6] =
            [0xd000_0010, 0xf940_0e11, 0xd61f_0220, 0xb0ff_ffe0, 0x910d_1400, 0x97ff_fffb];
        let mut memory = Regions::default();
        memory.insert(Address(0x5000), words.into_iter().flat_map(u32::to_le_bytes).collect());
        memory.insert(Address(0x7018), 0xabc0_u64.to_le_bytes().to_vec());
        let code = MachineCode { arch: Arch::Aarch64, memory: &memory };
        let (pc, sp) = (Address(0x5018), Address(0));
        let frame = RawFrame::new(pc, sp, sp, FoundBy::UnwindTable);
        assert_eq!(code.callee(&frame), Some(Address(0xabc0)));
        assert_eq!(code.constant_argument(&frame), Some(Address(0x2345)));
    }
}
