//! As much of x86's encoding as tells an instruction's family and the registers of its address.

use super::{Decoded, Family};

/// From a register's number in an instruction to its DWARF number.
const DWARF: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const RSI: usize = 4;
const RDI: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Legacy,
    Vex,
    Evex,
}

pub(super) fn decode(bytes: &[u8]) -> Option<Decoded> {
    use Encoding::*;
    let is_prefix =
        |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let bytes = &bytes[bytes.iter().position(|byte| !is_prefix(byte))?..];
    let (rex, bytes) = match bytes {
        [rex @ 0x40..=0x4f, rest @ ..] => (*rex, rest),
        _ => (0, bytes),
    };
    // The low two bits of `high` extend the base and the index.
    let (encoding, map, high, rest) = match bytes {
        [0xc5, _, rest @ ..] => (Vex, 1, 0, rest),
        [0xc4, first, _, rest @ ..] => (Vex, first & 31, !first >> 5, rest),
        [0x62, first, _, _, rest @ ..] => (Evex, first & 7, !first >> 5, rest),
        [0x0f, 0x38, rest @ ..] => (Legacy, 2, rex, rest),
        [0x0f, 0x3a, rest @ ..] => (Legacy, 3, rex, rest),
        [0x0f, rest @ ..] => (Legacy, 1, rex, rest),
        _ => (Legacy, 0, rex, bytes),
    };
    let (&opcode, operands) = rest.split_first()?;
    let mut decoded = Decoded { family: family(encoding, map, opcode), ..Decoded::default() };
    decoded.is_vector = encoding != Legacy
        || map > 1
        || matches!(
            (map, opcode),
            (1, 0x10..=0x17 | 0x28..=0x2f | 0x51..=0x7f | 0xc2..=0xc6 | 0xd0..)
        );
    match (encoding, map, opcode) {
        (Legacy, 1, 0x0b) => decoded.trap = Some("ud2"),
        (Legacy, 1, 0xb9) => decoded.trap = Some("ud1"),
        (Legacy, 0, 0xc2 | 0xc3) => decoded.returns = true,
        (Legacy, 0, 0xa4..=0xa7) => decoded.address_from = vec![RDI, RSI],
        (Legacy, 0, 0xaa | 0xab | 0xae | 0xaf) => decoded.address_from = vec![RDI],
        (Legacy, 0, 0xac | 0xad) => decoded.address_from = vec![RSI],
        // These have no ModRM byte.
        (Legacy, 0, 0x50..=0x5f | 0x68 | 0x6a | 0x6c..=0x7f | 0x90..=0xbf | 0xc8..=0xcf)
        | (Legacy, 0, 0xe0..=0xf5 | 0xf8..=0xfd) => {}
        _ => {
            let is_jump = (map, opcode) == (0, 0xff);
            decoded.address_from = address_registers(operands, high, is_jump).unwrap_or_default();
        }
    }
    Some(decoded)
}

fn address_registers(operands: &[u8], high: u8, is_jump: bool) -> Option<Vec<usize>> {
    let (mode, base) = (operands.first()? >> 6, operands.first()? & 7);
    let register = |low: u8, bit: u8| DWARF[usize::from(low | (high >> bit & 1) << 3)];
    Some(match (mode, base) {
        (3, _) if is_jump => vec![register(base, 0)],
        (3, _) | (0, 5) => Vec::new(),
        (_, 4) => {
            let (index, base) = (operands.get(1)? >> 3 & 7, operands.get(1)? & 7);
            let base = ((mode, base) != (0, 5)).then(|| register(base, 0));
            let index = (index != 4 || high & 2 != 0).then(|| register(index, 1));
            base.into_iter().chain(index).collect()
        }
        _ => vec![register(base, 0)],
    })
}

/// An opcode that several extensions share counts as the oldest, which the others all need.
fn family(encoding: Encoding, map: u8, opcode: u8) -> Option<Family> {
    use Encoding::*;
    Some(match (encoding, map, opcode) {
        (Evex, 2, 0xc8 | 0xca..=0xcd) => ("AVX-512ER", "avx512er"),
        (Evex, 2, 0x50 | 0x51) => ("AVX-512 VNNI", "avx512_vnni"),
        (Evex, 2, 0xb4 | 0xb5) => ("AVX-512 IFMA", "avx512ifma"),
        (Evex, 5 | 6, _) => ("AVX-512 FP16", "avx512_fp16"),
        (Evex, 4, _) => ("APX", "apx"),
        (Evex, ..) | (Vex, 1, 0x41..=0x4b | 0x90..=0x93 | 0x98 | 0x99) => ("AVX-512", "avx512f"),
        (Vex, 2, 0x49 | 0x4b | 0x5c | 0x5e) => ("AMX", "amx_tile"),
        (Vex, 2, 0x50..=0x53) => ("AVX-VNNI", "avx_vnni"),
        (Vex, 2, 0x96..=0x9f | 0xa6..=0xaf | 0xb6..=0xbf) => ("FMA", "fma"),
        (Vex, 2, 0xf2 | 0xf3 | 0xf7) => ("BMI", "bmi1"),
        (Vex, 2, 0xf5 | 0xf6) | (Vex, 3, 0xf0) => ("BMI2", "bmi2"),
        (Vex, 2, 0x13) | (Vex, 3, 0x1d) => ("F16C", "f16c"),
        (Vex, 2, 0x16 | 0x36 | 0x45..=0x47 | 0x58..=0x5a | 0x78 | 0x79 | 0x8c | 0x8e)
        | (Vex, 2, 0x90..=0x93)
        | (Vex, 3, 0x00..=0x02 | 0x38 | 0x39 | 0x46) => ("AVX2", "avx2"),
        (Vex, 3, 0x5c..=0x5f | 0x68..=0x6f | 0x78..=0x7f) => ("FMA4", "fma4"),
        (_, 2, 0xcf) | (_, 3, 0xce | 0xcf) => ("GFNI", "gfni"),
        (_, 2, 0xdb..=0xdf) | (_, 3, 0xdf) => ("AES-NI", "aes"),
        (_, 3, 0x44) => ("PCLMULQDQ", "pclmulqdq"),
        (Vex, ..) => ("AVX", "avx"),
        (Legacy, 2, 0xc8..=0xcd) | (Legacy, 3, 0xcc) => ("SHA", "sha_ni"),
        (Legacy, 2, 0x00..=0x0b | 0x1c..=0x1e) | (Legacy, 3, 0x0f) => ("SSSE3", "ssse3"),
        (Legacy, 2, 0x37) | (Legacy, 3, 0x60..=0x63) => ("SSE4.2", "sse4_2"),
        (Legacy, 2, 0x10..=0x41) | (Legacy, 3, 0x08..=0x42) => ("SSE4.1", "sse4_1"),
        (Legacy, 1, 0xb8) => ("POPCNT", "popcnt"),
        _ => return None,
    })
}
