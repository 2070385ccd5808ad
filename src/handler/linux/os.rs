//! System calls, made directly. They leave `errno` alone, which the supervisor shares with the
//! crashed thread, and no host can have interposed them.

use core::ffi::CStr;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use super::{machine, seccomp};
use crate::base::Address;
use crate::base::text::Text;
use crate::handler::incident::{Incident, Landmarks};
pub(crate) use crate::handler::posix::*;

pub(crate) const MINIDUMP_PLATFORM: u32 = 0x8201;
/// A signed return address has its signature above these.
pub(crate) const ADDRESS_BITS: u32 = 48;
/// Whether a signal's frame can be taken from the alternate stack to the thread's own.
pub(crate) const CAN_MOVE_SIGNAL_FRAMES: bool = true;

/// Makes a system call by its name. It is `unsafe`, as [`call`] is.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::handler::os::call(libc::$name, &[$($argument as usize),*])
    };
}
pub(crate) use syscall;

/// Makes a call that both systems have, given its name here and its name on macOS.
macro_rules! either {
    ($name:ident, $macos:ident $($arguments:tt)*) => { $crate::handler::os::syscall!($name $($arguments)*) };
}
pub(crate) use either;
pub(crate) use libc::__errno_location as errno_location;

/// A call that the host's seccomp filter would punish is not made, and fails with `ENOSYS`.
///
/// # Safety
/// The arguments are what the kernel documents for `number`, and its effect breaks nothing in use.
#[inline(never)]
pub(crate) unsafe fn call(number: libc::c_long, given: &[usize]) -> Outcome {
    let mut arguments = [0; 6];
    arguments.iter_mut().zip(given).for_each(|(slot, &argument)| *slot = argument);
    if !seccomp::allows(number, &arguments) {
        return Err(libc::ENOSYS);
    }
    // SAFETY: the caller vouches for the call.
    match unsafe { machine::syscall(number, arguments) } {
        error @ -4095..0 => Err(error.wrapping_neg() as i32),
        value => Ok(value as usize),
    }
}

#[inline(never)]
pub(crate) fn thread_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { syscall!(SYS_gettid) }.unwrap_or(0) as u64
}

pub(crate) fn thread_name() -> Text<65> {
    let mut name = [0u8; 17];
    // SAFETY: the kernel writes 16 bytes at most.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_NAME, name.as_mut_ptr()) }.ok();
    Text::of(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes())
}

pub(crate) fn set_thread_name(name: &CStr) {
    // SAFETY: the name is a C string.
    unsafe { syscall!(SYS_prctl, libc::PR_SET_NAME, name.as_ptr()) }.ok();
}

/// Whether this thread is under a seccomp filter, as far as it may ask.
pub(crate) fn has_seccomp_filter() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_SECCOMP) != Ok(0) }
}

/// A value of the auxiliary vector, or 0.
pub(crate) fn auxiliary(key: libc::c_ulong) -> Address {
    // SAFETY: it only reads what the kernel left for the process.
    Address(unsafe { libc::getauxval(key) })
}

pub(crate) fn page_size() -> u64 {
    auxiliary(libc::AT_PAGESZ).0
}

/// The start of the page that holds `address`.
pub(crate) fn page_of(address: u64) -> u64 {
    address & page_size().wrapping_neg()
}

pub(crate) fn exit(status: i32) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        unsafe { machine::syscall(libc::SYS_exit_group, [status as usize, 0, 0, 0, 0, 0]) };
    }
}

#[inline(never)]
pub(crate) fn sleep(duration: Duration) {
    let duration = timespec(duration);
    // SAFETY: `duration` outlives the call.
    unsafe { syscall!(SYS_nanosleep, &raw const duration, 0) }.ok();
}

/// Sleeps once, unless `word` has stopped being `value`.
#[inline(never)]
pub(crate) fn wait_on(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = timespec(timeout);
    // SAFETY: both outlive the call.
    unsafe { syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const timeout) }.ok();
}

/// Whether `word` stopped being `value` before the [`uptime`] reached `deadline`.
#[inline(never)]
pub(crate) fn wait_while(word: &AtomicU32, value: u32, deadline: Duration) -> bool {
    while word.load(core::sync::atomic::Ordering::SeqCst) == value {
        let Some(left) = deadline.checked_sub(uptime()) else { return false };
        wait_on(word, value, left);
    }
    true
}

/// Stores `value`, and wakes all who wait on `word`.
#[inline(never)]
pub(crate) fn store_and_wake(word: &AtomicU32, value: u32) {
    word.store(value, core::sync::atomic::Ordering::SeqCst);
    // SAFETY: the word outlives the call.
    unsafe { syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) }.ok();
}

#[inline(never)]
pub(crate) fn read_link<const N: usize>(path: &CStr) -> Text<N> {
    let mut target = Text::EMPTY;
    // SAFETY: the path is a C string, and `room` is as long as stated.
    target.fill(N, |room| unsafe {
        syscall!(SYS_readlinkat, libc::AT_FDCWD, path.as_ptr(), room.as_mut_ptr(), room.len())
            .unwrap_or(0)
    });
    target
}

/// The length of the working directory's path, which is put in `room`; or 0.
pub(crate) fn working_directory(room: &mut [u8]) -> usize {
    // SAFETY: `room` is as long as stated.
    unsafe { syscall!(SYS_getcwd, room.as_mut_ptr(), room.len()) }.unwrap_or(0).saturating_sub(1)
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

impl File {
    #[inline(never)]
    pub fn read_at(&self, room: &mut [u8], offset: u64) -> Outcome {
        // SAFETY: `room` is as long as stated.
        unsafe { syscall!(SYS_pread64, self.0, room.as_mut_ptr(), room.len(), offset) }
    }

    /// Takes an exclusive `flock`, which ends when the file is closed.
    pub fn try_lock(&self) -> Outcome {
        // SAFETY: it takes no pointer.
        unsafe { syscall!(SYS_flock, self.0, libc::LOCK_EX | libc::LOCK_NB) }
    }
}

/// Fills `room` with a directory's next `dirent`s.
pub(crate) fn read_entries(dir: &File, room: &mut [u8]) -> Outcome {
    // SAFETY: `room` is as long as stated.
    unsafe { syscall!(SYS_getdents64, dir.0, room.as_mut_ptr(), room.len()) }
}

/// Of `path` in `dir`, or of `dir` itself when `path` is empty. A final symlink is not followed.
#[inline(never)]
pub(crate) fn status(dir: i32, path: &CStr) -> Outcome<libc::stat> {
    let flags = libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW;
    // SAFETY: the struct is integers only, and outlives the call.
    unsafe {
        let mut status: libc::stat = core::mem::zeroed();
        syscall!(SYS_newfstatat, dir, path.as_ptr(), &raw mut status, flags).map(|_| status)
    }
}

pub(crate) fn open_flags(fd: i32) -> Outcome {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_GETFL) }
}

/// Whether `fd` has one of `events`, before `timeout` has passed. `timeout` becomes what is left.
#[inline(never)]
pub(crate) fn poll(fd: i32, events: i16, timeout: &mut libc::timespec) -> Outcome<i16> {
    let mut poll = libc::pollfd { fd, events, revents: 0 };
    // SAFETY: both outlive the call.
    unsafe { syscall!(SYS_ppoll, &raw mut poll, 1, &raw mut *timeout, 0, 8) }.map(|_| poll.revents)
}

/// Writes to a standard error that may be closed, broken or full, waiting a second at most.
#[inline(never)]
pub(crate) fn announce(fd: i32, text: &[u8]) {
    let (mut patience, file) =
        (timespec(Duration::from_secs(1)), core::mem::ManuallyDrop::new(File(fd)));
    // A pipe that polls as writable takes this much without blocking.
    for piece in text.chunks(libc::PIPE_BUF) {
        // The kernel refuses to poll more descriptors than `RLIMIT_NOFILE`, even when that is 0.
        let events = poll(fd, libc::POLLOUT, &mut patience).unwrap_or(libc::POLLOUT);
        if events != libc::POLLOUT || file.write_all(piece).is_err() {
            return;
        }
    }
}

#[inline(never)]
pub(crate) fn limit(resource: u32) -> [u64; 2] {
    let mut limit = [u64::MAX; 2];
    // SAFETY: the array is a `rlimit64`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, 0, limit.as_mut_ptr()) }.ok();
    limit
}

#[inline(never)]
pub(crate) fn set_limit(resource: u32, limit: [u64; 2]) {
    // SAFETY: the array is a `rlimit64`.
    unsafe { syscall!(SYS_prlimit64, 0, resource, limit.as_ptr(), 0) }.ok();
}

/// Lifts a soft limit to the hard one.
#[inline(never)]
pub(crate) fn lift_limit(resource: u32) {
    let [_, hard] = limit(resource);
    set_limit(resource, [hard, hard]);
}

/// Gives this thread a copy of the descriptor table, so that no other sees what it opens or closes.
pub(crate) fn unshare_descriptors() -> bool {
    // SAFETY: neither call takes a pointer, and the range holds no descriptor.
    unsafe {
        syscall!(SYS_unshare, libc::CLONE_FILES).is_ok()
            || syscall!(SYS_close_range, u32::MAX, u32::MAX, libc::CLOSE_RANGE_UNSHARE).is_ok()
    }
}

/// In a dying process that has run out of descriptors, frees a few for this thread.
pub(crate) fn make_room_for_files() {
    let has_room = || {
        [(); 3].map(|()| File::open(libc::AT_FDCWD, c"/", libc::O_PATH)).iter().all(Result::is_ok)
    };
    lift_limit(libc::RLIMIT_FSIZE as _);
    if has_room() {
        return;
    }
    lift_limit(libc::RLIMIT_NOFILE as _);
    if !has_room() && unshare_descriptors() {
        [0, 1].into_iter().chain(3..16).take_while(|_| !has_room()).for_each(|fd| drop(File(fd)));
    }
}

/// The C library's set starts with the kernel's 64 bits.
pub(crate) fn bits_of(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is longer than that.
    unsafe { core::ptr::from_ref(set).cast::<u64>().read() }
}

#[inline(never)]
pub(crate) fn set_of(bits: u64) -> libc::sigset_t {
    // SAFETY: zeros are an empty set, which is longer than `bits`.
    unsafe {
        let mut set = core::mem::zeroed::<libc::sigset_t>();
        (&raw mut set).cast::<u64>().write(bits);
        set
    }
}

/// Changes this thread's mask, and returns the old one.
#[inline(never)]
pub(crate) fn mask_signals(how: i32, set: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets outlive the call.
    unsafe { syscall!(SYS_rt_sigprocmask, how, &raw const set, &raw mut old, 8) }.ok();
    old
}

#[inline(never)]
pub(crate) fn pending_signals() -> u64 {
    let mut set = 0u64;
    // SAFETY: the set outlives the call.
    unsafe { syscall!(SYS_rt_sigpending, &raw mut set, 8) }.ok();
    set
}

/// Takes one of these signals, which are blocked, if it comes within `timeout`.
#[inline(never)]
pub(crate) fn take_signal(set: u64, timeout: Duration) -> Outcome {
    let timeout = timespec(timeout);
    // SAFETY: both outlive the call.
    unsafe { syscall!(SYS_rt_sigtimedwait, &raw const set, 0, &raw const timeout, 8) }
}

/// Restores the mask, after discarding the signals that our own writes raised.
#[inline(never)]
pub(crate) fn release_signals(Held(mask, pending): Held) {
    let ours = (bit(libc::SIGPIPE) | bit(libc::SIGXFSZ)) & !pending;
    while pending_signals() & ours != 0 && take_signal(ours, Duration::ZERO).is_ok() {}
    mask_signals(libc::SIG_SETMASK, mask);
}

/// Signal 0 only asks whether the thread is there.
#[inline(never)]
pub(crate) fn signal_thread(process: u32, thread: u64, signal: i32) -> Outcome {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_tgkill, process, thread, signal) }
}

pub(crate) fn kill(process: i32) {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_kill, process, libc::SIGKILL) }.ok();
}

/// Sends a thread of this process the signal that `info` describes.
pub(crate) fn queue_signal(thread: u64, info: &libc::siginfo_t) -> Outcome {
    // SAFETY: `info` outlives the call.
    unsafe {
        syscall!(SYS_rt_tgsigqueueinfo, process_id(), thread, info.si_signo, &raw const *info)
    }
}

/// A child or traced thread that has changed state, and its status. The id is 0 if none has.
#[inline(never)]
pub(crate) fn wait_for_child(id: i32, flags: i32) -> Outcome<(i32, i32)> {
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call.
        match unsafe { syscall!(SYS_wait4, id, &raw mut status, flags | libc::__WALL, 0) } {
            Err(libc::EINTR) => {}
            outcome => return outcome.map(|id| (id as i32, status)),
        }
    }
}

/// # Safety
/// `memory` outlives its use as this thread's alternate stack.
pub(crate) unsafe fn swap_signal_stack(memory: &mut [u8]) -> libc::stack_t {
    let new =
        libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags: 0, ss_size: memory.len() };
    let earlier = signal_stack();
    // SAFETY: the caller vouches for the memory.
    unsafe { sigaltstack(&new, core::ptr::null_mut()) }.ok();
    earlier
}

/// # Safety
/// That of `sigaltstack`.
#[inline(never)]
pub(crate) unsafe fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> Outcome {
    // SAFETY: the caller vouches for both.
    unsafe { syscall!(SYS_sigaltstack, new, old) }
}

/// Private zero pages that count against no commit limit until they are touched.
#[inline(never)]
pub(crate) fn map_pages(size: usize) -> Outcome {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
    // SAFETY: the kernel picks an address that is free.
    unsafe { syscall!(SYS_mmap, 0, size, libc::PROT_READ | libc::PROT_WRITE, flags, -1i32, 0) }
}

/// Gives back the memory behind these pages, which become zeros.
///
/// # Safety
/// They are from [`map_pages`], and nothing needs what they hold.
pub(crate) unsafe fn discard_pages(start: usize, size: usize) {
    // SAFETY: the caller vouches for them.
    unsafe { syscall!(SYS_madvise, start, size, libc::MADV_DONTNEED) }.ok();
}

/// Makes every access to these pages fault.
///
/// # Safety
/// Nothing uses them.
pub(crate) unsafe fn guard_pages(start: usize, size: usize) {
    /// Linux 6.13, include/uapi/asm-generic/mman-common.h. Unlike `mprotect`, it spends no mapping.
    const MADV_GUARD_INSTALL: i32 = 102;
    // SAFETY: the caller vouches for them.
    unsafe {
        syscall!(SYS_madvise, start, size, MADV_GUARD_INSTALL)
            .or_else(|_| syscall!(SYS_mprotect, start, size, libc::PROT_NONE))
            .ok();
    }
}

/// Restores a signal's default action, behind the C library's back, and says whether it could.
#[inline(never)]
pub(crate) fn set_default_action(signal: i32) -> bool {
    let default = [0u64; 4];
    // SAFETY: the array is the kernel's `sigaction`.
    unsafe { syscall!(SYS_rt_sigaction, signal, default.as_ptr(), 0, 8) }.is_ok()
}

/// Raises the timer's signal after `time`, or never if that is zero.
#[inline(never)]
pub(crate) fn set_timer(which: i32, time: Duration) {
    let timer = [0, 0, time.as_secs(), time.subsec_micros().into()];
    // SAFETY: the array is an `itimerval`.
    unsafe { syscall!(SYS_setitimer, which, timer.as_ptr(), 0) }.ok();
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
