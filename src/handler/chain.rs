//! What every system's signal handler does once the host has had its turn: tell a death, and report it.

use libc::{SIG_DFL, SIGABRT};

use super::cause::{Cause, Fault};
use super::guard::{self, OwnMemory};
use super::incident::{EXPLAIN_FAULT, Incident, Plan, Trigger};
use super::machine::Context;
use super::turn::{self, Turn};
use super::walk::Trace;
use super::{dispositions, last_words, os};
use crate::base::{Memory, Registers};

/// Deals with a signal that arrives while this thread is reporting. A fault or an abort is ours, and
/// abandons the step. One sent from outside can add nothing to a death that is under way.
pub(super) fn is_during_own_step(signal: i32, is_fault: bool, context: &mut Context) -> bool {
    match is_fault || signal == SIGABRT {
        true => guard::recover(context),
        false => guard::is_active() && turn::is_dying(),
    }
}

/// A handler that gives up often restores the default action and raises the signal again.
pub(super) fn was_raised_again(signal: i32) -> bool {
    dispositions::of(signal).handler() == SIG_DFL && os::pending_signals() & os::bit(signal) != 0
}

/// When its signal does not kill, `abort` restores the default action behind our back and tries again.
#[inline(never)]
pub(super) fn is_inside_abort(signal: i32, context: &Context) -> bool {
    signal == SIGABRT && Turn::ask(|plan| returns_to_abort(&context.registers(), plan))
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
    extern "C" fn on_fault(_signal: i32, _info: &libc::siginfo_t, context: &mut Context) {
        #[cfg(backend = "linux")]
        if super::signals::fail_trapped_call(_info, context) {
            return;
        }
        if !guard::recover(context) {
            os::exit(super::failure::EXIT_CRASHED);
        }
    }
    let action = dispositions::action(on_fault as *const () as usize, libc::SA_SIGINFO, 0);
    for signal in os::FATAL_SIGNALS.into_iter().chain([libc::SIGVTALRM]) {
        dispositions::install(signal, &action);
    }
    os::mask_signals(
        libc::SIG_SETMASK,
        !(os::fatal_signals() | os::bit(libc::SIGALRM) | os::bit(libc::SIGVTALRM)),
    );
}

/// Reports a death by a signal. `fault` is given the id of the process.
pub(super) fn report(registers: &Registers, fault: impl Fn(u32) -> Fault) {
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut Incident, plan: &_| {
            describe_fault(incident, fault(incident.pid), plan);
        };
        turn.report(Trigger::Signal, registers, describe, |_| {});
        turn.finish_dying();
    }
}

/// Gives the incident its kind and message.
pub(super) fn describe_fault(incident: &mut Incident, fault: Fault, plan: &Plan) {
    incident.fault = fault;
    // The kernel drops a signal's sender when it has no room to queue it.
    if (fault.signal, fault.detail) == (SIGABRT, 0) {
        incident.fault.raised |= returns_to_abort(&incident.registers, plan);
    }
    let cause = Cause::of(&incident.fault, &incident.registers, &OwnMemory);
    incident.kind = cause.kind();
    incident.message.print(format_args!("{cause}"));
    if let Some(explain) = EXPLAIN_FAULT.get() {
        explain(incident);
    }
    if fault.signal == SIGABRT && incident.fault.raised {
        last_words::explain_abort(incident, plan);
        super::vm_stderr::explain_abort(incident, plan);
    } else if cfg!(backend = "macos") && is_trap(&fault) {
        last_words::explain_c_library(incident, &OwnMemory, &plan.landmarks);
    }
}

/// The system libraries of macOS leave a message and trap, where others would abort.
fn is_trap(fault: &Fault) -> bool {
    fault.is_synchronous() && [libc::SIGTRAP, libc::SIGILL].contains(&fault.signal)
}
