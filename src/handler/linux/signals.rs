//! The signal handler: the host's handler gets the first go, and only a death is reported.
//!
//! A host's handler may leave by `longjmp` or an exception, so these frames hold nothing to drop.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use libc::{SIG_DFL, SIG_IGN, SIGABRT, siginfo_t};

use super::adopt;
use super::dispositions::{self, Disposition};
use super::machine::{self, Context};
use super::os::{self, syscall};
use crate::handler::cause::{Cause, Fault};
use crate::handler::guard::{self, OwnMemory};
use crate::handler::incident::{PLAN, Trigger};
use crate::handler::last_words;
use crate::handler::stage0::{RED_ZONE, Turn};
use crate::handler::walk::Trace;
use crate::process::Address;

/// How many calls of [`offer_to_host`] have not returned. While there are none, no `exit` is a death
/// by signal. One that left by `longjmp` stays counted.
pub(crate) static OPEN_OFFERS: AtomicUsize = AtomicUsize::new(0);

/// Reached from [`machine::entry`], which adds the stack pointer and link register it was entered with.
pub(super) unsafe extern "C-unwind" fn on_signal(
    signal: i32,
    info: *mut siginfo_t,
    context: *mut Context,
    entry_sp: usize,
    link: usize,
) {
    // SAFETY: the kernel, or a handler that chains to us, passes a real frame or null.
    let (Some(info), Some(context)) = (unsafe { (info.as_mut(), context.as_mut()) }) else {
        dispositions::set_default(signal);
        syscall!(SYS_tgkill, os::process_id(), os::thread_id(), signal).ok();
        return;
    };
    let is_fault = info.si_code > 0;
    if adopt::answer(info, context) || (is_fault && guard::recover(context)) {
        return;
    }
    let host = dispositions::of(signal);
    let is_fatal = match host.handler() {
        // The first process of a namespace ignores what it has no handler for, unless it faulted.
        SIG_DFL => is_fault || os::process_id() != 1 || is_inside_abort(signal, context),
        SIG_IGN => is_fault || is_inside_abort(signal, context),
        // The kernel would have found no room for the host's handler either.
        _ if !move_to_own_stack(host, signal, info, context, (entry_sp, link)) => true,
        _ => {
            offer_to_host(host, signal, info, context);
            is_inside_abort(signal, context) || (is_fault && was_raised_again(signal))
        }
    };
    if is_fatal {
        die(signal, info, context);
    }
}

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
        type Handler = unsafe extern "C-unwind" fn(i32, *mut siginfo_t, *mut Context);
        std::mem::transmute::<usize, Handler>(host.handler())(signal, info, context);
    }
    OPEN_OFFERS.fetch_sub(1, SeqCst);
}

/// A handler without `SA_ONSTACK` expects the thread's own stack, so this starts over there, on a copy
/// of the frame, as if the kernel had put it there. Returns true if no move is needed, and false if
/// the stack has no room.
fn move_to_own_stack(
    host: Disposition,
    signal: i32,
    info: &siginfo_t,
    context: &Context,
    (frame, link): (usize, usize),
) -> bool {
    let is_on_signal_stack =
        |address: usize| address.wrapping_sub(context.stack.ss_sp as usize) < context.stack.ss_size;
    let own_sp = context.sp().0 as usize;
    let was_switched = is_on_signal_stack(frame) && !is_on_signal_stack(own_sp);
    if host.wants_signal_stack() || !was_switched || !context.starts_frame(frame) {
        return true;
    }
    let size =
        (context.stack.ss_sp as usize).wrapping_add(context.stack.ss_size).wrapping_sub(frame);
    // The saved vector registers must stay aligned to 64 bytes.
    let distance =
        own_sp.wrapping_sub(RED_ZONE as usize).wrapping_sub(size).wrapping_sub(frame) & !63;
    let copy = frame.wrapping_add(distance);
    // The kernel answers EFAULT where we would fault, and grows the main thread's stack as we would.
    let is_writable = |address: usize| syscall!(SYS_rt_sigpending, address, 8).is_ok();
    let last_word = size.wrapping_sub(8);
    if !(0..last_word)
        .step_by(4096)
        .chain([last_word])
        .all(|offset| is_writable(copy.wrapping_add(offset)))
    {
        return false;
    }
    let moved = |address: Address| (address.0 as usize).wrapping_add(distance);
    // SAFETY: the copy lies below the red zone of a stack that this thread is not using meanwhile.
    unsafe {
        std::ptr::copy(frame as *const u8, copy as *mut u8, size);
        (*(moved(Address::of(context)) as *mut Context)).relocate(distance);
        machine::reenter(signal, moved(Address::of(info)), moved(Address::of(context)), copy, link)
    }
}

/// A handler that gives up often restores the default action and raises the signal again.
fn was_raised_again(signal: i32) -> bool {
    dispositions::of(signal).handler() == SIG_DFL && os::pending_signals() & os::bit(signal) != 0
}

/// When its signal does not kill, `abort` restores the default action behind our back and tries again.
#[inline(never)]
fn is_inside_abort(signal: i32, context: &Context) -> bool {
    let Some((plan, turn)) =
        PLAN.get().filter(|_| signal == SIGABRT).and_then(|plan| Some((plan, Turn::take()?)))
    else {
        return false;
    };
    let (start, end) = plan.landmarks.abort;
    let mut inside = false;
    turn.run(|_| {
        inside =
            Trace::of(&context.registers()).frames().take(6).any(|(pc, _)| start < pc && pc <= end)
    });
    turn.give_back();
    inside
}

/// Reports, then arranges for the return from the handler to end the process as the signal would have.
#[inline(never)]
fn die(signal: i32, info: &siginfo_t, context: &mut Context) {
    if let Some(turn) = Turn::take() {
        let describe = |incident: &mut crate::handler::incident::Incident, plan: &_| {
            incident.fault = fault(info, context, incident.pid);
            let cause = Cause::of(&incident.fault, &incident.registers, &OwnMemory);
            incident.kind = cause.kind();
            incident.message.print(format_args!("{cause}"));
            if signal == SIGABRT && incident.fault.raised {
                last_words::explain_abort(incident, plan);
            }
        };
        turn.report(Trigger::Signal, &context.registers(), describe, |_| {});
    }
    // Queued again with its own `siginfo`, it arrives with the original registers, so the core dump
    // is the one there would have been. No other signal may get in first.
    os::hold_signals();
    context.mask = !os::bit(signal);
    dispositions::set_default(signal);
    let (process, thread) = (os::process_id(), os::thread_id());
    if process == 1 {
        // Only a real fault can kill the first process of a namespace.
        match signal {
            libc::SIGTRAP if info.si_code > 0 => context.repeat_trap(),
            libc::SIGSYS if info.si_code > 0 => {
                context.repeat_syscall(
                    fault(info, context, 1).detail.into(),
                    context.syscall_result() as u64,
                );
            }
            _ => {}
        }
    } else if syscall!(SYS_rt_tgsigqueueinfo, process, thread, signal, std::ptr::from_ref(info))
        .is_err()
    {
        syscall!(SYS_tgkill, process, thread, signal).ok();
    }
}

/// Reads a signal frame of process `pid`.
pub(crate) fn fault(info: &siginfo_t, context: &Context, pid: u32) -> Fault {
    /// The start of `siginfo_t`'s union (Linux 6.1, include/uapi/asm-generic/siginfo.h).
    #[repr(C)]
    struct Fields {
        header: [i32; 4],
        address_or_sender: u64,
        syscall: i32,
    }
    // SAFETY: `siginfo_t` is 128 bytes of integers that start with these.
    let fields = unsafe { &*std::ptr::from_ref(info).cast::<Fields>() };
    let (is_fault, sender) = (info.si_code > 0, fields.address_or_sender as i32);
    Fault {
        signal: info.si_signo,
        code: info.si_code,
        address: Address(if is_fault { fields.address_or_sender } else { 0 }),
        access: context.access(),
        detail: if is_fault { fields.syscall } else { sender },
        raised: !is_fault && sender as u32 == pid,
    }
}

/// The handler inside our own child processes: a step that faults or runs out of time is
/// abandoned, and outside a step they end quietly, with no core dump.
pub(crate) fn exit_on_faults() {
    extern "C" fn on_fault(_signal: i32, _info: *mut siginfo_t, context: *mut Context) {
        // SAFETY: the kernel passes a real context.
        if !guard::recover(unsafe { &mut *context }) {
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
