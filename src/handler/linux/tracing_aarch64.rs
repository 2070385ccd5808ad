//! A stopped aarch64 thread.

use super::{BlockedCall, FixedPath, transfer};
use crate::base::{Address, Arch, Registers};

/// Linux 6.1, include/uapi/linux/elf.h.
const NT_ARM_TLS: i32 = 0x401;

/// A call's result replaces its first argument here, so only one that was `seen` can be made again.
pub(super) fn read_and_repair(
    thread: u32,
    _dir: &FixedPath,
    seen: Option<&BlockedCall>,
    _finish_call: usize,
) -> Option<(Registers, Address)> {
    let (mut registers, mut pointer) = (Registers { arch: Arch::Aarch64, values: [0; 34] }, 0u64);
    let (get, set) = (libc::PTRACE_GETREGSET as _, libc::PTRACE_SETREGSET as _);
    // SAFETY: all are integers.
    unsafe {
        transfer(get, thread, libc::NT_PRSTATUS, &mut registers.values)?;
        transfer(get, thread, NT_ARM_TLS, &mut pointer)?;
        let mut values = registers.values;
        if let Some(call) = seen
            && (call.pc, call.sp) == (registers.pc(), registers.sp())
            && values[0] as i64 == const { -libc::EINTR as i64 }
            && super::is_repeatable(call.number)
        {
            (values[0], values[32]) = (call.arguments[0], (call.pc - 4).0);
            transfer(set, thread, libc::NT_PRSTATUS, &mut values);
        }
    }
    Some((registers, Address(pointer)))
}
