//! What every system's signal handler does: offer the signal to the host, and report a death.
//!
//! A host's handler may leave by `longjmp` or an exception, so these frames hold nothing to drop.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use libc::{SIG_DFL, SIGABRT, siginfo_t};

use super::cause::{Cause, Fault};
use super::dispositions::{self, Disposition};
use super::guard::{self, OwnMemory};
use super::incident::{Incident, PLAN, Plan, Trigger};
use super::machine::Context;
use super::stage0::{self, Turn};
use super::walk::Trace;
use super::{last_words, os};
use crate::process::{Memory, Registers};

/// How many calls of [`offer_to_host`] have not returned. While there are none, no `exit` is a death
/// by signal. One that left by `longjmp` stays counted.
pub(crate) static OPEN_OFFERS: AtomicUsize = AtomicUsize::new(0);

/// The exit hook looks for this function on the stack.
#[inline(never)]
pub(crate) fn offer_to_host(
    host: Disposition,
    signal: i32,
    info: *mut siginfo_t,
    context: *mut Context,
) {
    if host.is_one_shot() {
        dispositions::spend(signal);
    }
    OPEN_OFFERS.fetch_add(1, SeqCst);
    // SAFETY: the host installed this handler. One that takes a single argument ignores the others.
    unsafe {
        type Handler = super::host_fn!((i32, *mut siginfo_t, *mut Context));
        std::mem::transmute::<usize, Handler>(host.handler())(signal, info, context);
    }
    OPEN_OFFERS.fetch_sub(1, SeqCst);
    dispositions::reclaim(signal);
}

/// Deals with a signal that arrives while this thread is reporting. A fault or an abort is ours, and
/// abandons the step. One sent from outside can add nothing to a death that is under way.
pub(super) fn is_during_own_step(signal: i32, is_fault: bool, context: &mut Context) -> bool {
    match is_fault || signal == SIGABRT {
        true => guard::recover(context),
        false => guard::is_active() && stage0::is_dying(),
    }
}

/// A handler that gives up often restores the default action and raises the signal again.
pub(super) fn was_raised_again(signal: i32) -> bool {
    dispositions::of(signal).handler() == SIG_DFL && os::pending_signals() & os::bit(signal) != 0
}

/// When its signal does not kill, `abort` restores the default action behind our back and tries again.
#[inline(never)]
pub(super) fn is_inside_abort(signal: i32, context: &Context) -> bool {
    let Some((plan, turn)) =
        PLAN.get().filter(|_| signal == SIGABRT).and_then(|plan| Some((plan, Turn::take()?)))
    else {
        return false;
    };
    let mut inside = false;
    turn.run(|_| inside = returns_to_abort(&context.registers(), plan));
    turn.give_back();
    inside
}

fn returns_to_abort(registers: &Registers, plan: &Plan) -> bool {
    let (start, end) = plan.landmarks.abort;
    let (trace, returns_there) = (Trace::of(registers), |pc| start < pc && pc <= end);
    // musl has no unwind tables. Its `raise` keeps little on the stack, so that is searched.
    let mut words = (0..40u64).map(|index| registers.sp() + index.wrapping_mul(8));
    trace.frames().take(6).any(|(pc, _)| returns_there(pc))
        || (trace.frames().nth(1).is_none_or(|(_, is_guess)| is_guess)
            && words.any(|word| OwnMemory.read_address(word).is_some_and(returns_there)))
}

/// The handler inside our own child processes: a step that faults or runs out of time is
/// abandoned, and outside a step they end quietly, with no core dump.
pub(crate) fn exit_on_faults() {
    extern "C" fn on_fault(_signal: i32, _info: &siginfo_t, context: &mut Context) {
        #[cfg(backend = "linux")]
        if super::signals::fail_trapped_call(_info, context) {
            return;
        }
        if !guard::recover(context) {
            os::exit(super::launch::EXIT_CRASHED);
        }
    }
    for signal in os::FATAL_SIGNALS.into_iter().chain([libc::SIGVTALRM]) {
        dispositions::set_handler(signal, on_fault as *const () as usize);
    }
    os::mask_signals(
        libc::SIG_SETMASK,
        !(os::fatal_signals() | os::bit(libc::SIGALRM) | os::bit(libc::SIGVTALRM)),
    );
}

/// Reports the death. `fault` is given the id of the process.
pub(super) fn report(context: &Context, fault: impl Fn(u32) -> Fault) {
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut Incident, plan: &_| {
            incident.fault = fault(incident.pid);
            // The kernel drops a signal's sender when it has no room to queue it.
            if (incident.fault.signal, incident.fault.detail) == (SIGABRT, 0) {
                incident.fault.raised |= returns_to_abort(&incident.registers, plan);
            }
            let cause = Cause::of(&incident.fault, &incident.registers, &OwnMemory);
            incident.kind = cause.kind();
            incident.message.print(format_args!("{cause}"));
            if incident.fault.signal == SIGABRT && incident.fault.raised {
                last_words::explain_abort(incident, plan);
                super::vm_stderr::explain_abort(incident, plan);
            } else if cfg!(backend = "macos") && is_trap(&incident.fault) {
                last_words::explain_c_library(incident, &OwnMemory, &plan.landmarks);
            }
        };
        turn.report(Trigger::Signal, &context.registers(), describe, |_| {});
    }
}

/// The system libraries of macOS leave a message and trap, where others would abort.
fn is_trap(fault: &Fault) -> bool {
    fault.is_synchronous() && [libc::SIGTRAP, libc::SIGILL].contains(&fault.signal)
}
