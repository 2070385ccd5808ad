//! Stops a thread of another process, reads it and lets it go, so that the thread cannot tell.
//!
//! `PTRACE_SEIZE` and `PTRACE_INTERRUPT` stop a thread without a signal, so the process's parent sees
//! nothing. If the tracer dies, the kernel lets the thread go.

#[cfg_attr(target_arch = "x86_64", path = "tracing_x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "tracing_aarch64.rs")]
mod cpu;

use core::time::Duration;

use super::blocked::{self, BlockedCall};
use super::kernel_files::FixedPath;
use super::os::{self, Outcome, syscall};
use crate::base::{Address, Registers};

/// A thread that has stopped for us.
#[derive(Clone, Copy)]
pub(crate) struct Stop {
    pub thread: u32,
    /// The signal that it was about to take, or 0.
    signal: i32,
}

pub(crate) fn interrupt(thread: u32) -> Outcome {
    // SAFETY: neither request takes a pointer.
    unsafe {
        syscall!(SYS_ptrace, libc::PTRACE_SEIZE, thread, 0, 0)?;
        syscall!(SYS_ptrace, libc::PTRACE_INTERRUPT, thread, 0, 0)
    }
}

/// The stop of one thread, if it has come. Asking for any takes the longer, the more threads there are.
pub(crate) fn stop_of(thread: u32) -> Outcome<Option<Stop>> {
    match os::wait_for_child(thread as i32, libc::WNOHANG)? {
        (0, _) => Err(libc::EAGAIN),
        (thread, status) => {
            let signal = if status >> 16 == 0 { libc::WSTOPSIG(status) } else { 0 };
            Ok(libc::WIFSTOPPED(status).then_some(Stop { thread: thread as u32, signal }))
        }
    }
}

/// The next thread to stop, or `Ok(None)` for one that ended instead. `SIGCHLD` must be blocked.
pub(crate) fn next_stop(patience: Duration) -> Outcome<Option<Stop>> {
    const ANY: u32 = u32::MAX;
    let give_up = os::uptime().saturating_add(patience);
    loop {
        match stop_of(ANY) {
            Err(libc::EAGAIN) => {}
            outcome => return outcome,
        }
        let left = give_up.checked_sub(os::uptime()).ok_or(libc::ETIMEDOUT)?;
        os::take_signal(os::bit(libc::SIGCHLD), left.min(Duration::from_millis(10))).ok();
    }
}

impl Stop {
    /// Returns its registers and thread pointer, and undoes what the stop did to a system call.
    ///
    /// `dir` is its directory in `/proc`, `seen` the call that it was last seen in, and `finish_call` the
    /// address of [`finish_call`](super::machine::finish_call) in its process.
    pub fn read(
        &self,
        dir: &FixedPath,
        seen: Option<&BlockedCall>,
        finish_call: usize,
    ) -> Option<(Registers, Address)> {
        self.read_and_repair(dir, seen, &|| Some(finish_call))
    }

    /// As [`Self::read`], but `finish_call` is asked for only if a transfer was cut short.
    pub fn read_and_repair(
        &self,
        dir: &FixedPath,
        seen: Option<&BlockedCall>,
        finish_call: &dyn Fn() -> Option<usize>,
    ) -> Option<(Registers, Address)> {
        let read = self.registers()?;
        cpu::repair(self.thread, dir, seen, finish_call);
        Some(read)
    }

    pub fn registers(&self) -> Option<(Registers, Address)> {
        cpu::read(self.thread)
    }

    /// The stop of an interrupted thread, once it has come. Unlike [`next_stop`] it waits for nothing.
    #[cfg(feature = "cli")]
    pub fn of(thread: u32) -> Option<Self> {
        // The signal's number, an error number and the code lead the 128 bytes of `siginfo_t`.
        let mut info = [0i32; 32];
        // SAFETY: `info` outlives the call.
        unsafe { syscall!(SYS_ptrace, libc::PTRACE_GETSIGINFO, thread, 0, &raw mut info) }.ok()?;
        let is_event = info[2] >> 8 == libc::PTRACE_EVENT_STOP;
        Some(Self { thread, signal: if is_event { 0 } else { info[0] } })
    }

    pub fn release(&self) {
        // SAFETY: it takes no pointer.
        unsafe { syscall!(SYS_ptrace, libc::PTRACE_DETACH, self.thread, 0, self.signal) }.ok();
    }
}

/// Reads or writes one set of a stopped thread's registers.
///
/// # Safety
/// `T` is integers only.
unsafe fn transfer<T>(request: u32, thread: u32, set: i32, value: &mut T) -> Option<()> {
    let mut buffer =
        libc::iovec { iov_base: core::ptr::from_mut(value).cast(), iov_len: size_of::<T>() };
    // SAFETY: the kernel keeps to the buffer.
    unsafe { syscall!(SYS_ptrace, request, thread, set, &raw mut buffer) }.ok().map(drop)
}

/// The calls that answer EINTR after a mere stop, and are safe to make again (signal(7)).
fn is_repeatable(number: i64) -> bool {
    use libc::*;
    let waits =
        [SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop, SYS_io_getevents];
    let reads =
        [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_accept, SYS_accept4];
    let writes = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_connect];
    let others = [SYS_splice, SYS_io_uring_enter];
    [&waits[..], &reads, &writes, &others].iter().any(|calls| calls.contains(&number))
        || blocked::is_epoll_wait(number)
}
