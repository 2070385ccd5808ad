//! Starts the reporter and waits for it, under the deadline.
//!
//! A library cannot count on being preloaded here, and no other process may have our task port. So
//! this thread suspends the others, notes their registers, and forks: the copy has all their stacks.
//! The `fork` is the bare system call, because libSystem's would wait for the locks that they hold.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicPtr};
use core::time::Duration;

use super::mach::{self, Port};
use super::os::{self, File, call};
use crate::base::text::Text;
use crate::base::{Address, Registers};
use crate::handler::failure::EXIT_DONE;
use crate::handler::incident::{Incident, Plan, Trigger};
use crate::handler::{Failure, directory};

/// In the reporter, the standard error of the process under report.
pub(crate) const STDERR_FD: i32 = libc::STDERR_FILENO;
const MOST_THREADS: usize = 8192;
/// Threads may start others while we are suspending them.
const MOST_ROUNDS: usize = 8;

/// Set in the reporter only.
pub(crate) static SUSPENDED: AtomicPtr<Stacks> = AtomicPtr::new(core::ptr::null_mut());

/// What `init` prepared for starting the reporter.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    /// Runs the reporter in a copy of this process, and returns its exit status.
    pub run_forked: fn(&Incident, &Plan) -> i32,
}

/// The other threads. All zeros is none.
pub(crate) struct Stacks {
    threads: [Suspended; MOST_THREADS],
    count: usize,
    /// Whether some did not fit.
    pub overflowed: bool,
}

pub(crate) struct Suspended {
    port: Port,
    pub id: u64,
    pub name: Text<65>,
    pub registers: Option<Registers>,
    pub thread_pointer: Address,
}

impl Stacks {
    pub fn threads(&self) -> &[Suspended] {
        self.threads.get(..self.count).unwrap_or_default()
    }

    fn suspend_all_but(&mut self, own: u64) {
        (self.count, self.overflowed) = (0, false);
        for _ in 0..MOST_ROUNDS {
            let before = self.count;
            mach::each_thread(|port| {
                if self.suspend(&port, own).is_none() {
                    port.release();
                }
            });
            if self.count == before {
                break;
            }
        }
    }

    fn suspend(&mut self, port: &Port, own: u64) -> Option<()> {
        let is_new = !self.threads().iter().any(|thread| thread.port.0 == port.0);
        let (id, thread_pointer) = is_new.then(|| port.identity())?.filter(|(id, _)| *id != own)?;
        self.overflowed |= self.count == MOST_THREADS;
        let slot = self.threads.get_mut(self.count).filter(|_| port.suspend())?;
        let (name, registers) = (port.name(), port.registers());
        *slot = Suspended { port: Port(port.0), id, name, registers, thread_pointer };
        self.count = self.count.wrapping_add(1);
        Some(())
    }

    fn resume(&mut self) {
        for thread in self.threads() {
            thread.port.resume();
            thread.port.release();
        }
        self.count = 0;
    }
}

pub(crate) fn run_reporter(
    incident: &mut Incident,
    plan: &Plan,
    others: &mut Stacks,
) -> Result<(), Failure> {
    unsafe extern "C" {
        fn __fork() -> i32;
    }
    let deadline = os::uptime().saturating_add(plan.settings.deadline);
    // The host may reap the reporter before we do, so its status comes through shared memory.
    let page = os::map(size_of::<AtomicI32>(), libc::MAP_SHARED).map_err(|_| Failure::NoProcess)?;
    // SAFETY: the page is zeros, and stays mapped until this function ends.
    let status = unsafe { AtomicI32::from_ptr(page as *mut i32) };
    others.suspend_all_but(incident.thread);
    // SAFETY: the child makes only system calls until it has a heap of its own.
    let reporter = unsafe { __fork() };
    if reporter == 0 {
        SUSPENDED.store(others, SeqCst);
        leave_parent(plan);
        status.store((plan.launcher.run_forked)(incident, plan), SeqCst);
        os::exit(0);
    }
    if incident.trigger == Trigger::Live {
        others.resume();
    }
    let failure = if reporter > 0 { wait(reporter, deadline) } else { Failure::NoProcess };
    others.resume();
    let is_done = status.load(SeqCst) == EXIT_DONE;
    // SAFETY: the reporter has ended, and the status was read.
    unsafe { os::unmap_pages(page, size_of::<AtomicI32>()) };
    if !is_done && incident.trigger == Trigger::Live {
        directory::tidy(plan, &incident.id());
    }
    if is_done { Ok(()) } else { Err(failure) }
}

/// Lets go of what the reporter should not share, and bounds its life should it outlive us.
fn leave_parent(plan: &Plan) {
    mach::forget_parent();
    let descriptors = os::limit(libc::RLIMIT_NOFILE).rlim_cur.min(4096) as i32;
    (3..descriptors).for_each(|fd| drop(File(fd)));
    os::make_room_for_files();
    call!(setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })).ok();
    os::set_default_action(libc::SIGALRM);
    os::set_timer(libc::ITIMER_REAL, plan.settings.deadline.saturating_add(Duration::from_secs(2)));
}

/// Waits for the reporter's end, and returns what that was unless it had finished.
fn wait(reporter: i32, deadline: Duration) -> Failure {
    let (mut status, mut is_late) = (0, false);
    let give_up = deadline.saturating_add(Duration::from_millis(500));
    while call!(waitpid(reporter, &mut status, libc::WNOHANG)) == Ok(0) && os::uptime() < give_up {
        if !is_late && os::uptime() >= deadline {
            is_late = true;
            call!(kill(reporter, libc::SIGKILL)).ok();
        }
        os::sleep(Duration::from_millis(1));
    }
    match libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGKILL {
        _ if is_late => Failure::Late,
        true => Failure::Killed,
        false => Failure::Crashed,
    }
}
