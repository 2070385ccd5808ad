//! How macOS lays out a thread's registers and a signal's frame.
//!
//! From XNU 11417: `osfmk/mach/{arm,i386}/_structs.h`, `bsd/sys/_types/_ucontext.h` and
//! `bsd/dev/{arm,i386}/unix_signal.c`.

use super::{Arch, Registers};

/// A `siginfo_t`, which lies just below its `ucontext_t` on both architectures.
pub(crate) const INFO_SIZE: u64 = 104;
/// In a `ucontext_t`: the stack pointer that the trampoline started with.
pub(crate) const TRAMPOLINE_SP_AT: u64 = 8;
/// In a `ucontext_t`: the pointer to its `mcontext_t`.
pub(crate) const MACHINE_AT: u64 = 48;
/// In an `mcontext_t`: the thread state, after the exception state.
pub(crate) const THREAD_STATE_AT: u64 = 16;

/// From the thread pointer: the values of the keys that `pthread_key_create` gives out. A library's
/// thread-local variables are on the heap, behind one of them (libpthread, src/types_internal.h).
pub(crate) const KEY_VALUES: core::ops::Range<u64> = 256 * 8..768 * 8;

/// An `x86_thread_state64_t` and whatever follows it, or an `arm_thread_state64_t`.
pub(crate) type ThreadState = [u64; 34];

pub(crate) fn registers(arch: Arch, state: &ThreadState) -> Registers {
    let mut values = *state;
    match arch {
        Arch::X86_64 => {
            let [rax, rbx, rcx, rdx, rdi, rsi, ..] = *state;
            values[..6].copy_from_slice(&[rax, rdx, rcx, rbx, rsi, rdi]);
            values[18..].fill(0);
        }
        // `cpsr` shares its word with the kernel's flags.
        Arch::Aarch64 => values[33] &= 0xffff_ffff,
    }
    Registers { arch, values }
}

/// `syscall`, or `svc #0x80` (libsyscall/custom/SYS.h).
pub(crate) fn system_call(arch: Arch) -> &'static [u8] {
    match arch {
        Arch::X86_64 => &[0x0f, 0x05],
        Arch::Aarch64 => &[0x01, 0x10, 0x00, 0xd4],
    }
}
