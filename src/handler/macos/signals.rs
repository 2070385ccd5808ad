//! The signal handler: the host's handler gets the first go, and only a death is reported.
//!
//! Mach exception ports are left alone. They would come before the host's handlers, which use faults
//! on purpose, and they belong to debuggers and the system's own crash reporter.

use libc::{SIG_DFL, SIG_IGN, siginfo_t};

use super::machine::Context;
use super::os::{self, call};
use super::{adopt, mach};
use crate::base::Address;
use crate::handler::cause::Fault;
use crate::handler::chain::{is_during_own_step, is_inside_abort, report, was_raised_again};
use crate::handler::cpu::ARCH;
use crate::handler::darwin::fault::{self, ExceptionState, Info};
use crate::handler::{dispositions, offers};

/// A host's handler may leave by `longjmp` or an exception, so this frame holds nothing to drop.
///
/// # Safety
/// The arguments are those of an `SA_SIGINFO` handler.
pub(crate) unsafe extern "C-unwind" fn on_signal(
    signal: i32,
    raw_info: *mut siginfo_t,
    context: *mut Context,
) {
    // SAFETY: the kernel, or a handler that chains to us, passes a real frame or null.
    let (Some(&info), Some(context)) =
        (unsafe { (raw_info.cast::<Info>().as_ref(), context.as_mut()) })
    else {
        return raise_by_default(signal);
    };
    // Whether it is a fault can be misjudged, so in a step of ours any signal is taken for one.
    if adopt::answer(signal) || is_during_own_step(signal, true, context) {
        return;
    }
    let exception = context.machine().exception;
    // Hosts fault on purpose, so the page's protection is only asked for once it is a death.
    let is_fault = read(&info, exception, 0, |_| None).is_synchronous();
    let host = dispositions::of(signal);
    let is_fatal = match host.handler() {
        SIG_DFL => true,
        SIG_IGN => is_fault || is_inside_abort(signal, context),
        _ => {
            offers::make(host, signal, raw_info, context);
            is_inside_abort(signal, context) || (is_fault && was_raised_again(signal))
        }
    };
    if is_fatal {
        report(&context.registers(), |pid| read(&info, exception, pid, mach::protection));
        // Raised again, it arrives as this handler returns, with the original registers. No other
        // signal may get in first.
        os::hold_signals();
        context.0.uc_sigmask = os::set_of(!os::bit(signal));
        raise_by_default(signal);
    }
}

fn read(
    info: &Info,
    exception: ExceptionState,
    pid: u32,
    protection: fn(Address) -> Option<i32>,
) -> Fault {
    fault::fault(ARCH, info, exception, pid, protection).unwrap_or_default()
}

fn raise_by_default(signal: i32) {
    os::set_default_action(signal);
    // A worker of Grand Central Dispatch cannot be signalled, even by itself.
    if call!(pthread_kill(libc::pthread_self(), signal)) != Ok(0) {
        call!(kill(os::process_id() as i32, signal)).ok();
    }
}
