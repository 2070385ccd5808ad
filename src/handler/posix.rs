//! The part of `os` that every system shares.

use core::ffi::{CStr, c_void};
use core::time::Duration;

use super::os::{self, either, errno_location, mask_signals, pending_signals};

/// The signals that a report is made for.
pub(crate) const FATAL_SIGNALS: [i32; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

/// The error is an `errno` value.
pub(crate) type Outcome<T = usize> = Result<T, i32>;

#[inline(never)]
pub(crate) fn uptime() -> Duration {
    let mut now = timespec(Duration::ZERO);
    // SAFETY: `now` outlives the call, which is safe in a signal handler and cannot fail.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    Duration::from_secs(now.tv_sec as u64).saturating_add(Duration::from_nanos(now.tv_nsec as u64))
}

pub(crate) fn timespec(duration: Duration) -> libc::timespec {
    libc::timespec { tv_sec: duration.as_secs() as _, tv_nsec: duration.subsec_nanos().into() }
}

/// A set of signals, as the kernel holds it.
pub(crate) const fn bit(signal: i32) -> u64 {
    1u64.wrapping_shl((signal as u32).wrapping_sub(1))
}

pub(crate) fn fatal_signals() -> u64 {
    FATAL_SIGNALS.into_iter().fold(0, |set, signal| set | bit(signal))
}

/// The mask and the pending signals from before [`hold_signals`].
pub(crate) struct Held(pub u64, pub u64);

#[inline(never)]
pub(crate) fn hold_signals() -> Held {
    Held(mask_signals(libc::SIG_SETMASK, u64::MAX), pending_signals())
}

/// Lets in the signals that our own faults raise, but for any that waits for the host.
pub(crate) fn admit_faults(Held(_, pending): &Held, is_dying: bool) {
    let signals = match is_dying {
        true => fatal_signals() & !bit(libc::SIGABRT),
        false => (bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGSYS)) & !pending,
    };
    mask_signals(libc::SIG_UNBLOCK, signals);
}

/// macOS checks the size even of this.
pub(crate) const NO_SIGNAL_STACK: libc::stack_t = libc::stack_t {
    ss_sp: core::ptr::null_mut(),
    ss_flags: libc::SS_DISABLE,
    ss_size: libc::MINSIGSTKSZ,
};

#[inline(never)]
pub(crate) fn process_id() -> u32 {
    // SAFETY: it takes no argument.
    unsafe { either!(SYS_getpid, getpid) }.unwrap_or(0) as u32
}

pub(crate) fn user_id() -> u32 {
    // SAFETY: it takes no argument.
    unsafe { either!(SYS_geteuid, geteuid) }.unwrap_or(0) as u32
}

pub(crate) fn errno() -> i32 {
    // SAFETY: the C library returns this thread's `errno`.
    unsafe { *errno_location() }
}

pub(crate) fn set_errno(value: i32) {
    // SAFETY: as above.
    unsafe { *errno_location() = value }
}

#[inline(never)]
pub(crate) fn signal_stack() -> libc::stack_t {
    let mut current = NO_SIGNAL_STACK;
    // SAFETY: `current` outlives the call.
    unsafe { os::sigaltstack(core::ptr::null(), &mut current) }.ok();
    current
}

/// # Safety
/// Nothing uses these pages any more.
pub(crate) unsafe fn unmap_pages(start: usize, size: usize) {
    // SAFETY: the caller vouches for them.
    unsafe { either!(SYS_munmap, munmap, start as *mut c_void, size) }.ok();
}

/// An open descriptor.
pub(crate) struct File(pub i32);

impl File {
    #[inline(never)]
    pub fn open(dir: i32, path: &CStr, flags: i32) -> Outcome<Self> {
        // SAFETY: the path is a C string.
        unsafe { either!(SYS_openat, openat, dir, path.as_ptr(), flags | libc::O_CLOEXEC, 0o600) }
            .map(|fd| Self(fd as i32))
    }

    #[inline(never)]
    pub fn read(&self, room: &mut [u8]) -> Outcome {
        // SAFETY: `room` is as long as stated.
        unsafe { either!(SYS_read, read, self.0, room.as_mut_ptr().cast::<c_void>(), room.len()) }
    }

    #[inline(never)]
    pub fn write_all(&self, mut bytes: &[u8]) -> Outcome<()> {
        // On macOS the signal for passing the limit would go to any thread, so it cannot be held back.
        #[cfg(backend = "macos")]
        if bytes.len() as u64 > os::limit(libc::RLIMIT_FSIZE).rlim_cur {
            return Err(libc::EFBIG);
        }
        while !bytes.is_empty() {
            // SAFETY: the kernel only reads the slice.
            match unsafe {
                either!(SYS_write, write, self.0, bytes.as_ptr().cast::<c_void>(), bytes.len())
            }? {
                0 => return Err(libc::ENOSPC),
                count => bytes = bytes.get(count..).unwrap_or_default(),
            }
        }
        Ok(())
    }
}

impl Drop for File {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own.
        unsafe { either!(SYS_close, close, self.0) }.ok();
    }
}
