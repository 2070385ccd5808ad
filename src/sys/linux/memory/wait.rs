//! The watcher's thread, and the ways in which the kernel can wake it.

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{mem, ptr};

use nix::fcntl::OFlag;
use nix::sys::time::TimeSpec;

use super::census::thread_file;
use super::descriptor::Kept;
use super::limits::Limits;
use crate::handler::text::Text;
use crate::sys::alt_stacks::REAL_PTHREAD_CREATE;
use crate::sys::stat_field;

/// Address space only: the watcher touches a few pages of it until it writes a report.
const STACK: usize = 512 << 10;
/// The C library keeps this signal for its own timers and sends it only to threads it chooses, so
/// waiting for it takes nothing from the host (glibc 2.36, sysdeps/unix/sysv/linux/internal-signals.h).
const TIMER_SIGNAL: i32 = 32;
const TIMER_SET: u64 = 1 << (TIMER_SIGNAL - 1);

type Main = extern "C" fn(*mut c_void) -> *mut c_void;

/// Starts a detached thread that gets none of the host's signals. `std::thread` would allocate on it.
pub(crate) fn spawn_watcher(name: &std::ffi::CStr, main: Main) -> io::Result<()> {
    type Create = unsafe extern "C" fn(
        *mut libc::pthread_t,
        *const libc::pthread_attr_t,
        Main,
        *mut c_void,
    ) -> i32;
    // SAFETY: each structure is initialised by its own function before it is used, and the word is 0
    // or the C library's `pthread_create`.
    unsafe {
        // Our stand-in calls `free` on the new thread.
        let create = mem::transmute::<usize, Option<Create>>(REAL_PTHREAD_CREATE.load(SeqCst));
        let create = create.unwrap_or(libc::pthread_create);
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        // A fatal signal sent to the process must stop a thread of the host's, which could else exit
        // first. Only seccomp's stays open, since the host may answer it.
        libc::sigdelset(&mut blocked, libc::SIGSYS);
        let (mut attributes, mut thread) = (mem::zeroed(), mem::zeroed());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let mut error = libc::EINVAL;
        // The host's thread-local storage comes out of the stack, and may be larger than it.
        for stack in [STACK, 16 * STACK] {
            if error == libc::EINVAL {
                libc::pthread_attr_setstacksize(&mut attributes, stack);
                error = create(&mut thread, &attributes, main, ptr::null_mut());
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        libc::pthread_attr_destroy(&mut attributes);
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        // From here, so that a crash before the thread first runs shows whose it is.
        libc::pthread_setname_np(thread, name.as_ptr());
        Ok(())
    }
}

/// Whether every thread of the host has ended by `pthread_exit`, so that only we keep it alive.
pub(crate) fn is_last_thread() -> bool {
    // The directory has two links, and one for each thread. An ended main thread is still listed.
    let two_threads = std::fs::metadata("/proc/self/task").is_ok_and(|tasks| tasks.nlink() == 4);
    let main = thread_file(std::process::id(), "stat");
    two_threads && main.read(&mut [0; 1024]).and_then(|stat| stat_field(stat, 3)) == Some("Z")
}

/// The processor time that all threads have used.
pub(crate) fn process_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    TimeSpec::from(time).into()
}

/// Sleeps on behalf of the thread that made it.
pub(crate) struct Waiter {
    cpu_timer: Option<libc::c_int>,
}

impl Waiter {
    /// Asks that this thread run as soon as it wakes.
    pub fn new() -> Self {
        // SAFETY: every pointer is to a live, initialised value of the type that the call takes.
        unsafe {
            ask_for_short_slices();
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = TIMER_SIGNAL;
            event.sigev_notify_thread_id = nix::unistd::gettid().as_raw();
            let (clock, mut timer) = (libc::CLOCK_PROCESS_CPUTIME_ID, 0);
            let made = libc::syscall(libc::SYS_timer_create, clock, &event, &mut timer) == 0;
            Self { cpu_timer: made.then_some(timer) }
        }
    }

    /// Sleeps until the process has used `budget` of processor time, or `timeout` has passed.
    pub fn until_busy(&self, budget: Duration, timeout: Duration) {
        let Some(timer) = self.cpu_timer else {
            return std::thread::sleep(budget.min(timeout));
        };
        let (none, set) = (ptr::null_mut::<c_void>(), &TIMER_SET);
        // SAFETY: every pointer is null or to a live value of the type that the call takes. The
        // signal is blocked before the timer is armed, and none is left pending afterwards.
        unsafe {
            let arm = |time: Duration| {
                let times = [TimeSpec::new(0, 0), time.into()];
                libc::syscall(libc::SYS_timer_settime, timer, 0, &times, none)
            };
            let wait = |time: Duration| {
                libc::syscall(libc::SYS_rt_sigtimedwait, set, none, &TimeSpec::from(time), 8usize)
            };
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, set, none, 8usize);
            arm(budget);
            if wait(timeout) < 0 {
                arm(Duration::ZERO);
                wait(Duration::ZERO);
            }
        }
    }
}

/// Since Linux 6.12 a thread that asks for short time slices preempts others when it wakes. It
/// gets no more time in all, and needs no privilege.
fn ask_for_short_slices() {
    // SAFETY: `attributes` is plain data, and the kernel is told its size.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
        }
    }
}

/// The kernel's promise to wake us when a version 1 cgroup's charge passes a mark.
pub(crate) struct Threshold(Kept);

impl Threshold {
    /// This blocks for some milliseconds. `None` on version 2, and where the tree is read-only.
    pub fn register(limits: &Limits, scope: usize, charge: u64) -> Option<Self> {
        let directory = limits.notifying_directory(scope)?;
        let mut control = directory.with("/cgroup.event_control").open(OFlag::O_WRONLY)?;
        let usage = directory.with("/memory.usage_in_bytes").open(OFlag::O_RDONLY)?;
        // SAFETY: `eventfd` takes no pointer, and nothing else owns what it returns.
        let event = unsafe {
            let fd = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
            (fd >= 0).then(|| File::from_raw_fd(fd))?
        };
        let kept = Kept::new(&event);
        let (event, usage) = (event.as_raw_fd(), usage.as_raw_fd());
        let request = Text::<64>::formatted(format_args!("{event} {usage} {charge}"));
        control.write_all(request.as_bytes()).ok()?;
        Some(Self(kept))
    }

    /// Sleeps until the mark is passed, or for `timeout`. `None` if the host closed the descriptor.
    pub fn wait(&self, timeout: Duration) -> Option<()> {
        let mut ready =
            libc::pollfd { fd: self.0.get()?.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `ready` outlives the call.
        if unsafe { libc::poll(&mut ready, 1, timeout.as_millis() as i32) } > 0 {
            self.0.get()?.read_exact(&mut [0; 8]).ok();
        }
        Some(())
    }
}
