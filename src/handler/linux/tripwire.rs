//! Makes a growing thread stop by itself, however long the watcher waits for a processor.
//!
//! A wire is a timer on one thread's own CPU clock. It runs out only while that thread is running,
//! and since Linux 5.9 (5.17 on aarch64) the signal is raised on the way back to user space, so it
//! cuts no call short. The thread then compares the size of the process with the watcher's marks.
//!
//! The kernel looks at such a timer only when its tick finds the thread running, which on a crowded
//! machine can take 25 ms. So a thread that sprints towards the limit goes by the wall clock too.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use super::os::{self, File, syscall};

pub(crate) const SIGNAL: i32 = libc::SIGURG;
/// Wakes the watcher. The C library keeps this signal for its own timers and sends it only to threads
/// it chooses, so the host loses nothing (glibc 2.36, sysdeps/unix/sysv/linux/internal-signals.h).
pub(crate) const WATCHER_SIGNAL: i32 = 32;
/// Bytes a second: four threads on small pages. Huge pages can be faster still.
const FASTEST_GROWTH: u64 = 8 << 30;
/// Threads that grow together each have a timer, and must not each be allowed all the room.
const LONGEST_RUN: Duration = Duration::from_millis(16);
const SPRINT_STEP: Duration = Duration::from_micros(500);
const SPRINT_STEPS: u32 = 40;

struct Wire {
    /// The thread's id above the timer's, or 0.
    ids: AtomicU64,
    /// The thread's page faults when it last tripped.
    faults: AtomicU64,
    /// The largest size that it has seen. Only growth beyond that is a sprint, so there are few.
    peak: AtomicU64,
    steps_left: AtomicU32,
    /// The timer of the present step plus one, or 0.
    step_timer: AtomicU32,
}

// SAFETY: it holds nothing but atomic integers.
static WIRES: [Wire; 128] = unsafe { mem::zeroed() };
/// The process whose threads are wired, or 0, and its watcher. A forked child has no timers.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static WATCHER: AtomicU32 = AtomicU32::new(0);
/// The eventfd that the watcher may be waiting on instead of its signal, or -1.
pub(crate) static WATCHER_EVENT: AtomicI32 = AtomicI32::new(-1);
static IS_COMPLETE: AtomicBool = AtomicBool::new(false);
/// Anonymous bytes: when last read, at which a thread stops, and by which it may overshoot that.
static SEEN: AtomicU64 = AtomicU64::new(0);
static STOP_AT: AtomicU64 = AtomicU64::new(0);
static GRACE: AtomicU64 = AtomicU64::new(0);
/// Resident bytes at which a thread wakes the watcher, and goes on.
static CALL_AT: AtomicU64 = AtomicU64::new(0);

/// How long the fastest growth takes to use up `bytes`.
pub(crate) fn time_to_take(bytes: u64) -> Duration {
    Duration::from_micros(bytes / (FASTEST_GROWTH / 1_000_000)).max(Duration::from_millis(1))
}

/// Anonymous bytes and all resident bytes, from the text of a `statm` file.
pub(crate) fn sizes(statm: &[u8]) -> Option<[u64; 2]> {
    // SAFETY: `sysconf` takes no pointer, and has this answer at hand.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let mut pages = str::from_utf8(statm).ok()?.split(' ').skip(1).map(str::parse::<u64>);
    let (resident, not_anonymous) = (pages.next()?.ok()?, pages.next()?.ok()?);
    Some([resident.saturating_sub(not_anonymous), resident].map(|pages| pages.saturating_mul(page)))
}

/// Lets a process of these [`sizes`] grow by `slack` bytes, and at the very worst by `grace` more.
pub(crate) fn allow([anonymous, resident]: [u64; 2], slack: u64, grace: u64) {
    SEEN.store(anonymous, SeqCst);
    GRACE.store(grace, SeqCst);
    STOP_AT.store(anonymous.saturating_add(slack.max(1)), SeqCst);
    CALL_AT.store(resident.saturating_add((slack / 2).max(grace / 4)), SeqCst);
}

/// The watcher begins a round of [`wire`]. Threads that start from now on wire themselves.
pub(crate) fn begin() {
    if PROCESS.load(SeqCst) != os::process_id() {
        end();
    }
    WATCHER.store(os::thread_id() as u32, SeqCst);
    IS_COMPLETE.store(true, SeqCst);
    PROCESS.store(os::process_id(), SeqCst);
}

/// Removes every wire.
pub(crate) fn end() {
    let are_ours = PROCESS.swap(0, SeqCst) == os::process_id();
    IS_COMPLETE.store(false, SeqCst);
    for wire in &WIRES {
        if !are_ours {
            wire.ids.store(0, SeqCst);
            wire.step_timer.store(0, SeqCst);
        }
        wire.remove(wire.ids.load(SeqCst));
    }
}

/// Whether a thread let our signal in when it was last asked. It may be in the handler now.
pub(super) fn is_wired(thread: u32) -> bool {
    wire_of(thread).is_some()
}

/// Whether every thread has a wire.
pub(crate) fn is_complete() -> bool {
    IS_COMPLETE.load(SeqCst)
}

/// Gives a thread a wire, or starts its timer over, unless the thread has `blocked` our signal.
pub(crate) fn wire(thread: u32, blocked: u64) {
    let start = |wire: &Wire| wire.start(true);
    let is_wired = blocked & os::bit(SIGNAL) == 0
        && (wire_of(thread).is_some_and(start) || add(thread).is_some_and(start));
    if !is_wired && IS_COMPLETE.swap(false, SeqCst) {
        call_watcher();
    }
}

/// For a thread that has just started.
pub(crate) fn wire_new_thread() {
    if is_on() {
        wire(os::thread_id() as u32, os::mask_signals(libc::SIG_BLOCK, 0));
    }
}

/// Answers this thread's timer. `wait` returns whether the watcher came. Returns whether the signal
/// may have been the wall clock's, which can cut a call short.
pub(super) fn trip(thread: u32, was_asleep: bool, wait: impl Fn() -> bool) -> bool {
    let Some(wire) = wire_of(thread).filter(|_| is_on()) else { return true };
    let was_sprinting = wire.end_step();
    let faults = own_faults();
    let is_growing = wire.faults.swap(faults, SeqCst) != faults;
    let mut steps_left = wire.steps_left.swap(0, SeqCst);
    if is_growing {
        while is_on() && is_past_the_mark() {
            // The other threads' timers were started when there was more room.
            WIRES.iter().for_each(|other| _ = other.start_for(Duration::from_nanos(1)));
            if !wait() {
                return was_sprinting;
            }
        }
        let seen = SEEN.load(SeqCst);
        let is_sprint = seen.saturating_sub(wire.peak.load(SeqCst)) > leash() / 8;
        if is_sprint || steps_left == 0 {
            wire.peak.fetch_max(seen, SeqCst);
        }
        if is_sprint {
            steps_left = SPRINT_STEPS;
        }
        if steps_left > 0 && !was_asleep {
            wire.begin_step(thread, steps_left);
        }
    }
    wire.start(is_growing);
    was_sprinting
}

/// How much more may be taken, at the very worst, before a thread looks.
fn leash() -> u64 {
    STOP_AT.load(SeqCst).saturating_sub(SEEN.load(SeqCst)).saturating_add(GRACE.load(SeqCst))
}

pub(super) fn call_watcher() {
    syscall!(SYS_tgkill, os::process_id(), WATCHER.load(SeqCst), WATCHER_SIGNAL).ok();
    let (event, one) = (WATCHER_EVENT.load(SeqCst), 1u64);
    if is_marked(event) {
        syscall!(SYS_write, event, &raw const one, 8).ok();
    }
}

/// Whether a descriptor is the watcher's, and not one that the host has put in its place. The mark
/// is the file's I/O signal, which is never sent.
pub(crate) fn is_marked(fd: i32) -> bool {
    /// From include/uapi/asm-generic/fcntl.h, Linux 6.1.
    const F_GETSIG: i32 = 11;
    syscall!(SYS_fcntl, fd, F_GETSIG) == Ok(WATCHER_SIGNAL as usize)
}

fn is_on() -> bool {
    matches!(PROCESS.load(SeqCst), process @ 1.. if process == os::process_id())
}

fn is_past_the_mark() -> bool {
    let mut buffer = [0; 128];
    let length = File::open(libc::AT_FDCWD, c"/proc/thread-self/statm", libc::O_RDONLY)
        .and_then(|file| syscall!(SYS_read, file.0, buffer.as_mut_ptr(), buffer.len()));
    let Some([anonymous, resident]) = length.ok().and_then(|length| sizes(buffer.get(..length)?))
    else {
        call_watcher();
        return false;
    };
    SEEN.store(anonymous, SeqCst);
    if resident >= CALL_AT.load(SeqCst) {
        call_watcher();
    }
    anonymous >= STOP_AT.load(SeqCst)
}

fn own_faults() -> u64 {
    // SAFETY: `rusage` is plain data.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    syscall!(SYS_getrusage, libc::RUSAGE_THREAD, &raw mut usage).ok();
    usage.ru_minflt.wrapping_add(usage.ru_majflt) as u64
}

fn wire_of(thread: u32) -> Option<&'static Wire> {
    WIRES.iter().find(|wire| wire.ids.load(SeqCst) >> 32 == u64::from(thread))
}

fn add(thread: u32) -> Option<&'static Wire> {
    // CPUCLOCK_SCHED and CPUCLOCK_PERTHREAD_MASK, from include/linux/posix-timers.h, Linux 6.1.
    let clock = (!thread << 3 | 6) as i32;
    let timer = new_timer(clock, thread, SIGNAL)?;
    let ids = u64::from(thread) << 32 | u64::from(timer);
    let claim =
        || WIRES.iter().find(|wire| wire.ids.compare_exchange(0, ids, SeqCst, SeqCst).is_ok());
    let wire = claim().or_else(|| {
        WIRES.iter().for_each(Wire::remove_if_ended);
        claim()
    });
    match wire {
        Some(wire) => wire.peak.store(SEEN.load(SeqCst), SeqCst),
        None => delete_timer(timer),
    }
    wire
}

/// A timer on `clock` that sends `signal` to one thread.
pub(crate) fn new_timer(clock: i32, thread: u32, signal: i32) -> Option<u32> {
    // SAFETY: `sigevent` is plain data.
    let (mut event, mut timer): (libc::sigevent, u32) = (unsafe { mem::zeroed() }, 0);
    event.sigev_notify = libc::SIGEV_THREAD_ID;
    event.sigev_signo = signal;
    event.sigev_notify_thread_id = thread as i32;
    syscall!(SYS_timer_create, clock, &raw const event, &raw mut timer).ok().map(|_| timer)
}

/// Makes a timer run out once, or never if `time` is zero. False if its clock's thread has ended.
pub(crate) fn set_timer(timer: u32, time: Duration) -> bool {
    let times = [Duration::ZERO, time].map(os::timespec);
    syscall!(SYS_timer_settime, timer, 0, times.as_ptr(), 0).is_ok()
}

fn delete_timer(timer: u32) {
    syscall!(SYS_timer_delete, timer).ok();
}

impl Wire {
    fn start(&self, may_be_growing: bool) -> bool {
        let bytes = if may_be_growing { leash() / 4 } else { leash() };
        self.start_for(time_to_take(bytes).min(LONGEST_RUN))
    }

    /// Once only, so that a host which takes the signal over gets few. Removes a dead wire.
    fn start_for(&self, time: Duration) -> bool {
        let ids = self.ids.load(SeqCst);
        let is_started = ids != 0 && set_timer(ids as u32, time);
        if !is_started {
            self.remove(ids);
        }
        is_started
    }

    fn begin_step(&self, thread: u32, steps_left: u32) {
        if let Some(timer) = new_timer(libc::CLOCK_MONOTONIC, thread, SIGNAL) {
            self.steps_left.store(steps_left.saturating_sub(1), SeqCst);
            self.step_timer.store(timer.wrapping_add(1), SeqCst);
            set_timer(timer, SPRINT_STEP);
        }
    }

    fn end_step(&self) -> bool {
        self.step_timer.swap(0, SeqCst).checked_sub(1).map(delete_timer).is_some()
    }

    fn remove_if_ended(&self) {
        let ids = self.ids.load(SeqCst);
        if syscall!(SYS_tgkill, os::process_id(), ids >> 32, 0) == Err(libc::ESRCH) {
            self.remove(ids);
        }
    }

    fn remove(&self, ids: u64) {
        if ids != 0 && self.ids.compare_exchange(ids, 0, SeqCst, SeqCst).is_ok() {
            delete_timer(ids as u32);
            self.end_step();
        }
    }
}
