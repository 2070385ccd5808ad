//! The registers of a stopped aarch64 thread.

use nix::unistd::Pid;

use crate::handler::os::syscall;
use crate::process::{Address, Arch, Registers};

// From Linux 6.1, include/uapi/linux/elf.h.
const NT_PRSTATUS: usize = 1;
const NT_ARM_TLS: usize = 0x401;

fn transfer<const N: usize>(
    request: u32,
    id: Pid,
    set: usize,
    mut words: [u64; N],
) -> Option<[u64; N]> {
    let mut buffer =
        libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(&words) };
    syscall!(SYS_ptrace, request, id.as_raw(), set, &raw mut buffer).ok().map(|_| words)
}

/// Its general registers and its thread pointer.
pub(super) fn registers(id: Pid) -> Option<(Registers, Address)> {
    let values = transfer(libc::PTRACE_GETREGSET as _, id, NT_PRSTATUS, [0; 34])?;
    let [pointer] = transfer(libc::PTRACE_GETREGSET as _, id, NT_ARM_TLS, [0])?;
    Some((Registers { arch: Arch::Aarch64, values }, Address(pointer)))
}

/// Has the thread repeat a call that our stop cut short. The result has replaced the first argument in
/// `x0`, but `/proc` still shows it.
pub(super) fn hide_interruption(id: Pid) -> Option<()> {
    let mut values = transfer(libc::PTRACE_GETREGSET as _, id, NT_PRSTATUS, [0; 34])?;
    let is_cut_short =
        values[0] as i64 == -i64::from(libc::EINTR) && super::is_repeatable(values[8] as i64);
    let dir = is_cut_short.then(|| format!("/proc/{id}"))?;
    let call = super::super::proc_files::blocked_call(dir.as_ref())?;
    (values[0], values[32]) = (call.arguments[0], values[32] - 4);
    transfer(libc::PTRACE_SETREGSET as _, id, NT_PRSTATUS, values).map(drop)
}
