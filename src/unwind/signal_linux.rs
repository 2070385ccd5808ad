//! The registers that Linux saves on the stack when it delivers a signal.
//!
//! Layouts are those of Linux 6.1: `arch/x86/include/uapi/asm/sigcontext.h`, and
//! `arch/arm64/kernel/signal.c` with `arch/arm64/include/uapi/asm/sigcontext.h`.

use super::window::Window;
use crate::process::{Address, Arch, Registers};

const X86_64_REGISTERS_AT: u64 = 40;
/// The DWARF number of each saved register: r8 to r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip.
const X86_64_ORDER: [usize; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];

const AARCH64_SIGINFO_SIZE: u64 = 128;
/// x0 to x30, sp and pc, which is DWARF's order.
const AARCH64_REGISTERS_AT: u64 = 184;
const AARCH64_RECORDS_AT: u64 = 464;
/// The first record is always `fpsimd_context`: its size, then `FPSIMD_MAGIC`.
const AARCH64_FIRST_RECORD: u64 = (528 << 32) | 0x4650_8001;

/// Where the `ucontext_t` is, given sp in the trampoline that the handler returns to.
pub(super) fn context_at(arch: Arch, sp: Address) -> Address {
    match arch {
        Arch::X86_64 => sp,
        Arch::Aarch64 => sp + AARCH64_SIGINFO_SIZE,
    }
}

/// Knows a signal frame by its contents. On aarch64 the trampoline is in the vDSO, which has no
/// file and which a dump may lack.
pub(super) fn is_frame_at(arch: Arch, sp: Address, stack: &mut Window) -> bool {
    arch == Arch::Aarch64
        && stack.word(context_at(arch, sp) + AARCH64_RECORDS_AT) == Some(AARCH64_FIRST_RECORD)
}

pub(super) fn registers(arch: Arch, context: Address, stack: &mut Window) -> Option<Registers> {
    let mut values = [0; 34];
    let mut saved = |start: u64, index: usize| stack.word(context + start + 8 * index as u64);
    match arch {
        Arch::X86_64 => {
            for (index, number) in X86_64_ORDER.into_iter().enumerate() {
                values[number] = saved(X86_64_REGISTERS_AT, index)?;
            }
        }
        Arch::Aarch64 => {
            for (index, value) in values.iter_mut().enumerate() {
                *value = saved(AARCH64_REGISTERS_AT, index)?;
            }
        }
    }
    Some(Registers { arch, values })
}
