//! As much of A64's encoding as tells an instruction's family and the register of its address.

use super::Decoded;

pub(super) fn decode(bytes: &[u8]) -> Option<Decoded> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let is = |mask: u32, bits: u32| word & mask == bits;
    let is_load_or_store = is(0x0a00_0000, 0x0800_0000) && !is(0x3b00_0000, 0x1800_0000);
    let trap = match () {
        () if is(0xffff_0000, 0) => Some("udf"),
        () if is(0xffe0_001f, 0xd420_0000) => Some("brk"),
        () => None,
    };
    let family = match () {
        () if is(0x1e00_0000, 0x0400_0000) => Some(("SVE", "sve")),
        () if is(0x9e00_0000, 0x8000_0000) => Some(("SME", "sme")),
        () if is(0x3f20_fc00, 0x3820_c000) => Some(("RCpc", "lrcpc")),
        () if is(0x3f20_0c00, 0x3820_0000) || is(0x3fa0_7c00, 0x08a0_7c00) => {
            Some(("LSE atomics", "atomics"))
        }
        () if is(0x9fe0_fc00, 0x0e80_9400) => Some(("the dot product extension", "asimddp")),
        () if is(0xffff_cc00, 0x4e28_4800) => Some(("AES", "aes")),
        () => None,
    };
    let base = is_load_or_store.then_some((word >> 5 & 31) as usize);
    Some(Decoded { address_from: base.into_iter().collect(), returns: false, trap, family })
}
