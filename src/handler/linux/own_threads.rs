//! How our two threads are woken and ended.
//!
//! The watcher has a descriptor table of its own, so that the host never sees what it opens. Its partner
//! shares the host's table and opens nothing: it does what needs the host's standard error, and takes the
//! snapshots that a signal asks for.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use core::time::Duration;

use super::os;
use crate::handler::incident::PLAN;
use crate::handler::turn;

/// The process that has these threads. A forked child has none until it calls `init` itself.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// The id of each, or 0.
pub(crate) static WATCHER: AtomicU32 = AtomicU32::new(0);
pub(crate) static PARTNER: AtomicU32 = AtomicU32::new(0);
static STOPPING: AtomicU32 = AtomicU32::new(0);
/// Becomes 1 whenever the partner has something to look at.
static PARTNER_HAS_NEWS: AtomicU32 = AtomicU32::new(0);
pub(crate) static SNAPSHOT_WANTED: AtomicBool = AtomicBool::new(false);
/// What the watcher is waiting for its partner to run, while [`HAS_ERRAND`] is 1.
static ERRAND: AtomicPtr<&mut dyn FnMut()> = AtomicPtr::new(core::ptr::null_mut());
static HAS_ERRAND: AtomicU32 = AtomicU32::new(0);

const A_LONG_TIME: Duration = Duration::from_secs(1 << 24);

/// Says whether this process has yet to start its threads, and leaves that to the caller.
pub(crate) fn claim() -> bool {
    let is_new = PROCESS.swap(os::process_id(), SeqCst) != os::process_id();
    if is_new {
        [&WATCHER, &PARTNER, &STOPPING, &HAS_ERRAND].iter().for_each(|word| word.store(0, SeqCst));
    }
    is_new
}

pub(crate) fn unclaim() {
    PROCESS.store(0, SeqCst);
}

pub(crate) fn is_ours(thread: u32) -> bool {
    [&WATCHER, &PARTNER].iter().any(|id| id.load(SeqCst) == thread)
}

pub(crate) fn is_stopping() -> bool {
    STOPPING.load(SeqCst) != 0
}

pub(crate) fn ask_to_stop() {
    os::store_and_wake(&STOPPING, 1);
    wake_partner();
}

/// Ends both threads for good, and waits until the kernel has forgotten them.
pub(crate) fn stop() {
    let process = os::process_id();
    if let Some(plan) = PLAN.get().filter(|_| PROCESS.load(SeqCst) == process) {
        let threads = [&WATCHER, &PARTNER].map(|id| id.load(SeqCst));
        ask_to_stop();
        let has_ended = |&thread: &u32| os::signal_thread(process, thread.into(), 0).is_err();
        turn::wait_for(turn::longest_report(plan), || threads.iter().all(has_ended));
    }
}

/// The watcher's sleep, which [`ask_to_stop`] ends.
pub(crate) fn sleep(time: Duration) {
    os::wait_on(&STOPPING, 0, time);
}

pub(crate) fn wake_partner() {
    os::store_and_wake(&PARTNER_HAS_NEWS, 1);
}

/// The partner's sleep. It returns once there may be something new, having run any errand.
pub(crate) fn serve_watcher(timeout: Option<Duration>) {
    os::wait_on(&PARTNER_HAS_NEWS, 0, timeout.unwrap_or(A_LONG_TIME));
    PARTNER_HAS_NEWS.store(0, SeqCst);
    if HAS_ERRAND.load(SeqCst) == 1 {
        // SAFETY: the watcher keeps the closure, and touches nothing, until we say that it is done.
        unsafe { (*ERRAND.load(SeqCst))() };
        os::store_and_wake(&HAS_ERRAND, 0);
    }
}

/// Runs `errand` on a thread that has the host's descriptors. The partner outlives the watcher.
pub(crate) fn with_hosts_descriptors(mut errand: &mut dyn FnMut()) {
    if u64::from(WATCHER.load(SeqCst)) != os::thread_id() {
        return errand();
    }
    ERRAND.store((&raw mut errand).cast(), SeqCst);
    HAS_ERRAND.store(1, SeqCst);
    wake_partner();
    os::wait_while(&HAS_ERRAND, 1, os::uptime().saturating_add(A_LONG_TIME));
}

/// The handler of the snapshot signal.
pub(crate) extern "C" fn on_snapshot_signal(signal: i32) {
    if PROCESS.load(SeqCst) == os::process_id() {
        SNAPSHOT_WANTED.store(true, SeqCst);
        wake_partner();
    } else {
        // A forked child has no such thread, so there the signal does what it would without us.
        os::set_default_action(signal);
        os::signal_thread(os::process_id(), os::thread_id(), signal).ok();
    }
}
