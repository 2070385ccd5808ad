//! A stopped aarch64 thread.

use super::{BlockedCall, FixedPath, transfer};
use crate::base::{Address, Arch, Registers};

/// Linux 6.1, include/uapi/linux/elf.h.
const NT_ARM_TLS: i32 = 0x401;

pub(super) fn read(thread: u32) -> Option<(Registers, Address)> {
    let (mut registers, mut pointer) = (Registers { arch: Arch::Aarch64, values: [0; 34] }, 0u64);
    // SAFETY: all are integers.
    unsafe {
        transfer(libc::PTRACE_GETREGSET as _, thread, libc::NT_PRSTATUS, &mut registers.values)?;
        transfer(libc::PTRACE_GETREGSET as _, thread, NT_ARM_TLS, &mut pointer)?;
    }
    Some((registers, Address(pointer)))
}

/// A call's result replaces its first argument here, so only one that was `seen` can be made again.
pub(super) fn repair(
    thread: u32,
    _dir: &FixedPath,
    seen: Option<&BlockedCall>,
    _finish_call: &dyn Fn() -> Option<usize>,
) -> Option<()> {
    let (call, (registers, _)) = (seen?, read(thread)?);
    let mut values = registers.values;
    let has_failed = (call.pc, call.sp) == (registers.pc(), registers.sp())
        && values[0] as i64 == const { -libc::EINTR as i64 };
    (has_failed && super::is_repeatable(call.number)).then_some(())?;
    (values[0], values[32]) = (call.arguments[0], (call.pc - 4).0);
    // SAFETY: all are integers.
    unsafe { transfer(libc::PTRACE_SETREGSET as _, thread, libc::NT_PRSTATUS, &mut values) }
}
