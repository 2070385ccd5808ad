//! What the host believes its handlers to be.
//!
//! Our handler stays with the kernel, and the host's calls of `sigaction` come here instead. So the
//! host behaves as it does alone, whichever of us installed first: Rust and Lean, for instance, only
//! install their overflow handlers over the default action.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use libc::{
    SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction,
};

use super::os::{self, FATAL_SIGNALS};
use super::{machine, stage0};

/// The process whose handlers these are. A child of `vfork` shares the table but not the handlers.
pub(crate) static OWNER: AtomicU32 = AtomicU32::new(0);
/// The C library's own functions, once ours stand in for them.
pub(crate) static REAL_SIGACTION: AtomicUsize = AtomicUsize::new(0);
pub(crate) static REAL_SIGNAL: AtomicUsize = AtomicUsize::new(0);
#[cfg(backend = "linux")]
pub(crate) static REAL_SYSV_SIGNAL: AtomicUsize = AtomicUsize::new(0);

static TABLE: [Entry; FATAL_SIGNALS.len()] = [const { Entry::new() }; FATAL_SIGNALS.len()];

struct Entry {
    /// A [`Disposition`]: one word, so that a signal never meets half of a change.
    disposition: AtomicU64,
    flags: AtomicI32,
    mask: AtomicU64,
}

/// A handler's address, with the flags that decide how to call it in the top bits.
#[derive(Clone, Copy)]
pub(crate) struct Disposition(u64);

impl Disposition {
    const ON_STACK: u64 = 1 << 63;
    const ONE_SHOT: u64 = 1 << 62;

    pub fn handler(self) -> usize {
        (self.0 & !(Self::ON_STACK | Self::ONE_SHOT)) as usize
    }

    pub fn is_function(self) -> bool {
        ![SIG_DFL, SIG_IGN].contains(&self.handler())
    }

    #[cfg(backend = "linux")]
    pub fn wants_signal_stack(self) -> bool {
        self.0 & Self::ON_STACK != 0
    }

    pub fn is_one_shot(self) -> bool {
        self.0 & Self::ONE_SHOT != 0
    }
}

impl Entry {
    const fn new() -> Self {
        Self { disposition: AtomicU64::new(0), flags: AtomicI32::new(0), mask: AtomicU64::new(0) }
    }

    fn of(signal: i32) -> Option<&'static Self> {
        TABLE.get(FATAL_SIGNALS.iter().position(|&fatal| fatal == signal)?)
    }

    fn get(&self) -> sigaction {
        action(
            Disposition(self.disposition.load(SeqCst)).handler(),
            self.flags.load(SeqCst),
            self.mask.load(SeqCst),
        )
    }

    fn set(&self, signal: i32, host: &sigaction) -> i32 {
        // A host that learned of our handler behind our back may try to put it back.
        if host.sa_sigaction != machine::entry as *const () as usize {
            let flag = |flag: i32, bit: u64| if host.sa_flags & flag != 0 { bit } else { 0 };
            let bits =
                flag(SA_ONSTACK, Disposition::ON_STACK) | flag(SA_RESETHAND, Disposition::ONE_SHOT);
            self.flags.store(host.sa_flags, SeqCst);
            self.mask.store(os::bits_of(&host.sa_mask), SeqCst);
            self.disposition.store(host.sa_sigaction as u64 | bits, SeqCst);
        }
        // The kernel applies the host's mask and flags for us, at no cost per signal.
        let on_stack = if os::CAN_MOVE_SIGNAL_FRAMES { SA_ONSTACK } else { 0 };
        let kept = self.flags.load(SeqCst) & (SA_RESTART | SA_NODEFER | SA_ONSTACK);
        let (flags, mask) = match Disposition(self.disposition.load(SeqCst)).is_function() {
            true => (kept | on_stack, self.mask.load(SeqCst)),
            false => (SA_RESTART | SA_ONSTACK, 0),
        };
        let ours = action(machine::entry as *const () as usize, flags | SA_SIGINFO, mask);
        // SAFETY: `ours` is a whole action.
        unsafe { real_sigaction(signal, &ours, std::ptr::null_mut()) }
    }
}

pub(crate) fn of(signal: i32) -> Disposition {
    Disposition(Entry::of(signal).map_or(0, |entry| entry.disposition.load(SeqCst)))
}

/// What the kernel does to a handler with `SA_RESETHAND` as it calls it.
pub(super) fn spend(signal: i32) {
    if let Some(entry) = Entry::of(signal) {
        entry.disposition.store(SIG_DFL as u64, SeqCst);
    }
}

/// Takes a signal back that the host defaulted or ignored without our stand-in seeing it: in a static
/// executable, or through a `sigaction` of its own, as OTP 25 and 26 have.
pub(crate) fn reclaim(signal: i32) {
    let mut current = action(SIG_DFL, 0, 0);
    // SAFETY: `current` outlives the call.
    let is_known = unsafe { real_sigaction(signal, std::ptr::null(), &mut current) } == 0;
    let is_lost = is_known && [SIG_DFL, SIG_IGN].contains(&current.sa_sigaction);
    if let Some(entry) = Entry::of(signal).filter(|_| is_lost && !stage0::is_process_dying()) {
        entry.set(signal, &current);
    }
}

/// Puts our handler in front of the current one, for every fatal signal.
pub(crate) fn take_over() -> Result<(), i32> {
    OWNER.store(os::process_id(), SeqCst);
    FATAL_SIGNALS.into_iter().zip(&TABLE).try_for_each(|(signal, entry)| {
        let mut current = action(SIG_DFL, 0, 0);
        // SAFETY: `current` outlives the call.
        let failed = unsafe { real_sigaction(signal, std::ptr::null(), &mut current) } != 0;
        if failed || entry.set(signal, &current) != 0 { Err(os::errno()) } else { Ok(()) }
    })
}

/// Without us the process would be dead by now. So a timer, a supervisor or a broken pipe must not
/// end it through another thread, with a different status and half a report.
pub(super) fn outlast_other_signals() {
    use libc::{SIGALRM, SIGHUP, SIGINT, SIGPIPE, SIGPROF, SIGQUIT, SIGTERM};
    use libc::{SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ};
    /// Not `SIG_IGN`, which a child that another thread starts meanwhile would inherit for good.
    extern "C" fn on_signal(signal: i32) {
        if !stage0::is_process_dying() {
            set_default(signal);
            // SAFETY: it is safe in a signal handler.
            unsafe { libc::raise(signal) };
        }
    }
    let ours = action(on_signal as *const () as usize, SA_RESTART | SA_ONSTACK, 0);
    let sent = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    for signal in sent.into_iter().chain([SIGALRM, SIGVTALRM, SIGPROF, SIGPIPE, SIGXCPU, SIGXFSZ]) {
        // SAFETY: `ours` is a whole action.
        unsafe { real_sigaction(signal, &ours, std::ptr::null_mut()) };
    }
}

/// Really restores the default action.
pub(crate) fn set_default(signal: i32) {
    os::set_default_action(signal);
}

/// Really installs `handler`, as an `SA_SIGINFO` one.
pub(crate) fn set_handler(signal: i32, handler: usize) {
    let flags = if handler == SIG_DFL { 0 } else { SA_SIGINFO };
    // SAFETY: the action is whole.
    unsafe { real_sigaction(signal, &action(handler, flags, 0), std::ptr::null_mut()) };
}

/// Stands in for `sigaction`.
///
/// # Safety
/// That of `sigaction`.
pub(crate) unsafe extern "C" fn host_sigaction(
    signal: i32,
    new: *const sigaction,
    old: *mut sigaction,
) -> i32 {
    let Some(entry) = Entry::of(signal).filter(|_| OWNER.load(SeqCst) == os::process_id()) else {
        // SAFETY: the host's own call, passed on.
        return unsafe { real_sigaction(signal, new, old) };
    };
    let before = entry.get();
    // SAFETY: the host passes null or a valid pointer for each.
    unsafe {
        let result = new.as_ref().map_or(0, |new| entry.set(signal, new));
        if !old.is_null() {
            old.write(before);
        }
        result
    }
}

/// Stands in for `signal`.
///
/// # Safety
/// That of `signal`.
pub(crate) unsafe extern "C" fn host_signal(signal: i32, handler: usize) -> usize {
    // SAFETY: the host's own call.
    unsafe { set_by_signal(&REAL_SIGNAL, signal, &action(handler, SA_RESTART, os::bit(signal))) }
}

/// Stands in for what `signal` means to glibc in strict ISO C.
///
/// # Safety
/// That of `signal`.
#[cfg(backend = "linux")]
pub(crate) unsafe extern "C" fn host_sysv_signal(signal: i32, handler: usize) -> usize {
    // SAFETY: the host's own call.
    unsafe {
        set_by_signal(&REAL_SYSV_SIGNAL, signal, &action(handler, SA_RESETHAND | SA_NODEFER, 0))
    }
}

unsafe fn set_by_signal(real: &AtomicUsize, signal: i32, new: &sigaction) -> usize {
    // SAFETY: `real` was stored before we stood in for it, and both actions are whole.
    unsafe {
        if Entry::of(signal).is_none() || new.sa_sigaction == libc::SIG_ERR {
            let real = std::mem::transmute::<usize, unsafe extern "C" fn(i32, usize) -> usize>(
                real.load(SeqCst),
            );
            return real(signal, new.sa_sigaction);
        }
        let mut old = action(SIG_DFL, 0, 0);
        if host_sigaction(signal, new, &mut old) == 0 { old.sa_sigaction } else { libc::SIG_ERR }
    }
}

unsafe fn real_sigaction(signal: i32, new: *const sigaction, old: *mut sigaction) -> i32 {
    type Function = unsafe extern "C" fn(i32, *const sigaction, *mut sigaction) -> i32;
    // SAFETY: the word is 0 or the C library's `sigaction`, and the caller vouches for the pointers.
    unsafe {
        let real = std::mem::transmute::<usize, Option<Function>>(REAL_SIGACTION.load(SeqCst));
        real.unwrap_or(libc::sigaction)(signal, new, old)
    }
}

fn action(handler: usize, flags: i32, mask: u64) -> sigaction {
    // SAFETY: zeros are a valid action.
    let mut action: sigaction = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags, action.sa_mask) = (handler, flags, os::set_of(mask));
    action
}
