//! Holds running threads of this process still, by ptrace from a [`child`].
//!
//! The reporter stops threads too, but it takes milliseconds to start, and a thread can take megabytes
//! in each. No signal is used, since one could cut a system call short.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use super::blocked::{Activity, BlockedCall};
use super::kernel_files::FixedPath;
use super::machine::{self, SYSCALL_INSTRUCTION};
use super::tracing::{self, Stop};
use super::{child, os};
use crate::base::{Address, Registers};
use crate::handler::pressure::{HeldThread, MOST_HELD};
use crate::handler::workspace::Stack;
use crate::handler::{cpu, failure};

/// Set once a seccomp filter has killed a child for tracing.
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

const CHOOSING: u32 = 0;
const HOLDING: u32 = 1;
const RELEASED: u32 = 2;

/// The threads that are held.
pub(crate) struct Hold {
    process: u32,
    /// False in the watcher itself, where threads can only be looked at.
    can_trace: bool,
    pub threads: [Option<HeldThread>; MOST_HELD],
    stops: [Option<Stop>; MOST_HELD],
}

/// Has `choose` stop threads, and runs `then` on its result while they are held. `then` must not allocate,
/// since a held thread may own any lock. Where tracing is not possible, no thread is held.
pub(crate) fn while_holding<S, T: Copy>(
    longest: Duration,
    shared: &mut S,
    mut choose: impl FnMut(&mut S, &mut Hold) -> T,
    then: impl FnOnce(&mut S, T, &Hold),
) {
    let shared = &raw mut *shared;
    let (threads, stops, process) = ([None; MOST_HELD], [None; MOST_HELD], os::process_id());
    let hold = UnsafeCell::new(Hold { process, can_trace: true, threads, stops });
    let (state, chosen, mut then) = (AtomicU32::new(CHOOSING), UnsafeCell::new(None), Some(then));
    let give_up = os::uptime().saturating_add(longest);
    let trace = || {
        // SAFETY: the parent touches none of the three until `state` says so. After that this only reads.
        unsafe {
            *chosen.get() = Some(choose(&mut *shared, &mut *hold.get()));
            os::store_and_wake(&state, HOLDING);
            os::wait_while(&state, HOLDING, give_up);
            (*hold.get()).stops.iter().flatten().for_each(Stop::release);
        }
        failure::EXIT_DONE
    };
    let wait = |running: &AtomicU32| {
        while state.load(SeqCst) == CHOOSING && running.load(SeqCst) == 1 && os::uptime() < give_up
        {
            os::wait_on(&state, CHOOSING, Duration::from_millis(1));
        }
        if state.load(SeqCst) == HOLDING
            // SAFETY: the child has finished writing all three.
            && let (shared, Some(chosen), hold) = unsafe { (&mut *shared, *chosen.get(), &*hold.get()) }
            && let Some(then) = then.take()
        {
            then(shared, chosen, hold);
            os::store_and_wake(&state, RELEASED);
            os::wait_while(running, 1, os::uptime().saturating_add(Duration::from_secs(1)));
        }
    };
    if may_trace() {
        let mut stack = core::mem::MaybeUninit::<Stack<{ 96 << 10 }>>::uninit();
        // SAFETY: the stack outlives the child, and this thread uses no local until the child has chosen.
        let status = unsafe { child::run(Stack::top(stack.as_mut_ptr()), trace, wait) };
        IS_FORBIDDEN.fetch_or(status == failure::EXIT_CRASHED, SeqCst);
    }
    if let Some(then) = then {
        let mut hold = Hold { process, can_trace: false, threads, stops };
        // SAFETY: the child has ended.
        let shared = unsafe { &mut *shared };
        let chosen = choose(shared, &mut hold);
        then(shared, chosen, &hold);
    }
}

/// Before Linux 5.16, a filter that kills the child kills every process that shares its memory.
fn may_trace() -> bool {
    let is_new_kernel = || {
        let mut buffer = [0; 64];
        let release = FixedPath::new("/proc/sys/kernel/osrelease").read(&mut buffer)?;
        let mut parts =
            release.split(|byte| !byte.is_ascii_digit()).map(super::kernel_files::number);
        Some((parts.next()??, parts.next()??) >= (5, 16))
    };
    !IS_FORBIDDEN.load(SeqCst) && (!os::has_seccomp_filter() || is_new_kernel() == Some(true))
}

impl Hold {
    /// Stops each of the threads, unless that would disturb a call of its.
    pub fn add(&mut self, threads: impl IntoIterator<Item = u32>, patience: Duration) {
        let mut asked = [None; MOST_HELD];
        let room = self.stops.iter().filter(|stop| stop.is_none()).count();
        let interrupted =
            threads.into_iter().filter_map(|thread| Some((thread, self.interrupt(thread)?)));
        asked.iter_mut().take(room).zip(interrupted).for_each(|(slot, it)| *slot = Some(it));
        let stops = asked.iter().flatten().map_while(|_| tracing::next_stop(patience).ok());
        for stop in stops.flatten() {
            let seen = asked.iter().flatten().find(|(thread, _)| *thread == stop.thread);
            self.keep(stop, seen.and_then(|(_, call)| call.as_ref()));
        }
    }

    /// Returns the call that the thread was seen in, if it was told to stop.
    fn interrupt(&self, thread: u32) -> Option<Option<BlockedCall>> {
        // In another namespace's `/proc`, the id could be a stranger's.
        os::signal_thread(self.process, thread.into(), 0).ok().filter(|_| self.can_trace)?;
        let dir = self.directory(thread);
        let seen = match Activity::of(&dir) {
            Activity::Running => None,
            Activity::Blocked(call) if call.outlasts_a_stop(&dir) => Some(call),
            _ => return None,
        };
        tracing::interrupt(thread).ok().map(|_| seen)
    }

    fn keep(&mut self, stop: Stop, seen: Option<&BlockedCall>) {
        let (id, finish_call) = (stop.thread, machine::finish_call as *const () as usize);
        let read = stop.read(&self.directory(id), seen, finish_call);
        let mut slots = self.stops.iter_mut().zip(&mut self.threads);
        match slots.find(|(slot, _)| slot.is_none()) {
            Some((slot, thread)) => {
                *slot = Some(stop);
                *thread = read.map(|(registers, pointer)| HeldThread { id, registers, pointer });
            }
            None => stop.release(),
        }
    }

    /// Lets a thread go if it had moved on to a system call before it stopped, and says so.
    pub fn release_if_in_a_call(&mut self, thread: u32) -> bool {
        let is_call = |held: &HeldThread| {
            let pc = held.registers.pc();
            // SAFETY: the bytes are on the page that the thread is running.
            let code =
                |at: Address| unsafe { (at.0 as *const [u8; SYSCALL_INSTRUCTION.len()]).read() };
            let is_inside_page = (8..4088).contains(&(pc.0 % 4096));
            is_inside_page
                && [pc, pc - SYSCALL_INSTRUCTION.len() as u64]
                    .map(code)
                    .contains(&SYSCALL_INSTRUCTION)
        };
        let mut slots = self.stops.iter_mut().zip(&mut self.threads);
        let found =
            slots.find(|(_, held)| held.as_ref().is_some_and(|it| it.id == thread && is_call(it)));
        found.is_some_and(|(stop, held)| {
            stop.take().iter().for_each(Stop::release);
            held.take().is_some()
        })
    }

    /// What is known of a thread's registers: all if it is held, two if it is asleep, else none.
    pub fn registers(&self, thread: u32) -> Registers {
        if let Some(held) = self.threads.iter().flatten().find(|held| held.id == thread) {
            return held.registers;
        }
        match Activity::of(&self.directory(thread)) {
            Activity::Blocked(call) => Registers::at(cpu::ARCH, call.pc, call.sp),
            _ => Registers::at(cpu::ARCH, Address(0), Address(0)),
        }
    }

    pub fn directory(&self, thread: u32) -> FixedPath {
        FixedPath::new("/proc/").with_number(self.process).with("/task/").with_number(thread)
    }
}
