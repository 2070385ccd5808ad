//! Whether a thread is waiting in the kernel, and with which arguments, from its registers.
//!
//! The call's number is not used. A signal's frame lacks it on x86_64, and after any stop that of a
//! timed wait reads as `restart_syscall`.

use crate::process::{Arch, Memory, Registers};

/// The first three arguments of the call, or zeros where the source has only pc and sp.
pub(super) fn arguments(registers: &Registers, memory: &dyn Memory) -> Option<[u64; 3]> {
    const SVC: u32 = 0xd400_0001;
    let pc = registers.pc();
    // Where `/proc` gave the registers of a sleeping thread, the flags and the link register are zero.
    match (registers.arch, registers.values) {
        (Arch::X86_64, [rax, rdx, rcx, _, rsi, rdi, ..]) => {
            let is_asleep = registers.values[17] == 0;
            // `syscall` leaves its return address in rcx. To restart a call, the kernel steps back over it.
            let is_in_call = rcx == (pc + 2).0 || (rcx == pc.0 && is_unfinished(rax));
            (is_asleep || is_in_call).then_some([rdi, rsi, rdx])
        }
        (Arch::Aarch64, [x0, x1, x2, ..]) => {
            let is_svc = |at| memory.read_u32(at) == Some(SVC);
            let is_in_call = is_svc(pc) || (is_svc(pc - 4) && is_unfinished(x0));
            (registers.lr().0 == 0 || is_in_call).then_some([x0, x1, x2])
        }
    }
}

/// `EINTR`, the `ENOSYS` that a call starts with, and the `ERESTART` codes of include/linux/errno.h (Linux 6.1).
fn is_unfinished(result: u64) -> bool {
    matches!(result.wrapping_neg(), 4 | 38 | 512..=516)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::{Address, Regions};

    #[test]
    fn a_call_that_has_returned_is_not_a_wait() {
        let code =
            Regions::of(Address(0x1000), [0xd400_0001_u32, 0].map(u32::to_le_bytes).concat());
        let waits = |arch, pc, known: &[(usize, i64)]| {
            let mut registers = Registers::at(arch, Address(pc), Address(0x8000));
            known.iter().for_each(|&(index, value)| registers.values[index] = value as u64);
            arguments(&registers, &code).is_some()
        };
        let x86 = |rax, rcx| waits(Arch::X86_64, 0x1002, &[(0, rax), (2, rcx), (17, 0x246)]);
        assert!(x86(-512, 0x1002) && x86(-4, 0x1002) && x86(202, 0x1004));
        assert!(!x86(0, 0x1002) && !x86(-4, 7));
        let arm = |pc, x0| waits(Arch::Aarch64, pc, &[(0, x0), (30, 0x2000)]);
        assert!(arm(0x1000, 5) && arm(0x1004, -4) && !arm(0x1004, 0));
        assert!(waits(Arch::X86_64, 0x1002, &[]) && waits(Arch::Aarch64, 0x1004, &[]));
    }
}
