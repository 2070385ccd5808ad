//! The signal handler: the host's handler gets the first go, and only a death is reported.
//!
//! A host's handler may leave by `longjmp` or an exception, so these frames hold nothing to drop.

use core::sync::atomic::{AtomicBool, Ordering};

use libc::{SIG_DFL, SIG_IGN, SIGSYS, siginfo_t};

use super::machine::{self, Context};
use super::os::{self, syscall};
use super::{adopt, masks, stuck};
use crate::base::{Address, Memory};
use crate::handler::cause::Fault;
use crate::handler::chain::{is_during_own_step, is_inside_abort, report, was_raised_again};
use crate::handler::dispositions::{self, Disposition};
use crate::handler::notes::read_value;
use crate::handler::small_dump::RED_ZONE;
use crate::handler::{guard, offers, signal_stacks, turn};

/// Set under qemu-user and valgrind, which take a queued fault for one of their own.
pub(crate) static IS_EMULATED: AtomicBool = AtomicBool::new(false);

/// The loader has forgotten our module, so the host's unwinder cannot pass a frame of ours.
pub(crate) static IS_UNLOADED: AtomicBool = AtomicBool::new(false);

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
        os::set_default_action(signal);
        os::signal_thread(os::process_id(), os::thread_id(), signal).ok();
        return;
    };
    let is_fault = info.si_code > 0;
    let is_our_call = || signal == SIGSYS && (guard::is_active() || turn::is_dying());
    if adopt::answer(info, context)
        || (is_our_call() && fail_trapped_call(info, context))
        || is_during_own_step(signal, is_fault, context)
    {
        return;
    }
    if signal == libc::SIGSEGV && masks::make_real_in(context) {
        // The host has it blocked. The kernel would kill for a fault, and keep any other pending.
        os::mask_signals(libc::SIG_BLOCK, os::bit(signal));
        return if is_fault { die(signal, info, context) } else { raise_again(info) };
    }
    let host = dispositions::of(signal);
    let is_fatal = match host.handler() {
        // The first process of a namespace ignores what it has no handler for, unless it faulted.
        SIG_DFL => is_fault || os::process_id() != 1 || is_inside_abort(signal, context),
        SIG_IGN => is_fault || is_inside_abort(signal, context),
        // The kernel would have found no room for the host's handler either.
        _ if !move_to_own_stack(host, signal, info, context, (entry_sp, link)) => true,
        _ if IS_UNLOADED.load(Ordering::SeqCst) && context.starts_frame(entry_sp) => {
            if host.is_one_shot() {
                dispositions::spend(signal);
            }
            let [info, context] = [Address::of(info), Address::of(context)].map(|it| it.0 as usize);
            // SAFETY: the frame is whole, and the host installed this handler.
            unsafe { machine::enter(signal, info, context, entry_sp, link, host.handler()) }
        }
        _ => {
            offer(host, signal, info, context);
            is_inside_abort(signal, context) || (is_fault && was_raised_again(signal))
        }
    };
    if is_fatal {
        die(signal, info, context);
    }
}

/// Calls the host's handler. If the signal may be a death, we must see the handler fault or hang.
fn offer(host: Disposition, signal: i32, info: &mut siginfo_t, context: &mut Context) {
    let place = Address::of(context);
    let may_be_death = info.si_code > 0 || signal == libc::SIGABRT;
    let hides_mask = may_be_death && context.mask & os::bit(libc::SIGSEGV) == 0;
    if may_be_death {
        stuck::open(signal, place);
    }
    if hides_mask {
        masks::begin();
    }
    offers::make(host, signal, info, context);
    if hides_mask {
        masks::end();
    }
    stuck::close(place);
}

/// Where a seccomp filter answered a call with SIGSYS, makes it an error, which each call allows for.
pub(crate) fn fail_trapped_call(info: &siginfo_t, context: &mut Context) -> bool {
    let is_trapped = info.si_signo == SIGSYS && info.si_code > 0;
    if is_trapped {
        context.set_syscall_result(const { -libc::ENOSYS as i64 });
    }
    is_trapped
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
    let is_ours = signal_stacks::is_ours(&context.stack);
    if host.wants_signal_stack(is_ours) || !was_switched || !context.starts_frame(frame) {
        return true;
    }
    let size =
        (context.stack.ss_sp as usize).wrapping_add(context.stack.ss_size).wrapping_sub(frame);
    // The saved vector registers must stay aligned to 64 bytes.
    let distance =
        own_sp.wrapping_sub(RED_ZONE as usize).wrapping_sub(size).wrapping_sub(frame) & !63;
    let copy = frame.wrapping_add(distance);
    // The kernel answers EFAULT where we would fault, and grows the main thread's stack as we would.
    // SAFETY: it writes one word where the copy will go.
    let is_writable =
        |at: usize| unsafe { syscall!(SYS_rt_sigpending, at, 8) } != Err(libc::EFAULT);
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
        core::ptr::copy(frame as *const u8, copy as *mut u8, size);
        (*(moved(Address::of(context)) as *mut Context)).relocate(distance);
        let [info, context] = [Address::of(info), Address::of(context)].map(moved);
        machine::enter(signal, info, context, copy, link, on_signal as *const () as usize)
    }
}

/// Reports, then arranges for the return from the handler to end the process as the signal would have.
#[inline(never)]
fn die(signal: i32, info: &siginfo_t, context: &mut Context) {
    report(&context.registers(), |pid| fault(info, context, pid));
    // Queued again with its own `siginfo`, it arrives with the original registers, so the core dump
    // is the one there would have been. No other signal may get in first.
    os::mask_signals(libc::SIG_SETMASK, !os::bit(SIGSYS) | os::bit(signal));
    let is_default = os::set_default_action(signal);
    // Where `sigaction` is denied, the kernel still kills for a fault whose signal is blocked.
    context.mask = if is_default { !os::bit(signal) } else { u64::MAX };
    let process = os::process_id();
    if !is_default && info.si_code <= 0 {
        os::exit(signal.wrapping_add(128));
    } else if !is_default || process == 1 {
        // Only a real fault can kill now, so the instruction runs again. Most do so by themselves.
        match signal {
            libc::SIGTRAP if info.si_code > 0 => context.repeat_trap(),
            SIGSYS if info.si_code > 0 => {
                let number = fault(info, context, process).detail;
                context.repeat_syscall(number.into(), context.syscall_result() as u64);
            }
            _ => {}
        }
    } else {
        raise_again(info);
    }
}

fn raise_again(info: &siginfo_t) {
    if IS_EMULATED.load(Ordering::SeqCst) || os::queue_signal(os::thread_id(), info).is_err() {
        os::signal_thread(os::process_id(), os::thread_id(), info.si_signo).ok();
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
    let fields = unsafe { &*core::ptr::from_ref(info).cast::<Fields>() };
    let (is_fault, sender) = (info.si_code > 0, fields.address_or_sender as i32);
    Fault {
        signal: info.si_signo,
        code: info.si_code,
        address: Address(if is_fault { fields.address_or_sender } else { 0 }),
        access: context.access(),
        detail: if is_fault { fields.syscall } else { sender },
        raised: !is_fault && sender as u32 == pid,
        delivered: None,
    }
}

/// The signal's frame that has its `ucontext_t` at `context`.
#[inline(never)]
pub(crate) fn frame_at(memory: &dyn Memory, context: Address) -> Option<(siginfo_t, Context)> {
    let info = context + machine::INFO_FROM_CONTEXT as u64;
    // SAFETY: both are integers only, and the pointer in the context is never followed.
    unsafe { read_value(memory, info).zip(read_value(memory, context)) }
}
