//! The faulting instruction as text.

use yaxpeax_arch::{Decoder, LengthedInstruction, U8Reader};

use crate::report::Report;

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

fn x86_64(bytes: &[u8]) -> Option<(String, usize)> {
    let decoded = yaxpeax_x86::amd64::InstDecoder::default().decode_slice(bytes).ok()?;
    Some((decoded.to_string(), decoded.len().to_const() as usize))
}

fn aarch64(bytes: &[u8]) -> Option<(String, usize)> {
    let decoder = yaxpeax_arm::armv8::a64::InstDecoder::default();
    Some((decoder.decode(&mut U8Reader::new(bytes)).ok()?.to_string(), 4))
}
