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
use crate::handler::pressure::SEATS;
use crate::process::{Address, Registers};

/// Ignored by default, so one that arrives after we have left does nothing.
const SIGNALS: [i32; 2] = [libc::SIGURG, libc::SIGWINCH];

struct Seat {
    /// The thread stays for as long as this is its id.
    thread: AtomicU32,
    context: AtomicPtr<Context>,
}

static TABLE: [Seat; SEATS] =
    [const { Seat { thread: AtomicU32::new(0), context: AtomicPtr::new(ptr::null_mut()) } }; SEATS];
static LONGEST_STAY_SECONDS: AtomicU32 = AtomicU32::new(0);
static ARRIVALS: AtomicU32 = AtomicU32::new(0);

/// Threads stay held until this is dropped. Its owner must not allocate meanwhile, since a held
/// thread may own any lock. There is one at a time.
pub(crate) struct Hold {
    signal: i32,
    before: libc::sigaction,
}

impl Hold {
    /// Borrows a signal that the host has no handler for. Threads leave by themselves after `limit`.
    pub fn begin(limit: Duration) -> Option<Self> {
        let (signal, before) = SIGNALS
            .into_iter()
            .map(|signal| (signal, action(signal)))
            .find(|(_, action)| matches!(action.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN))?;
        LONGEST_STAY_SECONDS.store((limit.as_secs() as u32).saturating_add(2), SeqCst);
        // SAFETY: `sigaction` is plain data, and the handler has the signature that its flags ask for.
        unsafe {
            let mut ours: libc::sigaction = mem::zeroed();
            ours.sa_sigaction = wait_here as *const () as usize;
            // The BEAM's JIT runs on stacks too small for a signal frame.
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            libc::sigfillset(&mut ours.sa_mask);
            libc::sigaction(signal, &ours, ptr::null_mut());
        }
        Some(Self { signal, before })
    }

    /// Tells a thread to stop before its next instruction, unless it has `blocked` our signal.
    pub fn add(&self, thread: u32, blocked: u32) {
        let seat = TABLE.iter().find(|seat| [0, thread].contains(&seat.thread.load(SeqCst)));
        if u64::from(blocked) & os::bit(self.signal) == 0
            && seat.is_some_and(|seat| seat.thread.swap(thread, SeqCst) == 0)
        {
            syscall!(SYS_tgkill, os::process_id(), thread, self.signal).ok();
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

    /// Lets a thread go if it had moved on to a blocking call before the signal came, and says so.
    pub fn let_go_if_in_a_call(&self, thread: u32) -> bool {
        let Some(seat) = seat_of(thread) else { return false };
        // SAFETY: the context is in the signal frame of a thread that has not left the handler.
        let context = unsafe { seat.context.load(SeqCst).as_ref() };
        let is_in_a_call = context.is_some_and(adopt::was_cut_short);
        if is_in_a_call {
            seat.context.store(ptr::null_mut(), SeqCst);
            seat.thread.store(0, SeqCst);
            wake(&seat.thread);
        }
        is_in_a_call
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
        if action(self.signal).sa_sigaction == wait_here as *const () as usize {
            // SAFETY: this puts back what `begin` found. It also discards a pending signal.
            unsafe { libc::sigaction(self.signal, &self.before, ptr::null_mut()) };
        }
        for seat in &TABLE {
            if seat.thread.swap(0, SeqCst) != 0 {
                wake(&seat.thread);
            }
        }
    }
}

fn seat_of(thread: u32) -> Option<&'static Seat> {
    TABLE.iter().find(|seat| seat.thread.load(SeqCst) == thread)
}

fn action(signal: i32) -> libc::sigaction {
    // SAFETY: `sigaction` is plain data, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

extern "C" fn wait_here(_signal: i32, _info: *mut libc::siginfo_t, context: *mut Context) {
    let thread = os::thread_id() as u32;
    let Some(seat) = seat_of(thread) else { return };
    seat.context.store(context, SeqCst);
    ARRIVALS.fetch_add(1, SeqCst);
    wake(&ARRIVALS);
    let stay = Duration::from_secs(LONGEST_STAY_SECONDS.load(SeqCst).into());
    let give_up = os::uptime().saturating_add(stay);
    while seat.thread.load(SeqCst) == thread
        && let Some(left) = give_up.checked_sub(os::uptime())
    {
        wait_while(&seat.thread, thread, left);
    }
    // The seat may be another thread's by now.
    seat.context.compare_exchange(context, ptr::null_mut(), SeqCst, SeqCst).ok();
    // SAFETY: the kernel passed a real context, which the watcher no longer reads.
    adopt::resume(&BlockedCall::default(), unsafe { &mut *context });
}

fn wait_while(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout = os::timespec(timeout);
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const timeout).ok();
}

fn wake(word: &AtomicU32) {
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1).ok();
}
