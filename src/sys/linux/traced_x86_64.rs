//! The registers of a stopped x86_64 thread.

use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::process::{Address, Arch, Registers};

/// Its general registers and its thread pointer.
pub(super) fn registers(id: Pid) -> Option<(Registers, Address)> {
    let r = ptrace::getregs(id).ok()?;
    let mut values = [0; 34];
    values[..18].copy_from_slice(&[
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15, r.rip, r.eflags,
    ]);
    Some((Registers { arch: Arch::X86_64, values }, Address(r.fs_base)))
}

/// Has the kernel restart a call that our stop cut short, unless a real signal comes meanwhile.
pub(super) fn hide_interruption(id: Pid) -> Option<()> {
    /// Linux 6.1, include/linux/errno.h.
    const ERESTARTNOHAND: i64 = 514;
    let mut registers = ptrace::getregs(id).ok()?;
    let is_cut_short = registers.rax as i64 == -i64::from(libc::EINTR)
        && super::is_repeatable(registers.orig_rax as i64);
    registers.rax = -ERESTARTNOHAND as u64;
    is_cut_short.then(|| ptrace::setregs(id, registers).ok())?
}
