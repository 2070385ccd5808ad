//! Starts the reporter and waits for it, under the deadline.
//!
//! A supervisor stands between the two: a [`child`] that makes room among its descriptors, and keeps the
//! reporter within the memory that is left. The reporter is a [fresh instance](super::program) of our
//! module, which has a healthy heap and needs no helper program, or else a copy of this process.

use core::ffi::CStr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU32};
use core::time::Duration;

use libc::{AT_FDCWD, O_RDONLY, WNOHANG};

use super::child::{self, EXIT_KILLED, EXIT_NO_PROCESS};
use super::os::{self, File, syscall};
use super::own_file::OwnFile;
use super::room::Room;
use super::{kernel_files, own_threads, program, valgrind};
use crate::handler::failure::{EXIT_CRASHED, EXIT_DONE};
use crate::handler::incident::{Incident, PathText, Plan, Trigger};
use crate::handler::workspace::Stack;
use crate::handler::{Failure, directory, standard_error};

/// The descriptors that the reporter starts with. Any of them may be closed.
pub(crate) const MODULE_FD: i32 = 3;
pub(crate) const MEMORY_FD: i32 = 4;
pub(crate) const STDERR_FD: i32 = 5;

const EXIT_NO_MEMORY: i32 = 85;

/// What `init` prepared for starting the reporter.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    pub own_file: OwnFile,
    /// False in a privileged program, whose reporter would not have its rights.
    pub may_exec: bool,
    /// The dynamic loader's path. It is empty in a static executable.
    pub loader: PathText,
    /// `LD_LIBRARY_PATH=…`, with the directory of the C library.
    pub search_path: PathText,
    /// Where a fresh instance starts, given its first stack pointer.
    pub run_fresh: unsafe extern "C" fn(*const usize) -> !,
    /// Runs the reporter in a copy of this process, and returns its exit status.
    pub run_forked: fn(&Incident) -> i32,
    /// [`machine::finish_call`](super::machine::finish_call), in this process.
    pub finish_call: usize,
}

pub(crate) struct Stacks {
    supervisor: Stack<{ 256 << 10 }>,
    exec: Stack<{ 64 << 10 }>,
}

pub(crate) fn run_reporter(
    incident: &mut Incident,
    plan: &Plan,
    stacks: &mut Stacks,
) -> Result<(), Failure> {
    /// Its six, and those that it opens at one time.
    const DESCRIPTORS: u64 = 10;
    if matches!(os::limit(libc::RLIMIT_NOFILE as _), [_, ..DESCRIPTORS]) {
        return Err(Failure::NoDescriptors);
    }
    if valgrind::is_running() {
        return Err(Failure::Valgrind);
    }
    let deadline = os::uptime().saturating_add(plan.settings.deadline);
    let (stack, exec_stack) =
        (Stack::top(&raw mut stacks.supervisor), Stack::top(&raw mut stacks.exec));
    let (reporter, mut is_late, mut status) = (AtomicI32::new(0), false, EXIT_NO_PROCESS);
    own_threads::with_hosts_descriptors(&mut || {
        let (parent, reporter) = (os::thread_id() as u32, &reporter);
        let supervise =
            || Supervisor { incident, plan, exec_stack, parent, reporter, deadline }.run();
        let wait = |running: &AtomicU32| {
            // Nothing faults meanwhile, so one of these would be the host's.
            let mask =
                os::mask_signals(libc::SIG_BLOCK, os::bit(libc::SIGSEGV) | os::bit(libc::SIGBUS));
            is_late = !os::wait_while(running, 1, deadline);
            if let (true, reporter @ 1..) = (is_late, reporter.load(SeqCst)) {
                os::kill(reporter);
            }
            // The supervisor gets a moment to reap the reporter, so that no orphan is left.
            os::wait_while(running, 1, deadline.saturating_add(Duration::from_millis(500)));
            os::mask_signals(libc::SIG_SETMASK, mask);
        };
        // SAFETY: the stack is reserved for the supervisor, which uses no thread-local.
        status = unsafe { child::run(stack, supervise, wait) };
    });
    match status {
        EXIT_DONE => Ok(()),
        _ if is_late => Err(Failure::Late),
        EXIT_NO_PROCESS => Err(Failure::NoProcess),
        EXIT_NO_MEMORY => Err(Failure::NoMemory),
        EXIT_KILLED => Err(Failure::Killed),
        _ => Err(Failure::Crashed),
    }
}

struct Supervisor<'a> {
    incident: &'a mut Incident,
    plan: &'a Plan,
    exec_stack: usize,
    /// The thread whose control block this process shares.
    parent: u32,
    /// The reporter's id while it runs.
    reporter: &'a AtomicI32,
    deadline: Duration,
}

impl Supervisor<'_> {
    fn run(mut self) -> i32 {
        use libc::{RLIMIT_AS, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_NPROC};
        for resource in [RLIMIT_NOFILE, RLIMIT_FSIZE, RLIMIT_AS, RLIMIT_DATA, RLIMIT_NPROC] {
            os::lift_limit(resource as _);
        }
        arrange_descriptors();
        let status = self.report();
        // Here, since a host that lives on must not see us open anything.
        if status != EXIT_DONE && self.incident.trigger == Trigger::Live {
            directory::tidy(self.plan, &self.incident.id());
        }
        status
    }

    fn report(&mut self) -> i32 {
        let half = self.plan.settings.deadline.checked_div(2).unwrap_or_default();
        // Many siblings do not queue: the raw record of each says why the kernel may take it.
        let may_queue =
            !self.incident.pressure.as_ref().is_some_and(|it| it.share.is_one_of_many());
        let give_up = if may_queue { self.deadline.saturating_sub(half) } else { Duration::ZERO };
        let mut room = Room::new();
        let Some(budget) = room.reserve(give_up) else {
            return EXIT_NO_MEMORY;
        };
        self.incident.budget = budget;
        let (incident, plan) = (&*self.incident, self.plan);
        let module = plan.launcher.own_file.open(budget);
        let has_module = module.is_some();
        move_to(module, MODULE_FD);

        if has_module && can_exec(&plan.launcher) {
            let before = directory::version(plan, &incident.id());
            let mut exec = || {
                self.reporter.store(os::process_id() as i32, SeqCst);
                limit_reporter(plan);
                program::exec(&plan.launcher, incident)
            };
            let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
            // SAFETY: the stack is reserved for this child, and we are suspended until it calls `exec`.
            let child = unsafe { child::spawn(self.exec_stack, flags, &0.into(), &mut exec) };
            let status = self.wait(child, &mut room);
            // A fork's report might be poorer than what the first reporter has left.
            if [EXIT_DONE, EXIT_KILLED, EXIT_NO_MEMORY].contains(&status)
                || directory::version(plan, &incident.id()) != before
            {
                return status;
            }
        }
        // SAFETY: the child has a copy of everything, and only ever exits.
        match unsafe { syscall!(SYS_clone, libc::SIGCHLD) } {
            Ok(0) => {
                replace_cached_id(self.parent);
                limit_reporter(plan);
                os::exit((plan.launcher.run_forked)(incident))
            }
            forked => self.wait(forked.ok().map(|child| child as i32), &mut room),
        }
    }

    /// Returns the reporter's exit status. It is killed if it is about to cost the host its life.
    fn wait(&self, reporter: Option<i32>, room: &mut Room) -> i32 {
        let Some(reporter) = reporter else { return EXIT_NO_PROCESS };
        self.reporter.store(reporter, SeqCst);
        let status = loop {
            let Some(pause) = room.time_left() else {
                os::kill(reporter);
                break Some(child::reap(reporter))
                    .filter(|&it| it == EXIT_DONE)
                    .unwrap_or(EXIT_NO_MEMORY);
            };
            if os::take_signal(os::bit(libc::SIGCHLD), pause) == Err(libc::ENOSYS) {
                break child::reap(reporter);
            }
            match os::wait_for_child(reporter, WNOHANG) {
                Ok((0, _)) => {}
                ended => {
                    break ended.map_or(EXIT_CRASHED, |(_, status)| child::exit_status(status));
                }
            }
        };
        self.reporter.store(0, SeqCst);
        status
    }
}

/// Leaves only the descriptors that the reporter expects, and nowhere for the loader to print.
fn arrange_descriptors() {
    move_to(standard_error::is_for_messages().then(|| File(libc::STDERR_FILENO)), STDERR_FD);
    // SAFETY: this process's descriptors are copies, which nothing here uses.
    if os::has_seccomp_filter() || unsafe { syscall!(SYS_close_range, 6, u32::MAX, 0) }.is_err() {
        kernel_files::close_descriptors_from(6)
            .unwrap_or_else(|| (6..1024).for_each(|fd| drop(File(fd))));
    }
    let open = |path: &CStr| File::open(AT_FDCWD, path, O_RDONLY).ok();
    [0, 1, 2, MODULE_FD, MEMORY_FD].into_iter().for_each(|fd| drop(File(fd)));
    // Opened here, where it is our own memory, this needs no permission to trace.
    move_to(open(c"/proc/self/mem"), MEMORY_FD);
    (0..=MODULE_FD).for_each(|fd| move_to(open(c"/"), fd));
}

/// Makes `to` the file's descriptor, to be kept across `exec`, or closes `to`.
pub(super) fn move_to(file: Option<File>, to: i32) {
    // SAFETY: neither call takes a pointer, and nothing owns `to`.
    let moved = file.map(|file| unsafe {
        match file.0 == to {
            true => syscall!(SYS_fcntl, core::mem::ManuallyDrop::new(file).0, libc::F_SETFD, 0),
            false => syscall!(SYS_dup3, file.0, to, 0),
        }
    });
    if !matches!(moved, Some(Ok(_))) {
        drop(File(to));
    }
}

/// Whether a fresh process would have our rights, and could read our memory.
fn can_exec(launcher: &Launcher) -> bool {
    // SAFETY: these take no argument.
    let keeps_ids = unsafe {
        syscall!(SYS_getuid) == syscall!(SYS_geteuid)
            && syscall!(SYS_getgid) == syscall!(SYS_getegid)
    };
    launcher.may_exec && keeps_ids && os::status(MEMORY_FD, c"").is_ok()
}

/// musl and older glibcs keep a thread's id in its control block. If the copy in a fork kept the old one,
/// an `abort` there would signal the host.
fn replace_cached_id(old: u32) {
    // SAFETY: the id is within the block's first 800 bytes in both libraries, and this is our own copy.
    unsafe {
        let mut words = (0..200).map(|index| (libc::pthread_self() as *mut u32).add(index));
        words.find(|word| word.read() == old).into_iter().for_each(|id| *id = os::process_id());
    }
}

fn limit_reporter(plan: &Plan) {
    // This ends a reporter that has outlived everyone who would have ended it.
    os::set_timer(libc::ITIMER_REAL, plan.settings.deadline.saturating_add(Duration::from_secs(2)));
    // If a cgroup runs out of memory all the same, the kernel should kill the reporter and not the host.
    // The setting does not reach a process whose memory a `vfork` child shares (Linux 6.1, fs/proc/base.c).
    let score = File::open(AT_FDCWD, c"/proc/self/oom_score_adj", libc::O_WRONLY);
    score.and_then(|score| score.write_all(b"1000")).ok();
}
