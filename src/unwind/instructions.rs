//! The few machine instructions that unwinding has to recognise.

use crate::process::{Address, Arch};

/// No call instruction is longer, prefixes aside.
pub(super) const LONGEST_CALL: usize = 8;

/// `xor %ebp, %ebp; pop %rdi; call *%r9`, from musl 1.2.3, src/thread/x86_64/clone.s.
pub(super) const MUSL_THREAD_START: &[u8] = &[0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    To(Address),
    Indirect,
}

/// The call that ends at `end`, if the bytes `before` it end with one.
pub(super) fn call_before(arch: Arch, before: &[u8; LONGEST_CALL], end: Address) -> Option<Call> {
    let [.., a, b, c, d] = *before;
    let last = u32::from_le_bytes([a, b, c, d]);
    match arch {
        Arch::X86_64 => {
            let indirect = (0..LONGEST_CALL).any(|start| is_x86_indirect_call(&before[start..]));
            let direct = (before[3] == 0xe8).then(|| Call::To(end + last as i32 as u64));
            direct.or(indirect.then_some(Call::Indirect))
        }
        Arch::Aarch64 if !end.0.is_multiple_of(4) => None,
        // bl
        Arch::Aarch64 if last >> 26 == 0b10_0101 => {
            Some(Call::To(end - 4 + ((last << 6) as i32 >> 4) as u64))
        }
        // blr, and its forms that authenticate
        Arch::Aarch64 => (last & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Indirect),
    }
}

/// Whether `bytes` are exactly one `call r/m64`, which is `ff /2`.
fn is_x86_indirect_call(bytes: &[u8]) -> bool {
    let [0xff, operand, rest @ ..] = bytes else { return false };
    let (mode, operation, base) = (operand >> 6, (operand >> 3) & 7, operand & 7);
    let has_index = mode != 3 && base == 4;
    let base = if has_index { rest.first().map_or(0, |index| index & 7) } else { base };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    operation == 2 && rest.len() == usize::from(has_index) + displacement
}

/// The two instructions that a Linux signal handler returns to, which call `rt_sigreturn`.
pub(super) fn sigreturn(arch: Arch) -> [&'static [u8]; 2] {
    match arch {
        // mov $15, %rax; syscall
        Arch::X86_64 => [&[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0], &[0x0f, 0x05]],
        // mov x8, #139; svc #0
        Arch::Aarch64 => [&[0x68, 0x11, 0x80, 0xd2], &[0x01, 0, 0, 0xd4]],
    }
}
