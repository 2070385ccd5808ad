//! Holds running threads still, in a signal handler, while a report of memory pressure is written.
//!
//! The reporter stops them too, but it takes milliseconds to start, and a thread can take megabytes
//! in each. A held thread also shows its registers where ptrace is forbidden.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::time::Duration;
use std::{mem, ptr};

use super::adopt::{self, BlockedCall};
use super::machine::Context;
use super::os::{self, syscall};
use super::tripwire;
use crate::handler::pressure::SEATS;
use crate::process::{Address, Registers};

/// Ignored by default, so one that arrives after we have left does nothing.
const SIGNALS: [i32; 2] = [tripwire::SIGNAL, libc::SIGWINCH];
/// How long a thread that stopped by itself waits for the watcher to begin a [`Hold`].
const SHORT_STAY_SECONDS: u32 = 5;

struct Seat {
    /// The thread stays for as long as this is its id.
    thread: AtomicU32,
    context: AtomicPtr<Context>,
}

static TABLE: [Seat; SEATS] =
    [const { Seat { thread: AtomicU32::new(0), context: AtomicPtr::new(ptr::null_mut()) } }; SEATS];
static LONGEST_STAY_SECONDS: AtomicU32 = AtomicU32::new(SHORT_STAY_SECONDS);
static ARRIVALS: AtomicU32 = AtomicU32::new(0);
static RESUMING: AtomicU32 = AtomicU32::new(0);

/// A signal that has our handler until this is dropped.
pub(crate) struct Loan {
    signal: i32,
    before: libc::sigaction,
}

impl Loan {
    /// `None` if the host has a handler for it.
    pub fn of(signal: i32) -> Option<Self> {
        let is_free = |action: libc::sigaction| {
            [libc::SIG_DFL, libc::SIG_IGN, handler()].contains(&action.sa_sigaction)
        };
        // SAFETY: `sigaction` is plain data.
        let mut ours: libc::sigaction = unsafe { mem::zeroed() };
        ours.sa_sigaction = handler();
        // The BEAM's JIT runs on stacks too small for a signal frame.
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        // SAFETY: the set is ours. The C library leaves out its own signals, which `setuid` waits for.
        unsafe { libc::sigfillset(&mut ours.sa_mask) };
        Some(Self { signal, before: replace_if(signal, is_free, &ours)? })
    }

    /// Whether the host has set the signal's action since.
    pub fn is_taken_over(&self) -> bool {
        swap_action(self.signal, None).sa_sigaction != handler()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        replace_if(self.signal, |action| action.sa_sigaction == handler(), &self.before);
    }
}

/// Threads stay held until this is dropped. Its owner must not allocate meanwhile, since a held
/// thread may own any lock. There is one at a time.
pub(crate) struct Hold(Loan);

impl Hold {
    /// Borrows a signal that the host has no handler for. Threads leave by themselves after `limit`.
    pub fn begin(limit: Duration) -> Option<Self> {
        let loan = SIGNALS.into_iter().find_map(Loan::of)?;
        let stay = (limit.as_secs() as u32).saturating_add(SHORT_STAY_SECONDS);
        LONGEST_STAY_SECONDS.store(stay, SeqCst);
        Some(Self(loan))
    }

    /// Tells a thread to stop before its next instruction, unless it has `blocked` our signal.
    pub fn add(&self, thread: u32, blocked: u32) {
        let signal = self.0.signal;
        let is_open = u64::from(blocked) & os::bit(signal) == 0 || tripwire::is_wired(thread);
        if is_open && !is_held(thread) && take_seat(thread) {
            syscall!(SYS_tgkill, os::process_id(), thread, signal).ok();
        }
    }

    /// Waits a while for a thread to arrive, and returns whether `thread` is no longer on its way.
    pub fn wait_for(&self, thread: u32, timeout: Duration) -> bool {
        let arrivals = ARRIVALS.load(SeqCst);
        let is_awaited = || seat_of(thread).is_some_and(|seat| seat.context.load(SeqCst).is_null());
        if is_awaited() {
            wait_while(&ARRIVALS, arrivals, timeout);
        }
        !is_awaited()
    }

    /// Lets a thread go if the signal found it in a wait or just out of one, and says so.
    pub fn let_go_if_waiting(&self, thread: u32) -> bool {
        /// A call that brought in a page answers with an address or a length.
        const PAGE: i64 = 4096;
        // SAFETY: the context is in the signal frame of a thread that has not left the handler.
        let context =
            seat_of(thread).and_then(|seat| unsafe { seat.context.load(SeqCst).as_ref() });
        let was_waiting =
            context.is_some_and(|it| it.syscall_result() < PAGE && adopt::is_after_call(it));
        if was_waiting {
            TABLE.iter().filter(|seat| seat.thread.load(SeqCst) == thread).for_each(Seat::clear);
        }
        was_waiting
    }

    /// Each thread that has arrived, and its signal context.
    pub fn contexts(&self) -> [(u32, Address); SEATS] {
        TABLE.each_ref().map(|seat| match seat.context.load(SeqCst) {
            context if context.is_null() => (0, Address(0)),
            context => (seat.thread.load(SeqCst), Address::of(context)),
        })
    }

    /// What a thread was doing when the signal came.
    pub fn registers(&self, thread: u32) -> Option<Registers> {
        // SAFETY: the context is in the signal frame of a thread that has not left the handler.
        unsafe { seat_of(thread)?.context.load(SeqCst).as_ref() }.map(Context::registers)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        LONGEST_STAY_SECONDS.store(SHORT_STAY_SECONDS, SeqCst);
        release_all();
    }
}

impl Seat {
    fn clear(&self) {
        self.context.store(ptr::null_mut(), SeqCst);
        self.thread.store(0, SeqCst);
        wake(&self.thread);
    }
}

/// Whether a thread has stopped, or was told to.
pub(crate) fn is_held(thread: u32) -> bool {
    seat_of(thread).is_some()
}

/// Whether a thread is finishing, inside our handler, a sleep that we cut short.
pub(crate) fn is_anyone_resuming() -> bool {
    RESUMING.load(SeqCst) != 0
}

pub(crate) fn release_all() {
    TABLE.iter().filter(|seat| seat.thread.load(SeqCst) != 0).for_each(Seat::clear);
}

fn take_seat(thread: u32) -> bool {
    TABLE.iter().any(|seat| seat.thread.compare_exchange(0, thread, SeqCst, SeqCst).is_ok())
}

fn seat_of(thread: u32) -> Option<&'static Seat> {
    TABLE.iter().find(|seat| seat.thread.load(SeqCst) == thread)
}

/// Sets a signal's action if the present one is `expected`, and returns that.
fn replace_if(
    signal: i32,
    expected: impl Fn(libc::sigaction) -> bool,
    new: &libc::sigaction,
) -> Option<libc::sigaction> {
    let before = expected(swap_action(signal, None)).then(|| swap_action(signal, Some(new)))?;
    if !expected(before) {
        // The host set it between our two calls.
        swap_action(signal, Some(&before));
    }
    expected(before).then_some(before)
}

fn swap_action(signal: i32, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: `sigaction` is plain data, and a new action is ours or one that the kernel gave.
    unsafe {
        let mut old = mem::zeroed();
        libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old);
        old
    }
}

fn handler() -> usize {
    on_signal as *const () as usize
}

extern "C" fn on_signal(_signal: i32, info: *mut libc::siginfo_t, context: *mut Context) {
    let thread = os::thread_id() as u32;
    // SAFETY: the kernel passed a real `siginfo_t` and context.
    let (code, was_asleep) = unsafe { ((*info).si_code, adopt::was_cut_short(&*context)) };
    let wait = || {
        let is_seated = is_held(thread) || take_seat(thread);
        tripwire::call_watcher();
        is_seated && stay(thread, context)
    };
    // After a CPU timer's signal, a call that was cut short is the work of one of the host's.
    let is_our_doing = code != libc::SI_TIMER || tripwire::trip(thread, was_asleep, wait);
    stay(thread, context);
    if is_our_doing {
        RESUMING.fetch_add(1, SeqCst);
        // SAFETY: the kernel passed a real context, which the watcher no longer reads.
        adopt::resume(&BlockedCall::default(), unsafe { &mut *context });
        RESUMING.fetch_sub(1, SeqCst);
    }
}

/// Waits for as long as the thread has a seat. False if it had to give up.
fn stay(thread: u32, context: *mut Context) -> bool {
    let Some(seat) = seat_of(thread) else { return true };
    seat.context.store(context, SeqCst);
    ARRIVALS.fetch_add(1, SeqCst);
    wake(&ARRIVALS);
    let arrived = os::uptime();
    let longest = || Duration::from_secs(LONGEST_STAY_SECONDS.load(SeqCst).into());
    while seat.thread.load(SeqCst) == thread
        && let Some(left) = arrived.saturating_add(longest()).checked_sub(os::uptime())
    {
        // The seat may have been cleared and given to this thread again.
        seat.context.store(context, SeqCst);
        wait_while(&seat.thread, thread, left);
    }
    // The seat may be another thread's by now.
    seat.context.compare_exchange(context, ptr::null_mut(), SeqCst, SeqCst).ok();
    seat.thread.compare_exchange(thread, 0, SeqCst, SeqCst).is_err()
}

fn wait_while(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = os::timespec(timeout);
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const timeout).ok();
}

fn wake(word: &AtomicU32) {
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1).ok();
}
