//! Alternate stacks for the threads that were there first.
//!
//! Only a thread can set its own. One that was already running at `init` does so here, in a signal
//! that it must not notice: the system call that the signal interrupted is carried on.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;

use super::machine::{Context, SYSCALL_INSTRUCTION};
use super::os::{self, syscall};
use crate::handler::signal_stacks::{KEY, replacement_for};
use crate::process::Address;

/// A system call that a thread was seen to be blocked in.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockedCall {
    pub number: i64,
    pub arguments: [u64; 4],
    pub sp: Address,
    pub pc: Address,
}

/// One for each thread that `init` found. A thread reads its own whenever it next runs.
pub(crate) static QUESTIONS: OnceCell<Vec<Question>> = OnceCell::new();

#[derive(Default)]
pub(crate) struct Question {
    /// 0 before the thread is asked, and after it has answered.
    thread: AtomicU64,
    call: OnceCell<BlockedCall>,
}

/// The `siginfo_t` of the request, as `sigqueue` lays it out.
#[repr(C)]
struct Request {
    signal: i32,
    magic: i32,
    code: i32,
    sender: [u32; 3],
    question: usize,
    rest: [u64; 12],
}

/// In `si_errno`, which `sigqueue` leaves zero.
pub(crate) const MAGIC: i32 = 0x6c61_7374;

/// How a call that a signal has cut short is carried on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resume {
    /// Make it again: it has no timeout, or the kernel has written back what is left.
    Repeat,
    /// The kernel remembers what is left until the handler returns, so finish it inside.
    Continue,
    /// Report a wake-up, which every user of a futex allows for.
    Wake,
}

/// `None` for a call that cannot be carried on exactly. Such a thread is left alone.
pub(crate) fn way_to_resume(number: i64, [_, second, third, fourth]: [u64; 4]) -> Option<Resume> {
    /// A repeated `epoll_wait` starts its timeout over, so it can be this much late.
    const SHORT_TIMEOUT_MS: i32 = 100;
    let waits_for_all = |flags: u64| flags as i32 & libc::MSG_WAITALL != 0;
    match number {
        libc::SYS_futex => Some(Resume::Wake),
        libc::SYS_clock_nanosleep if second as i32 & libc::TIMER_ABSTIME != 0 => {
            Some(Resume::Repeat)
        }
        libc::SYS_clock_nanosleep | libc::SYS_nanosleep | libc::SYS_restart_syscall => {
            Some(Resume::Continue)
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => Some(Resume::Continue),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => Some(Resume::Repeat),
        _ if is_epoll_wait(number) => (fourth as i32 <= SHORT_TIMEOUT_MS).then_some(Resume::Repeat),
        libc::SYS_recvfrom => (!waits_for_all(fourth)).then_some(Resume::Repeat),
        libc::SYS_recvmsg => (!waits_for_all(third)).then_some(Resume::Repeat),
        libc::SYS_ppoll
        | libc::SYS_pselect6
        | libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_wait4
        | libc::SYS_waitid
        | libc::SYS_flock
        | libc::SYS_sched_yield
        | libc::SYS_mmap
        | libc::SYS_munmap
        | libc::SYS_mprotect
        | libc::SYS_madvise
        | libc::SYS_clone
        | libc::SYS_clone3 => Some(Resume::Repeat),
        _ => None,
    }
}

pub(crate) fn is_epoll_wait(number: i64) -> bool {
    #[cfg(target_arch = "x86_64")]
    if number == libc::SYS_epoll_wait {
        return true;
    }
    number == libc::SYS_epoll_pwait
}

/// Sends `signal` to a thread, with the index of its entry in [`QUESTIONS`].
pub(crate) fn ask(question: usize, thread: u64, signal: i32, call: BlockedCall) -> Option<()> {
    let entry = QUESTIONS.get()?.get(question)?;
    entry.call.set(call).ok()?;
    entry.thread.store(thread, SeqCst);
    let (code, sender) = (libc::SI_QUEUE, [0, os::process_id(), 0]);
    let request = Request { signal, magic: MAGIC, code, sender, question, rest: [0; 12] };
    let sent = syscall!(SYS_rt_tgsigqueueinfo, sender[1], thread, signal, &raw const request);
    sent.map(drop).map_err(|_| entry.thread.store(0, SeqCst)).ok()
}

fn question_in(info: &libc::siginfo_t) -> Option<&'static Question> {
    // SAFETY: both are 128 bytes of integers.
    let request = unsafe { &*std::ptr::from_ref(info).cast::<Request>() };
    match (request.code, request.magic, request.sender[1]) {
        (libc::SI_QUEUE, MAGIC, sender) if sender == os::process_id() => {
            QUESTIONS.get()?.get(request.question)
        }
        // Past `RLIMIT_SIGPENDING`, the kernel delivers the signal and drops all that it said.
        (libc::SI_USER, 0, 0) => {
            let thread = os::thread_id();
            QUESTIONS.get()?.iter().find(|question| question.thread.load(SeqCst) == thread)
        }
        _ => None,
    }
}

/// Serves the signal if it is our request, and says whether it was.
pub(super) fn answer(info: &libc::siginfo_t, context: &mut Context) -> bool {
    let Some(question) = question_in(info) else { return false };
    question.thread.store(0, SeqCst);
    // glibc allocates for keys from 32 on. Without the key, the stack outlives its thread.
    let can_own = KEY.load(SeqCst) < 32;
    if let Some(stack) = replacement_for(&context.stack, can_own) {
        // The return from the signal installs what the context says.
        context.stack = stack;
    }
    resume(&question.call.get().copied().unwrap_or_default(), context);
    true
}

pub(super) fn was_cut_short(context: &Context) -> bool {
    context.syscall_result().wrapping_neg() == i64::from(libc::EINTR)
}

/// Carries on the system call, if any, that our signal interrupted.
pub(super) fn resume(seen: &BlockedCall, context: &mut Context) {
    let instruction = (context.pc() - SYSCALL_INSTRUCTION.len() as u64).0
        as *const [u8; SYSCALL_INSTRUCTION.len()];
    let is_where_seen = (seen.pc, seen.sp) == (context.pc(), context.sp());
    let is_after_call = || {
        // SAFETY: the bytes are on the page that the thread is running.
        context.pc().0 % 4096 >= 8 && unsafe { instruction.read() } == SYSCALL_INSTRUCTION
    };
    if !was_cut_short(context) || !(is_where_seen || is_after_call()) {
        return;
    }
    let call = match is_where_seen {
        true => Some((seen.number, seen.arguments)),
        // SAFETY: the instruction was just checked.
        false => unsafe { context.last_syscall() },
    };
    // With nothing to continue, the kernel answers EINTR again.
    let way = call.map_or(Resume::Continue, |(number, arguments)| {
        way_to_resume(number, arguments).unwrap_or(Resume::Repeat)
    });
    match (way, call) {
        (Resume::Repeat, Some((number, [first, ..]))) => context.repeat_syscall(number, first),
        (Resume::Wake, _) => context.set_syscall_result(0),
        _ => {
            os::mask_signals(libc::SIG_SETMASK, context.mask);
            let result = syscall!(SYS_restart_syscall);
            context.set_syscall_result(
                result.map_or_else(|errno| i64::from(errno).wrapping_neg(), |value| value as i64),
            );
        }
    }
}
