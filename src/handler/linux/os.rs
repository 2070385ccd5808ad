//! System calls, made directly. They leave `errno` alone, which the supervisor shares with the
//! crashed thread, and no host can have interposed them.

use std::ffi::CStr;
use std::time::Duration;

use super::{Launcher, machine};
use crate::handler::incident::{Incident, Landmarks};
pub(crate) use crate::handler::posix::*;
use crate::handler::text::Text;
use crate::process::Address;

pub(crate) const MINIDUMP_PLATFORM: u32 = 0x8201;
/// A signed return address has its signature above these.
pub(crate) const ADDRESS_BITS: u32 = 48;
/// Whether a signal's frame can be taken from the alternate stack to the thread's own.
pub(crate) const CAN_MOVE_SIGNAL_FRAMES: bool = true;

/// Makes a system call. Its arguments are integers, or pointers that are valid for that call.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::handler::os::call(libc::$name, &[$($argument as usize),*])
    };
}
pub(crate) use syscall;

/// Use [`syscall`].
#[inline]
pub(crate) fn call(number: libc::c_long, given: &[usize]) -> Outcome {
    let mut arguments = [0; 6];
    arguments.iter_mut().zip(given).for_each(|(slot, &argument)| *slot = argument);
    // SAFETY: the callers, all in this crate, pass what the kernel documents for `number`.
    match unsafe { machine::syscall(number, arguments) } {
        error @ -4095..0 => Err(error.wrapping_neg() as i32),
        value => Ok(value as usize),
    }
}

pub(crate) fn process_id() -> u32 {
    syscall!(SYS_getpid).unwrap_or(0) as u32
}

pub(crate) fn thread_id() -> u64 {
    syscall!(SYS_gettid).unwrap_or(0) as u64
}

pub(crate) fn user_id() -> u32 {
    syscall!(SYS_geteuid).unwrap_or(0) as u32
}

pub(crate) fn thread_name() -> Text<65> {
    let mut name = [0u8; 17];
    syscall!(SYS_prctl, libc::PR_GET_NAME, name.as_mut_ptr()).ok();
    Text::of(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes())
}

pub(crate) fn errno() -> i32 {
    // SAFETY: the C library returns this thread's `errno`.
    unsafe { *libc::__errno_location() }
}

pub(crate) fn set_errno(value: i32) {
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = value }
}

pub(crate) fn exit(status: i32) -> ! {
    loop {
        syscall!(SYS_exit_group, status).ok();
    }
}

pub(crate) fn sleep(duration: Duration) {
    let duration = timespec(duration);
    syscall!(SYS_nanosleep, &raw const duration, 0).ok();
}

pub(crate) fn read_link<const N: usize>(path: &CStr) -> Text<N> {
    let mut target = Text::EMPTY;
    target.fill(N, |room| {
        syscall!(SYS_readlinkat, libc::AT_FDCWD, path.as_ptr(), room.as_mut_ptr(), room.len())
            .unwrap_or(0)
    });
    target
}

/// The calling thread's directory. `/proc` may number threads differently from our namespace, and
/// the process's own directory is hollow once its first thread has ended.
pub(crate) fn proc_dir() -> Text<32> {
    let link = read_link::<64>(c"/proc/thread-self");
    let mut dir = Text::EMPTY;
    if let Some(thread) =
        link.as_bytes().rsplit(|&byte| byte == b'/').next().filter(|id| !id.is_empty())
    {
        dir.push(b"/proc/");
        dir.push(thread);
    }
    dir
}

/// An open descriptor.
pub(crate) struct File(pub i32);

impl File {
    pub fn open(dir: i32, path: &CStr, flags: i32) -> Outcome<Self> {
        syscall!(SYS_openat, dir, path.as_ptr(), flags | libc::O_CLOEXEC, 0o600)
            .map(|fd| Self(fd as i32))
    }

    pub fn read(&self, room: &mut [u8]) -> Outcome {
        syscall!(SYS_read, self.0, room.as_mut_ptr(), room.len())
    }

    pub fn write_all(&self, mut bytes: &[u8]) -> Outcome<()> {
        while !bytes.is_empty() {
            match syscall!(SYS_write, self.0, bytes.as_ptr(), bytes.len())? {
                0 => return Err(libc::ENOSPC),
                count => bytes = bytes.get(count..).unwrap_or_default(),
            }
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        syscall!(SYS_close, self.0).ok();
    }
}

/// Of `path` in `dir`, or of `dir` itself when `path` is empty. A final symlink is not followed.
pub(crate) fn status(dir: i32, path: &CStr) -> Outcome<libc::stat> {
    // SAFETY: the struct is integers only.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    let flags = libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW;
    syscall!(SYS_newfstatat, dir, path.as_ptr(), &raw mut status, flags).map(|_| status)
}

/// Writes to a standard error that may be closed, broken or full, waiting a second at most.
pub(crate) fn announce(fd: i32, text: &[u8]) {
    let mut patience = timespec(Duration::from_secs(1));
    // A pipe that polls as writable takes this much without blocking.
    for piece in text.chunks(libc::PIPE_BUF) {
        let mut poll = libc::pollfd { fd, events: libc::POLLOUT, revents: 0 };
        // The kernel refuses to poll more descriptors than `RLIMIT_NOFILE`, even when that is 0.
        let ready = syscall!(SYS_ppoll, &raw mut poll, 1, &raw mut patience, 0, 8);
        let writable = ready.is_err() || poll.revents == libc::POLLOUT;
        if !writable || syscall!(SYS_write, fd, piece.as_ptr(), piece.len()).is_err() {
            return;
        }
    }
}

pub(crate) fn limit(resource: u32) -> [u64; 2] {
    let mut limit = [u64::MAX; 2];
    syscall!(SYS_prlimit64, 0, resource, 0, limit.as_mut_ptr()).ok();
    limit
}

pub(crate) fn set_limit(resource: u32, limit: [u64; 2]) {
    syscall!(SYS_prlimit64, 0, resource, limit.as_ptr(), 0).ok();
}

/// Lifts a soft limit to the hard one.
pub(crate) fn lift_limit(resource: u32) {
    let [_, hard] = limit(resource);
    set_limit(resource, [hard, hard]);
}

/// In a dying process that has run out of descriptors, frees a few for this thread.
pub(crate) fn make_room_for_files(launcher: &Launcher) {
    const NOFILE: u32 = libc::RLIMIT_NOFILE as _;
    let has_room = || {
        [(); 3].map(|()| File::open(libc::AT_FDCWD, c"/", libc::O_PATH)).iter().all(Result::is_ok)
    };
    lift_limit(libc::RLIMIT_FSIZE as _);
    if has_room() {
        return;
    }
    lift_limit(NOFILE);
    // Closing happens in a private copy of the table, so the other threads keep their files.
    let is_private = syscall!(SYS_close_range, u32::MAX, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
        .is_ok()
        || syscall!(SYS_unshare, libc::CLONE_FILES).is_ok();
    let spare = [0, 1].into_iter().chain(3..16).filter(|&fd| is_private && fd != launcher.library);
    spare.take_while(|_| !has_room()).for_each(|fd| drop(File(fd)));
}

/// The C library's set starts with the kernel's 64 bits.
pub(crate) fn bits_of(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is longer than that.
    unsafe { std::ptr::from_ref(set).cast::<u64>().read() }
}

pub(crate) fn set_of(bits: u64) -> libc::sigset_t {
    // SAFETY: zeros are an empty set, which is longer than `bits`.
    unsafe {
        let mut set = std::mem::zeroed::<libc::sigset_t>();
        (&raw mut set).cast::<u64>().write(bits);
        set
    }
}

/// Changes this thread's mask, and returns the old one.
pub(crate) fn mask_signals(how: i32, set: u64) -> u64 {
    let mut old = 0u64;
    syscall!(SYS_rt_sigprocmask, how, &raw const set, &raw mut old, 8).ok();
    old
}

pub(crate) fn pending_signals() -> u64 {
    let mut set = 0u64;
    syscall!(SYS_rt_sigpending, &raw mut set, 8).ok();
    set
}

/// Restores the mask, after discarding the signals that our own writes raised.
pub(crate) fn release_signals(Held(mask, pending): Held) {
    let ours = (bit(libc::SIGPIPE) | bit(libc::SIGXFSZ)) & !pending;
    let now = timespec(Duration::ZERO);
    while pending_signals() & ours != 0
        && syscall!(SYS_rt_sigtimedwait, &raw const ours, 0, &raw const now, 8).is_ok()
    {}
    mask_signals(libc::SIG_SETMASK, mask);
}

pub(crate) fn signal_stack() -> libc::stack_t {
    let mut current = NO_SIGNAL_STACK;
    syscall!(SYS_sigaltstack, 0, &raw mut current).ok();
    current
}

pub(crate) fn swap_signal_stack(memory: &mut [u8]) -> libc::stack_t {
    let earlier = signal_stack();
    restore_signal_stack(&libc::stack_t {
        ss_sp: memory.as_mut_ptr().cast(),
        ss_flags: 0,
        ss_size: memory.len(),
    });
    earlier
}

pub(crate) fn restore_signal_stack(stack: &libc::stack_t) {
    syscall!(SYS_sigaltstack, std::ptr::from_ref(stack), 0).ok();
}

/// Private zero pages that count against no commit limit until they are touched.
pub(crate) fn map_pages(size: usize) -> Outcome {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
    syscall!(SYS_mmap, 0, size, libc::PROT_READ | libc::PROT_WRITE, flags, -1i32, 0)
}

pub(crate) fn unmap_pages(start: usize, size: usize) {
    syscall!(SYS_munmap, start, size).ok();
}

/// Makes every access to these pages fault.
pub(crate) fn guard_pages(start: usize, size: usize) {
    /// Linux 6.13, include/uapi/asm-generic/mman-common.h. Unlike `mprotect`, it spends no mapping.
    const MADV_GUARD_INSTALL: i32 = 102;
    syscall!(SYS_madvise, start, size, MADV_GUARD_INSTALL)
        .or_else(|_| syscall!(SYS_mprotect, start, size, libc::PROT_NONE))
        .ok();
}

pub(crate) fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> Outcome {
    syscall!(SYS_sigaltstack, new, old)
}

/// Restores a signal's default action, behind the C library's back, and says whether it could.
pub(crate) fn set_default_action(signal: i32) -> bool {
    let default = [0u64; 4];
    syscall!(SYS_rt_sigaction, signal, default.as_ptr(), 0, 8).is_ok()
}

/// Raises `SIGVTALRM` after this much CPU time, or never if it is zero.
pub(crate) fn set_cpu_timer(time: Duration) {
    let timer = [0, 0, time.as_secs(), time.subsec_micros().into()];
    syscall!(SYS_setitimer, libc::ITIMER_VIRTUAL, timer.as_ptr(), 0).ok();
}

/// The outer end of the reporting thread's stack.
pub(crate) fn top_of_stack(incident: &Incident, landmarks: &Landmarks) -> Address {
    // A thread's control block sits just above its stack.
    let is_main = incident.thread == u64::from(incident.pid);
    if is_main { landmarks.startup_strings.0 } else { incident.thread_pointer }
}

/// The exception stream's code and flags. A report without a signal is a requested dump.
pub(crate) fn exception_code(incident: &Incident) -> (u32, u32) {
    match incident.fault.signal {
        0 => (u32::MAX, 0),
        signal => (signal as u32, incident.fault.code as u32),
    }
}

/// A module's CodeView record in a minidump.
pub(crate) fn code_view(build_id: &[u8], _path: &[u8]) -> Text<128> {
    let mut record = Text::of(b"LEpB");
    record.push(build_id);
    record
}
