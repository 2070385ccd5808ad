//! Alternate stacks for the threads that were there first.
//!
//! Only a thread can set its own. One that was already running at `init` does so here, in a signal
//! that it must not notice. A sleeping thread is sent it if its call can be carried on exactly. A running
//! one may be inside any call, so it gets it from a timer that only counts time outside the kernel.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::blocked::{BlockedCall, Resume};
use super::machine::{Context, SYSCALL_INSTRUCTION};
use super::os::{self, syscall};
use crate::base::once::Once;
use crate::handler::signal_stacks::{KEY, replacement_for};

/// One for each thread that `init` found. A thread reads its own whenever it next runs.
static REQUESTS: (AtomicPtr<Request>, AtomicUsize) =
    (AtomicPtr::new(core::ptr::dangling_mut()), AtomicUsize::new(0));

/// All zeros is one that has not been made.
pub(crate) struct Request {
    /// 0 before the thread is asked, and after it has answered.
    thread: AtomicU64,
    call: Once<BlockedCall>,
}

/// A `siginfo_t`, as `sigqueue` and timers lay it out.
#[repr(C)]
struct Info {
    signal: i32,
    error: i32,
    code: i32,
    sender: [u32; 3],
    value: usize,
    rest: [u64; 12],
}

/// In `si_errno`, which `sigqueue` leaves zero.
pub(crate) const MAGIC: i32 = 0x6c61_7374;

/// Makes room for `count` requests, which is never given back.
pub(crate) fn requests(count: usize) -> &'static [Request] {
    if let Ok(start) = os::map_pages(count.saturating_mul(size_of::<Request>())) {
        REQUESTS.0.store(start as *mut Request, SeqCst);
        REQUESTS.1.store(count, SeqCst);
    }
    all()
}

fn all() -> &'static [Request] {
    let count = REQUESTS.1.load(SeqCst);
    // SAFETY: the count is stored after the pages, which stay mapped. Zeros are valid requests.
    unsafe { core::slice::from_raw_parts(REQUESTS.0.load(SeqCst), count) }
}

/// Sends a request's signal when its thread next runs its own code for a tick of the clock.
pub(crate) struct Timer(i32);

impl Request {
    pub fn is_open(&self) -> bool {
        self.thread.load(SeqCst) != 0
    }

    pub fn send_now(&self, thread: u64, signal: i32, call: BlockedCall) {
        self.call.set(call);
        self.thread.store(thread, SeqCst);
        let (code, sender, value) = (libc::SI_QUEUE, [0, os::process_id(), 0], self.address());
        let info = Info { signal, error: MAGIC, code, sender, value, rest: [0; 12] };
        // SAFETY: both are 128 bytes of integers.
        let info = unsafe { core::mem::transmute::<Info, libc::siginfo_t>(info) };
        os::queue_signal(thread, &info).map_err(|_| self.thread.store(0, SeqCst)).ok();
    }

    pub fn send_outside_kernel(&self, thread: u64, signal: i32) -> Option<Timer> {
        // `MAKE_THREAD_CPUCLOCK(thread, CPUCLOCK_VIRT)`: Linux 6.1, include/linux/posix-timers.h.
        let (clock, mut id, at_once) = (!(thread as i32) << 3 | 5, 0i32, [0u64, 0, 0, 1]);
        // SAFETY: the event is plain data, and all three outlive the calls.
        unsafe {
            let mut event: libc::sigevent = core::mem::zeroed();
            (event.sigev_signo, event.sigev_value.sival_ptr) = (signal, self.address() as _);
            (event.sigev_notify, event.sigev_notify_thread_id) =
                (libc::SIGEV_THREAD_ID, thread as _);
            syscall!(SYS_timer_create, clock, &raw const event, &raw mut id).ok()?;
            let timer = Timer(id);
            self.thread.store(thread, SeqCst);
            syscall!(SYS_timer_settime, id, 0, at_once.as_ptr(), 0).ok().map(|_| timer)
        }
    }

    fn address(&self) -> usize {
        core::ptr::from_ref(self) as usize
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is this value's own.
        unsafe { syscall!(SYS_timer_delete, self.0) }.ok();
    }
}

fn request_in(info: &libc::siginfo_t) -> Option<&'static Request> {
    // SAFETY: both are 128 bytes of integers.
    let info = unsafe { &*core::ptr::from_ref(info).cast::<Info>() };
    match (info.code, info.error, info.sender[1]) {
        (libc::SI_QUEUE, MAGIC, _) | (libc::SI_TIMER, ..) => {
            all().iter().find(|request| request.address() == info.value)
        }
        // Past `RLIMIT_SIGPENDING`, the kernel delivers the signal and drops all that it said.
        (libc::SI_USER, 0, 0) => {
            let thread = os::thread_id();
            all().iter().find(|request| request.thread.load(SeqCst) == thread)
        }
        _ => None,
    }
}

/// Serves the signal if it is our request, and says whether it was.
pub(super) fn answer(info: &libc::siginfo_t, context: &mut Context) -> bool {
    let Some(request) = request_in(info) else { return false };
    request.thread.store(0, SeqCst);
    crate::handler::hang::list_this_thread();
    // glibc allocates for keys from 32 on. Without the key, the stack outlives its thread.
    let can_own = KEY.load(SeqCst) < 32;
    if let Some(stack) = replacement_for(&context.stack, can_own) {
        // The return from the signal installs what the context says.
        context.stack = stack;
    }
    if let Some(seen) = request.call.get().filter(|_| info.si_code != libc::SI_TIMER) {
        resume(seen, context);
    }
    true
}

/// Carries on the system call, if any, that our signal interrupted.
fn resume(seen: &BlockedCall, context: &mut Context) {
    let instruction = (context.pc() - SYSCALL_INSTRUCTION.len() as u64).0
        as *const [u8; SYSCALL_INSTRUCTION.len()];
    let was_cut_short = context.syscall_result().wrapping_neg() == i64::from(libc::EINTR);
    let is_where_seen = (seen.pc, seen.sp) == (context.pc(), context.sp());
    let is_after_call = || {
        // SAFETY: the bytes are on the page that the thread is running.
        context.pc().0 % 4096 >= 8 && unsafe { instruction.read() } == SYSCALL_INSTRUCTION
    };
    if !was_cut_short || !(is_where_seen || is_after_call()) {
        return;
    }
    // The thread may have woken, and made another call, between our look and our signal.
    let call = match is_where_seen {
        true => Some(*seen),
        // SAFETY: the instruction was just checked.
        false => unsafe { context.last_syscall() },
    };
    match call.filter(|call| call.usual_way_to_resume() != Some(Resume::Continue)) {
        Some(call) => context.repeat_syscall(call.number, call.arguments[0]),
        // With nothing to continue, the kernel answers EINTR again.
        None => {
            os::mask_signals(libc::SIG_SETMASK, context.mask);
            // SAFETY: it finishes the thread's own call.
            let result = unsafe { syscall!(SYS_restart_syscall) };
            context.set_syscall_result(
                result.map_or_else(|errno| i64::from(errno).wrapping_neg(), |value| value as i64),
            );
        }
    }
}
