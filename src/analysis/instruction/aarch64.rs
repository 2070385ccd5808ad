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
        () if is(0x3f20_0c00, 0x3820_0000)
            || is(0x3fa0_7c00, 0x08a0_7c00)
            || is(0xbfa0_7c00, 0x0820_7c00) =>
        {
            Some(("LSE atomics", "atomics"))
        }
        () if is(0x9fe0_fc00, 0x0e80_9400) || is(0x9fc0_f400, 0x0f80_e000) => {
            Some(("the dot product extension", "asimddp"))
        }
        () if is(0x3f20_0c00, 0x1900_0000) => Some(("RCpc 2", "ilrcpc")),
        () if is(0xdfe0_f400, 0x4e80_a400) => Some(("the int8 matrix extension", "i8mm")),
        () if is(0xbfe0_ec00, 0x2e40_ec00) => Some(("BFloat16", "bf16")),
        () if is(0xbfe0_fc00, 0x0ee0_e000) => Some(("PMULL", "pmull")),
        () if is(0xffe0_cc00, 0x5e00_4000) => Some(("SHA-2", "sha2")),
        () if is(0xffc0_8000, 0xce00_0000) => Some(("SHA-3", "sha3")),
        () if is(0x7fe0_e000, 0x1ac0_4000) => Some(("CRC32", "crc32")),
        () if is(0xffff_cc00, 0x4e28_4800) => Some(("AES", "aes")),
        () => None,
    };
    let base = match () {
        // `dc zva`, with which `memset` clears.
        () if is(0xffff_ffe0, 0xd50b_7420) => Some((word & 31) as usize),
        () => is_load_or_store.then_some((word >> 5 & 31) as usize),
    };
    Some(Decoded { address_from: base.into_iter().collect(), trap, family, ..Decoded::default() })
}

#[cfg(all(test, backend = "linux"))]
mod tests {
    use std::process::Command;

    use object::{Object, ObjectSection};

    /// Each instruction, with its address's register, trap or CPU flag, as a real assembler encodes it.
    const SAMPLES: &str = "
        ldr x0, [x3, #24] = x3 ; strb w1, [x19], #1 = x19 ; stp x29, x30, [sp, #-16]! = x31
        ldr q0, [x7, x8] = x7 ; ld1 {v0.16b}, [x9] = x9 ; ldar x0, [x2] = x2 ; stxr w1, x0, [x4] = x4
        ldr x0, . = ; add x0, x1, x2 = ; fmla v0.4s, v1.4s, v2.4s = ; nop = ; bl . =
        udf #0 = udf ; brk #1000 = brk ; dc zva, x5 = x5 ; blr x8 =
        ldaddal w0, w1, [x2] = x2 atomics ; swp x0, x1, [x3] = x3 atomics ; casal x0, x1, [x6] = x6 atomics
        caspal x0, x1, x2, x3, [x4] = x4 atomics ; ldapr x0, [x1] = x1 lrcpc ; ldapur w0, [x1, #4] = x1 ilrcpc
        ptrue p0.b = sve ; cntd x0 = sve ; ld1w {z0.s}, p0/z, [x1] = sve ; zero {za} = sme
        sdot v0.4s, v1.16b, v2.16b = asimddp ; udot v0.4s, v1.16b, v2.4b[1] = asimddp
        smmla v0.4s, v1.16b, v2.16b = i8mm ; ummla v0.4s, v1.16b, v2.16b = i8mm
        bfmmla v0.4s, v1.8h, v2.8h = bf16 ; bfdot v0.4s, v1.8h, v2.8h = bf16
        aese v0.16b, v1.16b = aes ; aesimc v0.16b, v1.16b = aes ; pmull v0.1q, v1.1d, v2.1d = pmull
        sha256h q0, q1, v2.4s = sha2 ; crc32cx w0, w1, x2 = crc32 ; crc32b w0, w1, w2 = crc32
        eor3 v0.16b, v1.16b, v2.16b, v3.16b = sha3";

    #[test]
    fn assembled_instructions_are_decoded() {
        let Some(assembler) = harness::hosts::tool("aarch64-linux-gnu-as") else { return };
        let samples = SAMPLES.split([';', '\n']).filter_map(|it| it.split_once('='));
        let (source, expected): (Vec<_>, Vec<_>) = samples.unzip();
        let dir = harness::tempdir().unwrap();
        std::fs::write(dir.path().join("a.s"), source.join("\n") + "\n").unwrap();
        let mut command = Command::new(assembler);
        command.args(["-march=armv8.6-a+sve+sme+crypto+sha3", "a.s"]).current_dir(dir.path());
        harness::build::succeed(&mut command);
        let bytes = std::fs::read(dir.path().join("a.out")).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let code = file.section_by_name(".text").unwrap().data().unwrap();
        assert_eq!(code.len(), 4 * source.len());
        for ((word, source), expected) in code.chunks(4).zip(source).zip(expected) {
            let decoded = super::decode(word).unwrap();
            let registers = decoded.address_from.iter().map(|number| format!("x{number}"));
            let names = decoded.trap.into_iter().chain(decoded.family.map(|(_, flag)| flag));
            let found: Vec<_> = registers.chain(names.map(String::from)).collect();
            assert_eq!(found.join(" "), expected.trim(), "{source}");
        }
    }
}
