//! What a thread is doing, learned without waking it, and whether waking it would change anything.

use super::kernel_files::{FixedPath, words};
use super::os;
use crate::base::{Address, Arch, Registers};
use crate::handler::cpu;

/// A system call that a thread was seen to be blocked in. The number is -1 in a page fault.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockedCall {
    pub number: i64,
    pub arguments: [u64; 6],
    pub sp: Address,
    pub pc: Address,
}

#[derive(Clone, Copy)]
pub(crate) enum Activity {
    Running,
    Blocked(BlockedCall),
    /// The thread has ended, or we may not ask.
    Unknown,
}

/// How a call that a signal handler has cut short is carried on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resume {
    /// Make it again: it has no timeout, or the kernel has written back what is left.
    Repeat,
    /// The kernel remembers what is left until the handler returns, so finish it inside.
    Continue,
}

impl Activity {
    /// `dir` is the thread's directory in `/proc`.
    pub fn of(dir: &FixedPath) -> Self {
        let mut buffer = [0; 256];
        match dir.with("/syscall").read(&mut buffer) {
            Some(b"running\n") => Self::Running,
            text => text.and_then(BlockedCall::parse).map_or(Self::Unknown, Self::Blocked),
        }
    }
}

impl BlockedCall {
    fn parse(text: &[u8]) -> Option<Self> {
        let mut words = words(text).map(|word| str::from_utf8(word).ok());
        let mut call = Self { number: words.next()??.parse().ok()?, ..Self::default() };
        let mut next = || u64::from_str_radix(words.next()??.strip_prefix("0x")?, 16).ok();
        for argument in call.arguments.iter_mut().filter(|_| call.number >= 0) {
            *argument = next()?;
        }
        (call.sp, call.pc) = (Address(next()?), Address(next()?));
        // A thread that has ended has zeros.
        (call.pc.0 != 0).then_some(call)
    }

    /// Those that `/proc` tells: pc, sp and the first three arguments. The others are zero.
    pub fn registers(&self) -> Registers {
        let mut registers = Registers::at(cpu::ARCH, self.pc, self.sp);
        let ([first, second, third, ..], values) = (self.arguments, &mut registers.values);
        match cpu::ARCH {
            Arch::X86_64 => (values[5], values[4], values[1]) = (first, second, third),
            Arch::Aarch64 => (values[0], values[1], values[2]) = (first, second, third),
        }
        registers
    }

    /// `None` unless the call can go on as if no handler had run. `dir` is the thread's in `/proc`.
    pub fn way_to_resume(&self, dir: &FixedPath) -> Option<Resume> {
        let [first, _, _, fourth, ..] = self.arguments;
        let is_exact = match self.number {
            // A socket's or a terminal's timeout would start over, and a read may be half done.
            libc::SYS_read | libc::SYS_readv => {
                matches!(file_type(dir, first), Some(0 | libc::S_IFIFO))
            }
            number if is_epoll_wait(number) => (fourth as i32) < 0,
            _ => true,
        };
        self.usual_way_to_resume().filter(|_| is_exact)
    }

    #[allow(non_upper_case_globals, reason = "the kernel's names")]
    pub(super) fn usual_way_to_resume(&self) -> Option<Resume> {
        use libc::*;
        let [_, second, _, fourth, ..] = self.arguments;
        let is_relative_wait = second as i32 & 127 == FUTEX_WAIT && fourth != 0;
        match self.number {
            SYS_futex if is_relative_wait => Some(Resume::Continue),
            SYS_clock_nanosleep if second as i32 & TIMER_ABSTIME != 0 => Some(Resume::Repeat),
            SYS_clock_nanosleep | SYS_nanosleep | SYS_restart_syscall => Some(Resume::Continue),
            #[cfg(target_arch = "x86_64")]
            SYS_poll => Some(Resume::Continue),
            #[cfg(target_arch = "x86_64")]
            SYS_select | SYS_pause => Some(Resume::Repeat),
            SYS_futex | SYS_ppoll | SYS_pselect6 | SYS_rt_sigsuspend | SYS_read | SYS_readv
            | SYS_wait4 | SYS_waitid | SYS_flock | SYS_sched_yield | SYS_mmap | SYS_munmap
            | SYS_mprotect | SYS_madvise | SYS_brk | -1 => Some(Resume::Repeat),
            number => is_epoll_wait(number).then_some(Resume::Repeat),
        }
    }

    /// Whether the thread can be stopped for a while, and its call still end as and when it would have.
    pub fn outlasts_a_stop(&self, dir: &FixedPath) -> bool {
        let [_, _, third, _, fifth, _] = self.arguments;
        // These count down what is left, and the time stopped would not be counted.
        let timeout = match self.number {
            libc::SYS_ppoll => third,
            libc::SYS_pselect6 => fifth,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => fifth,
            _ => 0,
        };
        timeout == 0 && self.way_to_resume(dir).is_some()
    }
}

pub(crate) fn is_epoll_wait(number: i64) -> bool {
    #[cfg(target_arch = "x86_64")]
    if number == libc::SYS_epoll_wait {
        return true;
    }
    number == libc::SYS_epoll_pwait
}

pub(super) fn descriptor(dir: &FixedPath, fd: u64) -> FixedPath {
    dir.with("/fd/").with_number(fd as u32)
}

/// It is 0 for an eventfd and its like. No file system is asked, since one may hang.
pub(super) fn file_type(dir: &FixedPath, fd: u64) -> Option<libc::mode_t> {
    match os::read_link::<16>(descriptor(dir, fd).as_c_str()).as_bytes() {
        [] => None,
        target if target.starts_with(b"pipe:") => Some(libc::S_IFIFO),
        target if target.starts_with(b"socket:") => Some(libc::S_IFSOCK),
        target if target.starts_with(b"anon_inode:") => Some(0),
        target => {
            let devices: [&[u8]; 5] =
                [b"/dev/pts/", b"/dev/tty", b"/dev/zero", b"/dev/random", b"/dev/urandom"];
            let is_device = devices.iter().any(|device| target.starts_with(device));
            Some(if is_device { libc::S_IFCHR } else { libc::S_IFREG })
        }
    }
}
