//! The faulting instruction as text.

use yaxpeax_arch::{Decoder, LengthedInstruction, U8Reader};

use crate::report::Report;
#[cfg(backend = "linux")]
use crate::{
    handler::cause::Access,
    process::{Address, Arch, Registers},
};

/// Sets the disassembly, and drops the bytes of the instructions that follow.
pub(super) fn add(report: &mut Report) {
    let is_x86 = report.crashed_thread().is_some_and(|it| it.registers.contains_key("rip"));
    let Some(instruction) = &mut report.instruction else { return };
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let bytes: Vec<_> = instruction.bytes.as_bytes().chunks_exact(2).map_while(byte).collect();
    if let Some((text, length)) = if is_x86 { x86_64(&bytes) } else { aarch64(&bytes) } {
        instruction.disassembly = Some(text);
        instruction.bytes.truncate(2 * length);
    }
}

/// Whether the instruction in `code`, which faulted at `address`, read or wrote there.
#[cfg(backend = "linux")]
pub(super) fn access(code: &[u8], registers: &Registers, address: Address) -> Access {
    /// They only read a first operand that is in memory.
    const READERS: [&str; 11] =
        ["cmp", "test", "bt", "call", "jmp", "push", "div", "idiv", "mul", "imul", "fld"];
    let is_x86 = registers.arch == Arch::X86_64;
    let (text, _) = if is_x86 { x86_64(code) } else { aarch64(code) }.unwrap_or_default();
    let text = text.trim_start_matches("lock ").trim_start_matches("rep ");
    let (name, operands) = text.split_once(' ').unwrap_or_default();
    let in_memory: Vec<_> = operands.split(", ").map(|operand| operand.contains('[')).collect();
    let is_at_rdi = address - Address(registers.values[5]) < 4096;
    match (is_x86, &in_memory[..]) {
        (false, _) if name.starts_with("st") => Access::Write,
        (false, _) if name.starts_with("ld") => Access::Read,
        (false, _) => Access::Unknown,
        _ if !in_memory.contains(&true) || ["lea", "nop"].contains(&name) => Access::Unknown,
        _ if name == "xchg" => Access::Write,
        (_, [true, true]) if !is_at_rdi => Access::Read,
        (_, [true, ..]) if !READERS.contains(&name) => Access::Write,
        _ => Access::Read,
    }
}

/// The address that an aarch64 load or store uses, where that is a register plus a constant.
#[cfg(backend = "linux")]
pub(super) fn aarch64_address(code: &[u8], registers: &Registers) -> Option<Address> {
    let (text, _) = aarch64(code).filter(|_| registers.arch == Arch::Aarch64)?;
    let inside = text.split_once(", [")?.1.split_once(']')?.0;
    let (base, offset) = inside.split_once(", #").unwrap_or((inside, "0"));
    let index = if base == "sp" { 31 } else { base.strip_prefix('x')?.parse().ok()? };
    let offset = i64::from_str_radix(&offset.replace("0x", ""), 16).ok()?;
    Some(Address(*registers.values.get::<usize>(index)?) + offset as u64)
}

fn x86_64(bytes: &[u8]) -> Option<(String, usize)> {
    let decoded = yaxpeax_x86::amd64::InstDecoder::default().decode_slice(bytes).ok()?;
    Some((decoded.to_string(), decoded.len().to_const() as usize))
}

fn aarch64(bytes: &[u8]) -> Option<(String, usize)> {
    let decoder = yaxpeax_arm::armv8::a64::InstDecoder::default();
    Some((decoder.decode(&mut U8Reader::new(bytes)).ok()?.to_string(), 4))
}

#[cfg(all(test, backend = "linux"))]
mod tests {
    use super::Access::*;
    use super::*;

    #[test]
    fn an_instruction_tells_a_read_from_a_write() {
        let rows: [(Arch, &[u8], u64, Access); 10] = [
            (Arch::X86_64, b"\x89\x07", 0, Write),
            (Arch::X86_64, b"\x8b\x07", 0, Read),
            (Arch::X86_64, b"\x83\x3f\x01", 0, Read),
            (Arch::X86_64, b"\xf0\xff\x07", 0, Write),
            (Arch::X86_64, b"\xf3\xa4", 0, Write),
            (Arch::X86_64, b"\xf3\xa4", 1 << 20, Read),
            (Arch::X86_64, b"\x48\x8d\x07", 0, Unknown),
            (Arch::X86_64, b"", 0, Unknown),
            (Arch::Aarch64, b"\x01\x18\x00\xb9", 0, Write),
            (Arch::Aarch64, b"\x01\x18\x40\xb9", 0, Read),
        ];
        for (arch, code, address, expected) in rows {
            let registers = Registers { arch, values: [0; 34] };
            assert_eq!(access(code, &registers, Address(address)), expected, "{code:x?}");
        }
    }
}
