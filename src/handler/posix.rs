//! The part of `os` that every system shares.

use core::ffi::CStr;
use core::time::Duration;

use super::os::{mask_signals, pending_signals};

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

/// Visits the names among directory entries, given where each has its length and its name.
pub(crate) fn each_name(
    mut entries: &[u8],
    (length_at, name_at): (usize, usize),
    visit: &mut impl FnMut(&[u8]),
) {
    while let (Some(&[low, high, ..]), Some(name)) =
        (entries.get(length_at..), entries.get(name_at..))
    {
        visit(CStr::from_bytes_until_nul(name).unwrap_or_default().to_bytes());
        let length = usize::from(u16::from_le_bytes([low, high]));
        entries = entries.get(length.max(name_at)..).unwrap_or_default();
    }
}
