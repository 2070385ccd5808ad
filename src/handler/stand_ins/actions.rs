//! Stand-ins for the functions that set a signal's action and give back the earlier one.

use core::sync::atomic::AtomicUsize;

use libc::{SIG_ERR, sigaction};

use super::real;
use crate::handler::dispositions::{self, action};
use crate::handler::notes::NOTES;
use crate::handler::os::{self, FATAL_SIGNALS};

/// No signal has this number. A copy of lastgasp that is given it answers with its notes, as the old
/// handler. That is how later copies find one whose library was unloaded.
pub(crate) const ASK_FOR_NOTES: i32 = -0x4c47_5031;

type Sigaction = unsafe extern "C" fn(i32, *const sigaction, *mut sigaction) -> i32;
type Signal = unsafe extern "C" fn(i32, usize) -> usize;

pub(super) static REAL_SIGNAL: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// That of `sigaction`.
pub(super) unsafe extern "C" fn host_sigaction(
    signal: i32,
    new: *const sigaction,
    old: *mut sigaction,
) -> i32 {
    // SAFETY: the host passes null or a valid pointer for each.
    unsafe {
        let before = match signal {
            ASK_FOR_NOTES => Some(action(&raw const NOTES as usize, 0, 0)),
            _ if FATAL_SIGNALS.contains(&signal) => exchange(signal, new.as_ref()),
            _ => None,
        };
        let real: Sigaction = real(&dispositions::REAL_SIGACTION);
        // The real function gives the error, too.
        let Some(before) = before else { return real(signal, new, old) };
        if !old.is_null() {
            old.write(before);
        }
    }
    0
}

/// Returns the earlier action.
fn exchange(signal: i32, new: Option<&sigaction>) -> Option<sigaction> {
    let before = dispositions::as_host_sees(signal)?;
    new.map_or(Some(()), |new| dispositions::set_for_host(signal, new)).map(|()| before)
}

/// # Safety
/// That of `signal`.
pub(super) unsafe extern "C" fn host_signal(signal: i32, handler: usize) -> usize {
    let mask = if cfg!(target_env = "gnu") { os::bit(signal) } else { 0 };
    // SAFETY: the host's own call.
    unsafe { set_handler(&REAL_SIGNAL, signal, &action(handler, libc::SA_RESTART, mask)) }
}

/// # Safety
/// `real` holds a function like `signal`, to which the handler may be given.
unsafe fn set_handler(real: &AtomicUsize, signal: i32, new: &sigaction) -> usize {
    let is_ours = FATAL_SIGNALS.contains(&signal) && new.sa_sigaction != SIG_ERR;
    match is_ours.then(|| exchange(signal, Some(new))).flatten() {
        Some(before) => before.sa_sigaction,
        // SAFETY: the caller vouches for both.
        None => unsafe { super::real::<Signal>(real)(signal, new.sa_sigaction) },
    }
}

#[cfg(backend = "linux")]
pub(super) use system_v::*;

#[cfg(backend = "linux")]
mod system_v {
    use super::*;

    pub(crate) static REAL_SYSV_SIGNAL: AtomicUsize = AtomicUsize::new(0);
    pub(crate) static REAL_SIGSET: AtomicUsize = AtomicUsize::new(0);

    /// What `signal` means to glibc in strict ISO C.
    ///
    /// # Safety
    /// That of `signal`.
    pub(crate) unsafe extern "C" fn host_sysv_signal(signal: i32, handler: usize) -> usize {
        const SA_INTERRUPT: i32 = 0x2000_0000;
        let new = action(handler, libc::SA_RESETHAND | libc::SA_NODEFER | SA_INTERRUPT, 0);
        // SAFETY: the host's own call.
        unsafe { set_handler(&REAL_SYSV_SIGNAL, signal, &new) }
    }

    /// The real function does the work, and then our handler goes in front again.
    ///
    /// # Safety
    /// That of `sigset`.
    pub(crate) unsafe extern "C" fn host_sigset(signal: i32, handler: usize) -> usize {
        crate::handler::masks::make_real();
        let before = dispositions::of(signal).handler();
        // SAFETY: the host's own call.
        let result = unsafe { real::<Signal>(&REAL_SIGSET)(signal, handler) };
        const SIG_HOLD: usize = 2;
        if FATAL_SIGNALS.contains(&signal) && handler != SIG_HOLD {
            exchange(signal, dispositions::as_host_sees(signal).as_ref());
        }
        if result == dispositions::our_handler() { before } else { result }
    }
}
