//! A stopped x86_64 thread.

use libc::{S_IFCHR, S_IFIFO, S_IFSOCK, user_regs_struct};

use super::{BlockedCall, FixedPath, blocked, transfer};
use crate::base::{Address, Arch, Registers};
use crate::handler::os::syscall;

/// How many buffers of a `writev` or `sendmsg` are carried on.
const MOST_BUFFERS: usize = 128;

fn raw_registers(thread: u32) -> Option<user_regs_struct> {
    // SAFETY: the struct is integers only.
    unsafe {
        let mut registers: user_regs_struct = core::mem::zeroed();
        transfer(libc::PTRACE_GETREGSET as _, thread, libc::NT_PRSTATUS, &mut registers)?;
        Some(registers)
    }
}

pub(super) fn repair(
    thread: u32,
    dir: &FixedPath,
    _seen: Option<&BlockedCall>,
    finish_call: &dyn Fn() -> Option<usize>,
) -> Option<()> {
    let old = raw_registers(thread)?;
    let mut new = repeat(old).or_else(|| finish_transfer(thread, dir, old, finish_call))?;
    // SAFETY: the struct is integers only.
    unsafe { transfer(libc::PTRACE_SETREGSET as _, thread, libc::NT_PRSTATUS, &mut new) }
}

pub(super) fn read(thread: u32) -> Option<(Registers, Address)> {
    let r = raw_registers(thread)?;
    let (mut values, in_order) = (
        [0; 34],
        [
            r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11,
            r.r12, r.r13, r.r14, r.r15, r.rip, r.eflags,
        ],
    );
    values.iter_mut().zip(in_order).for_each(|(slot, value)| *slot = value);
    Some((Registers { arch: Arch::X86_64, values }, Address(r.fs_base)))
}

/// Has the kernel restart a call that our stop failed, unless a handler runs meanwhile.
fn repeat(registers: user_regs_struct) -> Option<user_regs_struct> {
    /// Linux 6.1, include/linux/errno.h.
    const ERESTARTNOHAND: i64 = 514;
    let has_failed = registers.rax as i64 == const { -libc::EINTR as i64 };
    (has_failed && super::is_repeatable(registers.orig_rax as i64))
        .then_some(user_regs_struct { rax: const { -ERESTARTNOHAND as u64 }, ..registers })
}

/// A thread that was running may have been half way through a transfer, which our stop has cut short.
/// This sends it to `finish_call`, which transfers the rest and returns the sum.
fn finish_transfer(
    thread: u32,
    dir: &FixedPath,
    old: user_regs_struct,
    finish_call: &dyn Fn() -> Option<usize>,
) -> Option<user_regs_struct> {
    let (number, done) = (old.orig_rax as i64, Some(old.rax).filter(|&done| done as i64 > 0)?);
    let file_type = || blocked::file_type(dir, old.rdi);
    let is_stream = || matches!(file_type(), Some(S_IFIFO | S_IFSOCK | S_IFCHR));
    let rest = |size: u64| size.checked_sub(done).filter(|&rest| rest > 0);
    let mut new = user_regs_struct { rax: old.orig_rax, orig_rax: u64::MAX, ..old };
    // What `finish_call` restores, then a `msghdr`, then the buffers.
    let mut words = [0u64; 8 + 8 + 2 * MOST_BUFFERS];
    let (saved, rest_of_words) = words.split_first_chunk_mut::<8>()?;
    let (message, buffers) = rest_of_words.split_first_chunk_mut::<8>()?;
    *saved = [done, old.rdi, old.rsi, old.rdx, old.rip, old.rsp, old.r10, old.r8];
    let count = match number {
        libc::SYS_getrandom => {
            (new.rdi, new.rsi) = (old.rdi.wrapping_add(done), rest(old.rsi)?);
            0
        }
        libc::SYS_write | libc::SYS_sendto | libc::SYS_recvfrom | libc::SYS_read => {
            (new.rsi, new.rdx) = (old.rsi.wrapping_add(done), rest(old.rdx)?);
            let wants_all = match number {
                libc::SYS_recvfrom => waits_for_all(dir, old.rdi, old.r10 as i32),
                libc::SYS_read => is_endless(dir, old.rdi),
                _ => is_stream(),
            };
            wants_all.then_some(0)?
        }
        // The kernel has moved the offsets on. Into a pipe, a short count is usual.
        libc::SYS_sendfile if file_type() != Some(S_IFIFO) => {
            new.r10 = rest(old.r10)?;
            0
        }
        libc::SYS_copy_file_range => {
            new.r8 = rest(old.r8)?;
            0
        }
        libc::SYS_writev | libc::SYS_readv => {
            (if number == libc::SYS_writev { is_stream() } else { is_endless(dir, old.rdi) })
                .then_some(())?;
            new.rdx = remaining_buffers(thread, [old.rsi, old.rdx], done, buffers)?;
            new.rdx
        }
        libc::SYS_sendmsg | libc::SYS_recvmsg => {
            // A second call would lose any control message.
            let has_no_control = || peek(thread, old.rsi.wrapping_add(32)) == Some(0);
            let wants_all = || waits_for_all(dir, old.rdi, old.rdx as i32) && has_no_control();
            (number == libc::SYS_sendmsg || wants_all()).then_some(())?;
            let vector =
                [peek(thread, old.rsi.wrapping_add(16))?, peek(thread, old.rsi.wrapping_add(24))?];
            remaining_buffers(thread, vector, done, buffers)?
        }
        _ => return None,
    };
    let used = (count as usize).wrapping_mul(2).wrapping_add(8 + 8);
    // Below the red zone, as a signal's frame would be.
    let top = Address(old.rsp.wrapping_sub(128).wrapping_sub(used.wrapping_mul(8) as u64) & !15);
    let (message_at, buffers_at) = (top + 8 * 8, top + (8 + 8) * 8);
    (message[2], message[3]) = (buffers_at.0, count);
    match number {
        libc::SYS_writev | libc::SYS_readv => new.rsi = buffers_at.0,
        libc::SYS_sendmsg | libc::SYS_recvmsg => new.rsi = message_at.0,
        _ => {}
    }
    for (index, &word) in words.iter().take(used).enumerate() {
        let address = top + index.wrapping_mul(8) as u64;
        // SAFETY: it changes the other process's stack only, where nothing is kept.
        unsafe { syscall!(SYS_ptrace, libc::PTRACE_POKEDATA, thread, address.0, word) }.ok()?;
    }
    Some(user_regs_struct { rsp: top.0, rip: finish_call()? as u64, ..new })
}

/// Copies the `iovec`s that lie after `done` bytes, and returns how many. `None` if there are none.
fn remaining_buffers(
    thread: u32,
    [start, count]: [u64; 2],
    done: u64,
    to: &mut [u64],
) -> Option<u64> {
    let (mut slots, mut skip, mut kept) = (to.as_chunks_mut::<2>().0.iter_mut(), done, 0u64);
    for entry in (0..count.min(1024)).map(|index| start.wrapping_add(index.wrapping_mul(16))) {
        let (base, len) = (peek(thread, entry)?, peek(thread, entry.wrapping_add(8))?);
        if len > skip {
            let Some(slot) = slots.next() else { break };
            (*slot, kept) =
                ([base.wrapping_add(skip), len.wrapping_sub(skip)], kept.wrapping_add(1));
        }
        skip = skip.saturating_sub(len);
    }
    (kept > 0).then_some(kept)
}

fn peek(thread: u32, address: u64) -> Option<u64> {
    let mut word = 0u64;
    // SAFETY: `word` outlives the call.
    unsafe { syscall!(SYS_ptrace, libc::PTRACE_PEEKDATA, thread, address, &raw mut word) }.ok()?;
    Some(word)
}

/// A short datagram is whole, so the socket must be known to be a stream.
fn waits_for_all(dir: &FixedPath, fd: u64, flags: i32) -> bool {
    let (path, mut protocol) = (blocked::descriptor(dir, fd), [0u8; 32]);
    let (path, name) = (path.as_c_str().as_ptr(), c"system.sockprotoname".as_ptr());
    flags & (libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_DONTWAIT) == libc::MSG_WAITALL
        // SAFETY: both are C strings, and the buffer is as long as stated.
        && unsafe { syscall!(SYS_getxattr, path, name, protocol.as_mut_ptr(), 32) }.is_ok()
        && (protocol.starts_with(b"TCP") || protocol.starts_with(b"UNIX-STREAM"))
}

fn is_endless(dir: &FixedPath, fd: u64) -> bool {
    let target = crate::handler::os::read_link::<16>(blocked::descriptor(dir, fd).as_c_str());
    matches!(target.as_bytes(), b"/dev/zero" | b"/dev/random" | b"/dev/urandom")
}
