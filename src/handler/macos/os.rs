//! System calls, through libSystem: macOS has no stable way to make them directly.
//!
//! Where we stand in for a function, its private twin is called, whose import is left alone.

use core::ffi::CStr;
use core::ptr::null_mut;
use core::time::Duration;

use crate::base::Address;
use crate::base::text::Text;
use crate::handler::darwin::dump;
pub(crate) use crate::handler::darwin::dump::code_view;
use crate::handler::dispositions;
use crate::handler::incident::{Incident, Landmarks};
pub(crate) use crate::handler::posix::*;

pub(crate) const MINIDUMP_PLATFORM: u32 = 0x8101;
/// A signed return address has its signature above these.
pub(crate) const ADDRESS_BITS: u32 = 47;
/// The kernel checks a frame's address on the return from a signal.
pub(crate) const CAN_MOVE_SIGNAL_FRAMES: bool = false;

// XNU 11417, bsd/kern/syscalls.master.
unsafe extern "C" {
    safe fn __thread_selfid() -> u64;
    safe fn __exit(status: i32) -> !;
    fn __sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> i32;
    fn __getdirentries64(fd: i32, buffer: *mut u8, size: usize, position: *mut i64) -> isize;
}

/// Turns -1 into `errno`.
pub(crate) fn outcome(result: isize) -> Outcome {
    usize::try_from(result).map_err(|_| errno())
}

/// Calls a function of libSystem's whose arguments are integers, or pointers valid for that call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the callers, all in this folder, pass what the function's manual asks for.
        $crate::handler::os::outcome(unsafe { libc::$function($($argument),*) } as isize)
    };
}
pub(super) use call;

/// Makes a call that both systems have, given its name on Linux and its name here.
macro_rules! either {
    ($linux:ident, $name:ident $(, $argument:expr)*) => { $crate::handler::os::outcome(libc::$name($($argument),*) as isize) };
}
pub(crate) use either;
pub(crate) use libc::__error as errno_location;

pub(crate) fn thread_id() -> u64 {
    __thread_selfid()
}

pub(crate) fn thread_name() -> Text<65> {
    let mut name = [0u8; 65];
    call!(pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len())).ok();
    Text::of(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes())
}

pub(crate) fn exit(status: i32) -> ! {
    __exit(status)
}

/// Not `nanosleep`, which needs a Mach port that the reporter has not inherited.
pub(crate) fn sleep(duration: Duration) {
    let mut time = timeval(duration);
    call!(select(0, null_mut(), null_mut(), null_mut(), &mut time)).ok();
}

fn timeval(duration: Duration) -> libc::timeval {
    libc::timeval { tv_sec: duration.as_secs() as _, tv_usec: duration.subsec_micros() as _ }
}

/// Raises the timer's signal after `time`, or never if that is zero.
pub(crate) fn set_timer(which: i32, time: Duration) {
    // It repeats, since the first signal may only end one read of memory.
    let again = timeval(time.min(Duration::from_millis(50)));
    call!(setitimer(
        which,
        &libc::itimerval { it_interval: again, it_value: timeval(time) },
        null_mut()
    ))
    .ok();
}

/// There is no `/proc`.
pub(crate) fn proc_dir() -> Text<32> {
    Text::EMPTY
}

/// Fills `room` with a directory's next `dirent`s.
pub(crate) fn read_entries(dir: &File, room: &mut [u8]) -> Outcome {
    // SAFETY: `room` is as long as stated.
    outcome(unsafe { __getdirentries64(dir.0, room.as_mut_ptr(), room.len(), &mut 0) })
}

/// Of `path` in `dir`, or of `dir` itself when `path` is empty. A final symlink is not followed.
pub(crate) fn status(dir: i32, path: &CStr) -> Outcome<libc::stat> {
    // SAFETY: the struct is integers only.
    let mut status: libc::stat = unsafe { core::mem::zeroed() };
    let outcome = match path.is_empty() {
        true => call!(fstat(dir, &mut status)),
        false => call!(fstatat(dir, path.as_ptr(), &mut status, libc::AT_SYMLINK_NOFOLLOW)),
    };
    outcome.map(|_| status)
}

pub(crate) fn open_flags(fd: i32) -> Outcome {
    call!(fcntl(fd, libc::F_GETFL))
}

/// Writes to a standard error that may be closed, broken or full, waiting a second at most.
pub(crate) fn announce(fd: i32, text: &[u8]) {
    let give_up = uptime().saturating_add(Duration::from_secs(1));
    // A pipe that polls as writable takes this much without blocking.
    for piece in text.chunks(libc::PIPE_BUF) {
        let mut wait = libc::pollfd { fd, events: libc::POLLOUT, revents: 0 };
        call!(poll(&mut wait, 1, give_up.saturating_sub(uptime()).as_millis() as i32)).ok();
        // Devices, such as terminals, cannot be polled here.
        let writable = [libc::POLLOUT, libc::POLLNVAL].contains(&wait.revents);
        if !writable || call!(write(fd, piece.as_ptr().cast(), piece.len())).is_err() {
            return;
        }
    }
}

pub(crate) fn limit(resource: i32) -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    call!(getrlimit(resource, &mut limit)).ok();
    limit
}

/// Lifts the soft limits on files. That on descriptors cannot be lifted all the way.
pub(crate) fn make_room_for_files() {
    for (resource, more) in [(libc::RLIMIT_FSIZE, u64::MAX), (libc::RLIMIT_NOFILE, 16)] {
        let old = limit(resource);
        let rlim_cur = old.rlim_cur.saturating_add(more).min(old.rlim_max);
        call!(setrlimit(resource, &libc::rlimit { rlim_cur, ..old })).ok();
    }
}

pub(crate) fn bits_of(set: &libc::sigset_t) -> u64 {
    (*set).into()
}

pub(crate) fn set_of(bits: u64) -> libc::sigset_t {
    bits as libc::sigset_t
}

/// Changes this thread's mask, and returns the old one. `sigprocmask` would change every thread's.
pub(crate) fn mask_signals(how: i32, set: u64) -> u64 {
    let mut old = 0;
    call!(pthread_sigmask(how, &set_of(set), &mut old)).ok();
    old.into()
}

pub(crate) fn pending_signals() -> u64 {
    let mut set = 0;
    call!(sigpending(&mut set)).ok();
    set.into()
}

pub(crate) fn release_signals(Held(mask, _pending): Held) {
    mask_signals(libc::SIG_SETMASK, mask);
}

pub(crate) fn set_default_action(signal: i32) {
    dispositions::install(signal, &dispositions::action(libc::SIG_DFL, 0, 0));
}

/// # Safety
/// That of `sigaltstack`.
pub(crate) unsafe fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> Outcome {
    // SAFETY: the kernel checks both pointers.
    outcome(unsafe { __sigaltstack(new, old) } as isize)
}

/// Does nothing. XNU goes by a flag and not by the stack pointer, so while a handler has the
/// alternate stack, a further signal uses whichever stack the thread is on.
///
/// # Safety
/// As on Linux, though nothing is needed here.
pub(crate) unsafe fn swap_signal_stack(_memory: &mut [u8]) -> libc::stack_t {
    signal_stack()
}

pub(super) fn map(size: usize, sharing: i32) -> Outcome {
    call!(mmap(
        null_mut(),
        size,
        libc::PROT_READ | libc::PROT_WRITE,
        sharing | libc::MAP_ANON,
        -1,
        0
    ))
}

/// Private zero pages, which cost nothing until they are touched.
pub(crate) fn map_pages(size: usize) -> Outcome {
    map(size, libc::MAP_PRIVATE)
}

/// Only a process that is short of memory would gain by it, and none is watched here.
///
/// # Safety
/// As on Linux.
pub(crate) unsafe fn discard_pages(_start: usize, _size: usize) {}

/// Makes every access to these pages fault.
///
/// # Safety
/// Nothing uses them.
pub(crate) unsafe fn guard_pages(start: usize, size: usize) {
    call!(mprotect(start as *mut _, size, libc::PROT_NONE)).ok();
}

/// The outer end of the reporting thread's stack.
pub(crate) fn top_of_stack(_incident: &Incident, landmarks: &Landmarks) -> Address {
    match call!(pthread_main_np()) {
        Ok(1) => landmarks.startup_strings.0,
        _ => Address(call!(pthread_get_stackaddr_np(libc::pthread_self())).unwrap_or(0) as u64),
    }
}

pub(crate) fn exception_code(incident: &Incident) -> (u32, u32) {
    dump::exception_code(&incident.fault)
}
