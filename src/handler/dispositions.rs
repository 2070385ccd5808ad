//! What the host believes its handlers to be.
//!
//! Our handler stays with the kernel, and the host's calls of `sigaction` come here instead. So the
//! host behaves as it does alone, whichever of us installed first: Rust and Lean, for instance, only
//! install their overflow handlers over the default action. A signal that the host ignores is really
//! ignored, so that it interrupts no call and stays ignored across `exec`.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};

use libc::{
    SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction,
};

use super::os::{self, FATAL_SIGNALS};
use super::{machine, owner, signal_stacks, turn};

/// The C library's own `sigaction`, once ours stands in for it.
pub(crate) static REAL_SIGACTION: AtomicUsize = AtomicUsize::new(0);

/// The BEAM ignores SIGFPE, and a NIF that divides by zero dies of it all the same. So there we stay in front.
pub(crate) static IS_BEAM: AtomicBool = AtomicBool::new(false);

// SAFETY: an entry is atomic integers only.
static TABLE: [Entry; FATAL_SIGNALS.len()] = unsafe { core::mem::zeroed() };

/// The flags that the kernel may have differently from the host.
const OUR_FLAGS: i32 = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND | SA_RESTART | SA_NODEFER;

struct Entry {
    /// A [`Disposition`]: one word, so that a signal never meets half of a change.
    disposition: AtomicU64,
    /// As the kernel would give them back.
    flags: AtomicI32,
    mask: AtomicU64,
}

/// A handler's address, with the flags that decide how to call it in the top bits.
#[derive(Clone, Copy)]
pub(crate) struct Disposition(u64);

impl Disposition {
    const ON_STACK: u64 = 1 << 63;
    const ONE_SHOT: u64 = 1 << 62;
    const LIKE_GO: u64 = 1 << 61;

    fn new(action: &sigaction) -> Self {
        let is_like_go = action.sa_flags & OUR_FLAGS == SA_SIGINFO | SA_ONSTACK | SA_RESTART
            && os::bits_of(&action.sa_mask).count_ones() >= 58;
        let flag = |is_set: bool, bit: u64| if is_set { bit } else { 0 };
        Self(
            action.sa_sigaction as u64
                | flag(action.sa_flags & SA_ONSTACK != 0, Self::ON_STACK)
                | flag(action.sa_flags & SA_RESETHAND != 0, Self::ONE_SHOT)
                | flag(is_like_go, Self::LIKE_GO),
        )
    }

    pub fn handler(self) -> usize {
        (self.0 & !(Self::ON_STACK | Self::ONE_SHOT | Self::LIKE_GO)) as usize
    }

    pub fn is_function(self) -> bool {
        ![SIG_DFL, SIG_IGN].contains(&self.handler())
    }

    /// Whether the handler runs on the thread's alternate stack. The host knows nothing of one that
    /// `is_ours`, unless it asked the kernel directly. Go does, and is known by its flags and full mask.
    #[cfg(backend = "linux")]
    pub fn wants_signal_stack(self, is_ours: bool) -> bool {
        self.0 & Self::ON_STACK != 0 && (!is_ours || self.0 & Self::LIKE_GO != 0)
    }

    pub fn is_one_shot(self) -> bool {
        self.0 & Self::ONE_SHOT != 0
    }
}

impl Entry {
    fn of(signal: i32) -> Option<&'static Self> {
        TABLE.get(FATAL_SIGNALS.iter().position(|&fatal| fatal == signal)?)
    }

    /// Records the host's action, and installs ours with its mask and flags, which the kernel then
    /// applies at no cost per signal.
    fn set(&self, signal: i32, host: &sigaction) -> Option<()> {
        let (disposition, mut ours) = (Disposition::new(host), *host);
        let on_stack = if os::CAN_MOVE_SIGNAL_FRAMES { SA_ONSTACK } else { 0 };
        if is_intercepted(signal, disposition) {
            ours.sa_sigaction = our_handler();
            ours.sa_flags = match disposition.is_function() {
                true => host.sa_flags & !SA_RESETHAND | SA_SIGINFO | on_stack,
                false => host.sa_flags & !OUR_FLAGS | SA_SIGINFO | SA_ONSTACK | SA_RESTART,
            };
            // Without us the process would be dead before another pending signal was delivered.
            if disposition.handler() == SIG_DFL {
                ours.sa_mask = os::set_of(u64::MAX);
            }
        }
        let before = self.disposition.swap(disposition.0, SeqCst);
        install(signal, &ours).or_else(|| {
            self.disposition.store(before, SeqCst);
            None
        })?;
        // The C library adds a flag, and the kernel drops those that it does not know.
        let stored = in_kernel(signal).map_or(host.sa_flags, |action| action.sa_flags);
        self.flags.store(stored & !OUR_FLAGS | host.sa_flags & OUR_FLAGS, SeqCst);
        let unblockable = os::bit(libc::SIGKILL) | os::bit(libc::SIGSTOP);
        self.mask.store(os::bits_of(&host.sa_mask) & !unblockable, SeqCst);
        Some(())
    }

    /// Puts our handler in front of an action that the kernel has.
    fn adopt(&self, signal: i32, current: &sigaction) -> Option<()> {
        let disposition = Disposition::new(current);
        match is_intercepted(signal, disposition) {
            true => self.set(signal, current)?,
            // To ignore it again would discard one that is pending.
            false => self.disposition.store(disposition.0, SeqCst),
        }
        self.flags.store(current.sa_flags, SeqCst);
        Some(())
    }
}

fn is_intercepted(signal: i32, disposition: Disposition) -> bool {
    disposition.handler() != SIG_IGN || (signal == libc::SIGFPE && IS_BEAM.load(SeqCst))
}

/// Before an `exec`, which resets a signal that has a handler, but not one that is ignored.
#[cfg(backend = "linux")]
pub(super) fn restore_ignored() {
    if IS_BEAM.load(SeqCst)
        && let Some(action) = as_host_sees(libc::SIGFPE).filter(|it| it.sa_sigaction == SIG_IGN)
    {
        install(libc::SIGFPE, &action);
    }
}

pub(crate) fn of(signal: i32) -> Disposition {
    Disposition(Entry::of(signal).map_or(0, |entry| entry.disposition.load(SeqCst)))
}

/// The action that the kernel would have without us.
pub(crate) fn as_host_sees(signal: i32) -> Option<sigaction> {
    let mut action = in_kernel(signal)?;
    if let Some(entry) = Entry::of(signal).filter(|_| action.sa_sigaction == our_handler()) {
        (action.sa_sigaction, action.sa_flags) = (of(signal).handler(), entry.flags.load(SeqCst));
        action.sa_mask = os::set_of(entry.mask.load(SeqCst));
        // An action that was never set has no way back from a handler (`SA_RESTORER`).
        #[cfg(backend = "linux")]
        action.sa_restorer.take_if(|_| action.sa_flags & 0x0400_0000 == 0);
    }
    Some(action)
}

/// Does what the host's call of `sigaction` asks. On failure `errno` is set.
pub(super) fn set_for_host(signal: i32, new: &sigaction) -> Option<()> {
    // A host that learned of our handler behind our back may try to put it back.
    let is_ours = new.sa_sigaction == our_handler();
    match Entry::of(signal) {
        Some(entry) if !is_ours && owner::is_this_process() => entry.set(signal, new),
        // A child of `vfork` may not write to our table, so the kernel calls its handler directly.
        Some(_) if !is_ours && new.sa_flags & SA_ONSTACK != 0 => {
            signal_stacks::leave_this_thread();
            install(signal, new)
        }
        _ => install(signal, new),
    }
}

/// What the kernel does to a handler with `SA_RESETHAND` as it calls it.
pub(super) fn spend(signal: i32) {
    if let Some(action) = as_host_sees(signal) {
        set_for_host(signal, &sigaction { sa_sigaction: SIG_DFL, ..action });
    }
}

/// Takes a signal back that the host defaulted without our stand-in seeing it: in a static executable,
/// or through a `sigaction` of its own, as OTP 25 and 26 have.
pub(crate) fn reclaim(signal: i32) {
    if let Some((entry, current)) = Entry::of(signal).zip(in_kernel(signal))
        && !Disposition::new(&current).is_function()
        && is_intercepted(signal, Disposition::new(&current))
        && owner::is_this_process()
        && !turn::is_process_dying()
    {
        entry.adopt(signal, &current);
    }
}

/// Puts our handler in front of the current one, for every fatal signal.
pub(crate) fn take_over() -> Result<(), i32> {
    let mut entries = FATAL_SIGNALS.into_iter().zip(&TABLE);
    entries
        .try_for_each(|(signal, entry)| entry.adopt(signal, &in_kernel(signal)?))
        .ok_or_else(os::errno)
}

/// Without us the process would be dead by now. So a timer, a supervisor or a broken pipe must not
/// end it through another thread, with a different status and half a report.
pub(super) fn outlast_other_signals() {
    use libc::*;
    /// Not `SIG_IGN`, which a child that another thread starts meanwhile would inherit for good.
    extern "C" fn on_signal(signal: i32) {
        if !turn::is_process_dying() {
            os::set_default_action(signal);
            // SAFETY: it is safe in a signal handler.
            unsafe { libc::raise(signal) };
        }
    }
    let ours = action(on_signal as *const () as usize, SA_RESTART | SA_ONSTACK, 0);
    let sent = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    for signal in sent.into_iter().chain([SIGALRM, SIGVTALRM, SIGPROF, SIGPIPE, SIGXCPU, SIGXFSZ]) {
        install(signal, &ours);
    }
}

/// Whether a fault would reach our handler, and letting one in would deliver nothing of the host's. Without
/// that, nothing that may fault can be tried.
pub(super) fn catches_faults() -> bool {
    let is_ignored = |signal| in_kernel(signal).is_some_and(|it| it.sa_sigaction == SIG_IGN);
    let pending = os::pending_signals();
    [libc::SIGSEGV, libc::SIGBUS]
        .into_iter()
        .all(|it| !is_ignored(it) && pending & os::bit(it) == 0)
}

/// Makes faults reach our handler, whatever the host wanted. Only for a process that is ending.
pub(super) fn catch_faults() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        if in_kernel(signal).is_some_and(|it| [SIG_DFL, SIG_IGN].contains(&it.sa_sigaction)) {
            install(signal, &action(our_handler(), SA_SIGINFO | SA_ONSTACK | SA_RESTART, 0));
        }
    }
}

pub(super) fn our_handler() -> usize {
    machine::entry as *const () as usize
}

#[inline(never)]
fn in_kernel(signal: i32) -> Option<sigaction> {
    let mut current = action(SIG_DFL, 0, 0);
    // SAFETY: `current` outlives the call.
    (unsafe { real_sigaction(signal, core::ptr::null(), &mut current) } == 0).then_some(current)
}

/// Really installs an action.
pub(crate) fn install(signal: i32, action: &sigaction) -> Option<()> {
    // SAFETY: the action is whole.
    (unsafe { real_sigaction(signal, action, core::ptr::null_mut()) } == 0).then_some(())
}

/// # Safety
/// That of `sigaction`.
#[inline(never)]
unsafe fn real_sigaction(signal: i32, new: *const sigaction, old: *mut sigaction) -> i32 {
    type Function = unsafe extern "C" fn(i32, *const sigaction, *mut sigaction) -> i32;
    #[cfg(backend = "linux")]
    if !super::seccomp::allows(libc::SYS_rt_sigaction, &[signal as _, new as _, old as _, 8, 0, 0])
    {
        return -1;
    }
    // SAFETY: the word is 0 or the C library's `sigaction`, and the caller vouches for the pointers.
    unsafe {
        let real = core::mem::transmute::<usize, Option<Function>>(REAL_SIGACTION.load(SeqCst));
        real.unwrap_or(libc::sigaction)(signal, new, old)
    }
}

#[inline(never)]
pub(crate) fn action(handler: usize, flags: i32, mask: u64) -> sigaction {
    // SAFETY: zeros are a valid action.
    let mut action: sigaction = unsafe { core::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags, action.sa_mask) = (handler, flags, os::set_of(mask));
    action
}
