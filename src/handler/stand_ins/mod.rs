//! What the host reaches in place of some functions of the C library.
//!
//! Most are preambles: a few instructions of ours run, and then the real function is jumped to with
//! the same arguments, stack and return address. Only the functions that give back a handler or an
//! alternate stack are replaced.

mod actions;
#[cfg(backend = "linux")]
pub(crate) mod assertions;
pub(crate) mod endings;
#[cfg(backend = "linux")]
pub(crate) mod guest_exit;
#[cfg(backend = "linux")]
mod sandbox;
pub(crate) mod threads;
pub(crate) mod vm_stdio;

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

#[cfg(backend = "linux")]
pub(crate) use self::actions::ASK_FOR_NOTES;
use super::cpu::{self, Call, Preamble};
use super::{dispositions, signal_stacks};

pub(crate) struct StandIn {
    pub name: &'static CStr,
    pub function: unsafe extern "C" fn(),
    /// Must be given the C library's function before anything is bound to ours.
    pub real: &'static AtomicUsize,
}

/// # Safety
/// `address` is a [`StandIn::real`], and `F` is the type of that function.
pub(super) unsafe fn real<F>(address: &AtomicUsize) -> F {
    // SAFETY: a stand-in is only bound once the real function's address is stored.
    unsafe { core::mem::transmute_copy(&address.load(SeqCst)) }
}

/// A stand-in that runs `$before` on the [`Call`], and then goes on to the real function.
macro_rules! preamble {
    ($name:literal, $before:expr $(, gap = $gap:expr)?) => {{
        static REAL: AtomicUsize = AtomicUsize::new(0);
        struct Before;
        impl Preamble for Before {
            $(const GAP: usize = $gap;)?

            extern "C" fn run(call: &mut Call) -> usize {
                ($before)(call);
                REAL.load(SeqCst)
            }
        }
        StandIn { name: $name, function: cpu::after_preamble::<Before>, real: &REAL }
    }};
}

macro_rules! replacement {
    ($name:literal, $function:expr, $real:expr) => {
        StandIn {
            name: $name,
            // SAFETY: only its address is used.
            function: unsafe {
                core::mem::transmute::<*const (), unsafe extern "C" fn()>($function as *const ())
            },
            real: $real,
        }
    };
}

/// For stand-ins that make the system call themselves.
static UNUSED: AtomicUsize = AtomicUsize::new(0);

pub(crate) static ON_EVERY_SYSTEM: [StandIn; 6] = [
    replacement!(c"sigaction", actions::host_sigaction, &dispositions::REAL_SIGACTION),
    replacement!(c"signal", actions::host_signal, &actions::REAL_SIGNAL),
    replacement!(c"sigaltstack", signal_stacks::host_sigaltstack, &signal_stacks::REAL_SIGALTSTACK),
    preamble!(c"exit", endings::before_exit),
    preamble!(c"_exit", endings::before_immediate_exit),
    preamble!(c"_Exit", endings::before_immediate_exit),
];

#[cfg(backend = "linux")]
pub(crate) use linux::*;

#[cfg(backend = "linux")]
mod linux {
    use super::*;
    use crate::handler::masks;

    pub(crate) static ON_LINUX: [StandIn; 23] = [
        replacement!(c"bsd_signal", actions::host_signal, &UNUSED),
        replacement!(c"sysv_signal", actions::host_sysv_signal, &UNUSED),
        replacement!(c"__sysv_signal", actions::host_sysv_signal, &actions::REAL_SYSV_SIGNAL),
        replacement!(c"sigset", actions::host_sigset, &actions::REAL_SIGSET),
        preamble!(c"pthread_create", threads::before_create),
        preamble!(c"pthread_sigmask", |_| masks::make_real()),
        preamble!(c"sigprocmask", |_| masks::make_real()),
        // The other ways in which a handler can end the process.
        preamble!(c"quick_exit", endings::before_immediate_exit),
        preamble!(c"raise", endings::before_raise::<0>),
        preamble!(c"pthread_kill", endings::before_raise::<1>),
        preamble!(c"kill", endings::before_kill),
        preamble!(c"execve", endings::before_exec),
        preamble!(c"execv", endings::before_exec),
        preamble!(c"execvp", endings::before_exec),
        preamble!(c"execl", endings::before_exec),
        preamble!(c"execle", endings::before_exec),
        preamble!(c"execlp", endings::before_exec),
        preamble!(c"fexecve", endings::before_exec),
        // The calls that our threads would be in the way of.
        preamble!(c"prctl", |call: &Call| sandbox::before(libc::SYS_prctl, &call.arguments)),
        preamble!(c"unshare", |call: &Call| sandbox::before(libc::SYS_unshare, &call.arguments)),
        preamble!(c"capset", |call: &Call| sandbox::before(libc::SYS_capset, &call.arguments)),
        preamble!(c"setns", |call: &Call| sandbox::before(libc::SYS_setns, &call.arguments)),
        preamble!(c"syscall", before_syscall),
    ];

    /// For the call of `raise` inside `abort`, which the C library's own checks come to as well.
    /// What lies just below the stack pointer may tell the cause of the abort, so it is kept.
    pub(crate) static RAISE_IN_ABORT: StandIn =
        preamble!(c"raise", endings::before_abort_raises, gap = 256);
    /// Where that call cannot be changed.
    pub(crate) static ABORT: StandIn = preamble!(c"abort", endings::before_abort, gap = 384);
    /// Where the C library keeps no message of an abort.
    pub(crate) static ASSERT_FAIL: StandIn =
        replacement!(c"__assert_fail", assertions::host_assert_fail, &assertions::REAL_ASSERT_FAIL);

    fn before_syscall(call: &Call) {
        let [number, arguments @ ..] = &call.arguments;
        sandbox::before(*number as _, arguments);
        endings::before_syscall(*number as _, arguments, call);
    }
}
