//! Calls that end the process with no signal for our handler. Some are deaths: a host's fatal error, or
//! its signal handler giving up.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use crate::base::report::Kind;
use crate::base::{Address, Registers};
use crate::handler::cpu::{self, Call};
use crate::handler::incident::{Incident, Trigger};
use crate::handler::turn::{self, Turn};
use crate::handler::{offers, owner, provisional};

const FATAL_ERROR: &[u8] = b"the host exited after a fatal error";

/// Where Lean's library has its fatal function, and its size.
pub(crate) static LEAN_PANIC: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Runs inside `exit`, which a return from `main` reaches without our stand-in, as do `err` and `error`.
/// Only glibc passes the status.
pub(crate) extern "C" fn at_exit(_: usize, _status: i32) {
    if owner::is_this_process() {
        let registers = cpu::current_registers();
        leave(&registers);
        #[cfg(backend = "linux")]
        super::guest_exit::report_if_for_guest(
            &registers,
            cfg!(target_env = "gnu").then_some(_status),
        );
        provisional::withdraw_at_exit();
    }
}

/// Only one thread runs [`at_exit`], and a second would end the process under it.
pub(super) fn before_exit(call: &Call) {
    if owner::is_this_process() {
        leave(&call.caller());
        if call.arguments[0] as i32 == 1 && is_lean_panic(call.caller().pc()) {
            report(Kind::Abort, FATAL_ERROR, &call.caller());
        }
        #[cfg(backend = "linux")]
        super::guest_exit::report_if_guest(call);
    }
}

pub(super) fn before_immediate_exit(call: &Call) {
    if owner::is_this_process() {
        leave(&call.caller());
        #[cfg(backend = "linux")]
        super::guest_exit::report_if_guest(call);
        provisional::withdraw_at_exit();
    }
}

/// The reporter looks behind the handler, and describes the fault that it was called for.
fn leave(registers: &Registers) {
    turn::wait_if_dying();
    if offers::is_inside(registers) {
        report(Kind::Abort, FATAL_ERROR, registers);
    }
}

fn is_lean_panic(caller: Address) -> bool {
    let [start, size] = LEAN_PANIC.each_ref().map(|word| word.load(SeqCst));
    // A compiled Lean program exports nothing, but its fatal function has just printed this.
    #[cfg(backend = "linux")]
    if start == 0 {
        return crate::handler::modules::executable_refers_to(b"INTERNAL PANIC: ", caller);
    }
    caller - Address(start) < size
}

/// Reports a death that no signal will tell of. The host then goes on to its end.
pub(crate) fn report(kind: Kind, message: &[u8], registers: &Registers) {
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut Incident, _: &_| {
            incident.kind = kind;
            incident.message.push(message);
        };
        turn.report(Trigger::Exit, registers, describe, |_| {});
        turn.stand_down();
    }
}

#[cfg(backend = "linux")]
pub(super) use linux::*;

#[cfg(backend = "linux")]
mod linux {
    use libc::{SIG_DFL, SIG_IGN, SIGABRT};

    use super::*;
    use crate::handler::cause::Fault;
    use crate::handler::{chain, dispositions, masks, os, signal_stacks};

    /// The call may fail, so the watcher goes on.
    pub(crate) fn before_exec(call: &Call) {
        masks::make_real();
        if owner::is_this_process() {
            leave(&call.caller());
            provisional::withdraw_all();
        }
        dispositions::restore_ignored();
    }

    /// For `raise` and `pthread_kill`, whose signal is the argument numbered `NTH`.
    pub(crate) fn before_raise<const NTH: usize>(call: &Call) {
        before_signal(call.arguments.get(NTH).map_or(0, |&signal| signal as i32), call, || true);
    }

    pub(crate) fn before_kill(call: &Call) {
        let [process, signal, ..] = call.arguments;
        before_signal(signal as i32, call, || is_this_process(process));
    }

    pub(crate) fn before_syscall(number: libc::c_long, arguments: &[usize; 5], call: &Call) {
        let &[first, second, third, ..] = arguments;
        match number {
            libc::SYS_exit_group => {
                let mut exit = *call;
                exit.arguments[0] = first;
                before_immediate_exit(&exit);
            }
            libc::SYS_execve | libc::SYS_execveat => before_exec(call),
            libc::SYS_kill => before_signal(second as i32, call, || is_this_process(first)),
            libc::SYS_tgkill => before_signal(third as i32, call, || is_this_process(first)),
            libc::SYS_rt_sigprocmask => masks::make_real(),
            _ => {}
        }
    }

    fn is_this_process(target: usize) -> bool {
        target as i32 == 0 || (target as i32).unsigned_abs() == os::process_id()
    }

    /// A handler that sends its own process a signal that kills has given up.
    fn before_signal(signal: i32, call: &Call, is_for_us: impl Fn() -> bool) {
        use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
        let is_survived = [SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];
        let kills = (offers::any_open() || provisional::PRESSURE.stands())
            && (1..32).contains(&signal)
            && !is_survived.contains(&signal)
            && is_for_us()
            && owner::is_this_process()
            && os::process_id() != 1
            && handler_of(signal) == Some(SIG_DFL);
        if !kills {
            return;
        }
        masks::make_real();
        // Node and many others answer SIGTERM by tidying up and raising it again, inside their handler.
        if [libc::SIGTERM, libc::SIGINT, libc::SIGHUP].contains(&signal) {
            provisional::PRESSURE.withdraw();
        }
        if !offers::any_open() {
            return;
        }
        if !os::FATAL_SIGNALS.contains(&signal) {
            // A blocked signal may be one that the host waits for.
            if !is_blocked(signal) {
                leave(&call.caller());
            }
        } else if is_on_hosts_signal_stack() && !is_blocked(signal) {
            report_ahead(signal, call);
        }
    }

    /// A blocked or ignored SIGABRT never reaches our handler: `abort` restores the default action first.
    pub(crate) fn before_abort_raises(call: &Call) {
        if is_blocked(SIGABRT) {
            report_ahead(SIGABRT, call);
        } else {
            before_abort(call);
        }
    }

    #[inline(never)]
    pub(crate) fn before_abort(call: &Call) {
        let is_unseen = match handler_of(SIGABRT) {
            Some(SIG_IGN) => true,
            Some(SIG_DFL) => is_blocked(SIGABRT) || is_on_hosts_signal_stack(),
            _ => false,
        };
        if is_unseen {
            report_ahead(SIGABRT, call);
        }
    }

    /// Reports a signal that is about to kill, and leaves it to the kernel.
    #[inline(never)]
    fn report_ahead(signal: i32, call: &Call) {
        let (code, raised) = (libc::SI_TKILL, true);
        let fault = |pid| Fault { signal, code, raised, detail: pid as i32, ..Fault::default() };
        chain::report(&call.caller(), fault);
        os::set_default_action(signal);
    }

    /// The host sized it for one signal. A second, for our handler, might change how the process ends.
    fn is_on_hosts_signal_stack() -> bool {
        let stack = os::signal_stack();
        stack.ss_flags & libc::SS_ONSTACK != 0 && !signal_stacks::is_ours(&stack)
    }

    fn handler_of(signal: i32) -> Option<usize> {
        dispositions::as_host_sees(signal).map(|action| action.sa_sigaction)
    }

    fn is_blocked(signal: i32) -> bool {
        os::mask_signals(libc::SIG_BLOCK, 0) & os::bit(signal) != 0
    }
}
