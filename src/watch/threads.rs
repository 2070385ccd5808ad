//! Starts [our two threads](own_threads), and is the main function of each. Neither allocates.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, mem, ptr};

use super::live;
use super::memory::Watcher;
use crate::base::text::Text;
use crate::handler::incident::{PLAN, Plan};
use crate::handler::os::{self, syscall};
use crate::handler::own_threads::{self, PARTNER, SNAPSHOT_WANTED, WATCHER};
use crate::handler::turn::Turn;
use crate::handler::{dispositions, kernel_files, limits, pressure, standard_error, valgrind};
use crate::loader::loaded;

/// Address space only: a thread touches a few pages of it until it writes a report.
const STACK: usize = 512 << 10;

/// How far the watcher has got.
static WATCHER_STATE: AtomicU32 = AtomicU32::new(STARTING);
const STARTING: u32 = 0;
const WATCHING: u32 = 1;
const ENDED: u32 = 2;

/// The signal mask of the thread that started ours.
static HOSTS_MASK: AtomicU64 = AtomicU64::new(0);
static HOST_HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// Our threads, on their way. `init` does other work until it [waits](Self::wait) for them.
pub(crate) struct Starting {
    plan: &'static Plan,
    snapshot_signal: Option<i32>,
    spawned: io::Result<()>,
}

/// Does nothing unless this copy of lastgasp writes the reports, and has no threads yet.
pub(crate) fn start() -> Option<Starting> {
    let plan = PLAN.get().filter(|_| own_threads::claim())?;
    if limits::is_overcommit_strict() {
        pressure::reserve_commit();
    }
    let signal = plan.settings.snapshot_signal.or_else(default_signal).filter(|&it| it != 0);
    let has_ceiling = plan.settings.memory_limit.is_some();
    if !(plan.settings.watch_memory || has_ceiling || signal.is_some() || super::hangs::is_wanted())
    {
        return None;
    }
    WATCHER_STATE.store(STARTING, SeqCst);
    let partner = if signal.is_some() { partner::<true> } else { partner::<false> };
    // Valgrind's own descriptors would be lost to a thread with a table of its own.
    let spawned = match valgrind::is_running() {
        true => Err(io::ErrorKind::Unsupported.into()),
        false => spawn(partner).and_then(|()| spawn(watcher)),
    };
    Some(Starting { plan, snapshot_signal: signal, spawned })
}

impl Starting {
    /// Returns once the watcher has opened its files, since the host may forbid that next. Fails only if
    /// a memory limit is set.
    pub fn wait(self) -> io::Result<()> {
        let Self { plan, snapshot_signal, spawned } = self;
        let deadline = os::uptime() + plan.settings.deadline;
        if spawned.is_ok() && os::wait_while(&WATCHER_STATE, STARTING, deadline) {
            os::wait_while(&PARTNER, 0, deadline);
        }
        if spawned.is_err() || WATCHER_STATE.load(SeqCst) == ENDED {
            os::store_and_wake(&WATCHER_STATE, ENDED);
            own_threads::stop();
            // Crash reports are worth having without them, but a ceiling that was asked for must hold.
            if plan.settings.memory_limit.is_some() {
                own_threads::unclaim();
                return spawned.and(Err(io::Error::other("it cannot have descriptors of its own")));
            }
        } else if let Some(signal) = snapshot_signal {
            let handler = own_threads::on_snapshot_signal as *const () as usize;
            let flags = libc::SA_RESTART | libc::SA_ONSTACK;
            dispositions::install(signal, &dispositions::action(handler, flags, 0));
        }
        Ok(())
    }
}

/// `lean` has no use for SIGUSR1, which would only kill it. The BEAM and most programs may have one.
fn default_signal() -> Option<i32> {
    loaded::exported(c"lean_main")?;
    (dispositions::as_host_sees(libc::SIGUSR1)?.sa_sigaction == libc::SIG_DFL)
        .then_some(libc::SIGUSR1)
}

/// Starts a detached thread that gets none of the host's signals. `std::thread` would allocate on it.
fn spawn(main: extern "C" fn(*mut c_void) -> *mut c_void) -> io::Result<()> {
    // A fatal signal sent to the process must stop a thread of the host's, which could else exit first.
    // The C library's own stay open, or `setuid` would hang, and under a filter so does seccomp's, which the host may answer.
    let seccomp = if os::has_seccomp_filter() { os::bit(libc::SIGSYS) } else { 0 };
    let reserved: u64 = (32..libc::SIGRTMIN()).map(os::bit).sum();
    let before = os::mask_signals(libc::SIG_BLOCK, !(reserved | seccomp));
    HOSTS_MASK.store(before, SeqCst);
    let mut error = libc::EINVAL;
    // SAFETY: the attributes are initialised before they are used.
    unsafe {
        let (mut attributes, mut thread) = (mem::zeroed(), mem::zeroed());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        // The host's thread-local storage comes out of the stack, and may be larger than it.
        for stack in [STACK, 16 * STACK] {
            if error == libc::EINVAL {
                libc::pthread_attr_setstacksize(&mut attributes, stack);
                error = libc::pthread_create(&mut thread, &attributes, main, ptr::null_mut());
            }
        }
        libc::pthread_attr_destroy(&mut attributes);
    }
    os::mask_signals(libc::SIG_SETMASK, before);
    if error == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(error)) }
}

extern "C" fn watcher(_: *mut c_void) -> *mut c_void {
    os::set_thread_name(c"lastgasp-memory");
    WATCHER.store(os::thread_id() as u32, SeqCst);
    if let Some(plan) = PLAN.get().filter(|_| leave_hosts_descriptors().is_some()) {
        let mut watcher = Watcher::new(plan);
        os::store_and_wake(&WATCHER_STATE, WATCHING);
        watcher.run();
        HOST_HAS_ENDED.store(watcher.host.has_ended, SeqCst);
    }
    // If this were the last thread, the C library would call `exit` here, without the host's descriptors.
    // So the partner waits for the kernel to have forgotten this one.
    os::store_and_wake(&WATCHER_STATE, ENDED);
    own_threads::ask_to_stop();
    ptr::null_mut()
}

/// Gives this thread an empty descriptor table.
fn leave_hosts_descriptors() -> Option<()> {
    // SAFETY: it closes nothing but this thread's copies.
    let at_once = || unsafe { syscall!(SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    // An older systemd's filter kills for that call, which it does not know.
    if !os::has_seccomp_filter() && at_once().is_ok() {
        return Some(());
    }
    os::unshare_descriptors().then_some(())?;
    kernel_files::close_descriptors_from(0)
}

extern "C" fn partner<const TAKES_SNAPSHOTS: bool>(_: *mut c_void) -> *mut c_void {
    os::set_thread_name(if TAKES_SNAPSHOTS { c"lastgasp-signal" } else { c"lastgasp-memory" });
    os::store_and_wake(&PARTNER, os::thread_id() as u32);
    while WATCHER_STATE.load(SeqCst) != ENDED {
        // The watcher may have the turn, and need us before it gives it back.
        let is_wanted = SNAPSHOT_WANTED.load(SeqCst);
        own_threads::serve_watcher(is_wanted.then_some(Duration::from_millis(10)));
        if let Some(turn) = SNAPSHOT_WANTED.load(SeqCst).then(Turn::try_take).flatten() {
            SNAPSHOT_WANTED.store(false, SeqCst);
            take_snapshot(turn);
        }
    }
    while os::signal_thread(os::process_id(), WATCHER.load(SeqCst).into(), 0).is_ok() {
        os::sleep(Duration::from_micros(50));
    }
    // The host's exit handlers are about to run here, and a signal must be able to end them.
    if HOST_HAS_ENDED.load(SeqCst) {
        os::mask_signals(libc::SIG_SETMASK, HOSTS_MASK.load(SeqCst));
    }
    ptr::null_mut()
}

fn take_snapshot(turn: Turn) {
    let message = b"a signal asked for this";
    if let Err(reason) = live::report(turn, message, true) {
        let text = Text::<200>::formatted(format_args!("lastgasp: no snapshot: {reason}\n"));
        standard_error::announce(text.as_bytes());
    }
}
