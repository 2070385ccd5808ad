//! Starts the reporter and waits for it, under the deadline.
//!
//! A supervisor stands between the two. It shares our memory, so it is quick to start at any size;
//! it has its own descriptors to make room in; and it never calls `exec`, so its end sends the host
//! no `SIGCHLD`. It tries the host's own executable with our library preloaded, which gives a healthy
//! heap without a helper program, and else a copy of this process.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::time::Duration;

use libc::{AT_FDCWD, CLONE_VFORK, CLONE_VM, O_RDONLY, SIGKILL};

use super::os::{self, File, syscall};
use super::signals;
use crate::handler::incident::{Incident, PathText, Plan};
use crate::handler::stage0::Stack;
use crate::handler::text::Text;
use crate::handler::{Failure, dispositions};
use crate::process::Address;

/// Holds the address of the [`Incident`], and turns the executable into the reporter.
pub(crate) const MARKER: &CStr = c"LASTGASP_REPORTER";
/// The descriptors that the reporter starts with. Any of them may be closed.
pub(crate) const LIBRARY_FD: i32 = 3;
pub(crate) const MEMORY_FD: i32 = 4;
pub(crate) const STDERR_FD: i32 = 5;
pub(crate) const LIBRARY_PATH: &CStr = c"/proc/self/fd/3";

/// The reporter's exit statuses. Success is not 0, which a host's own `main` might return.
pub(crate) const EXIT_DONE: i32 = 80;
pub(crate) const EXIT_CRASHED: i32 = 81;
pub(crate) const EXIT_UNABLE: i32 = 82;
const EXIT_NO_PROCESS: i32 = 83;
const EXIT_KILLED: i32 = 84;

/// What `init` prepared for starting the reporter.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    /// Our own library, held open so that a deploy cannot take it away; or -1.
    pub library: i32,
    pub library_path: PathText,
    /// What the library was at `init`; `None` if we are part of the executable.
    pub identity: Option<Identity>,
    /// False where the loader would ignore `LD_PRELOAD` and run the host's `main`.
    pub may_exec: bool,
    /// `LD_LIBRARY_PATH=…`, which the executable may need in order to load.
    pub search_path: Text<4096>,
    /// Runs the reporter in a copy of this process, and returns its exit status.
    pub run_forked: fn(&Incident) -> i32,
}

/// Device, inode, size and time of the last write.
pub(crate) type Identity = [u64; 5];

pub(crate) fn identity(fd: i32) -> Option<Identity> {
    let file = os::status(fd, c"").ok().filter(|_| fd >= 0)?;
    Some([
        file.st_dev,
        file.st_ino,
        file.st_size as u64,
        file.st_mtime as u64,
        file.st_mtime_nsec as u64,
    ])
}

pub(crate) struct Stacks {
    supervisor: Stack<{ 128 << 10 }>,
    exec: Stack<{ 64 << 10 }>,
}

/// Shared by the reporting thread and the supervisor.
struct Job<'a> {
    incident: &'a Incident,
    plan: &'a Plan,
    exec_stack: usize,
    /// Becomes the supervisor's id once it may trace us.
    go: AtomicU32,
    /// The kernel zeroes this as the supervisor ends.
    running: AtomicU32,
    reporter: AtomicI32,
}

pub(crate) fn run_reporter(
    incident: &Incident,
    plan: &Plan,
    stacks: &mut Stacks,
) -> Result<(), Failure> {
    /// Its six, and those that it opens at one time.
    const DESCRIPTORS: u64 = 10;
    if matches!(os::limit(libc::RLIMIT_NOFILE as _), [_, ..DESCRIPTORS]) {
        return Err(Failure::NoDescriptors);
    }
    let deadline = os::uptime().saturating_add(plan.settings.deadline);
    let exec_stack = Stack::top(&raw mut stacks.exec);
    let job =
        Job { incident, plan, exec_stack, go: 0.into(), running: 1.into(), reporter: 0.into() };
    // Untraced, because a debugger would take it for a thread.
    let flags = CLONE_VM | libc::CLONE_UNTRACED | libc::CLONE_CHILD_CLEARTID;
    let stack = Stack::top(&raw mut stacks.supervisor);
    let supervisor = spawn(supervise, stack, flags, &job).ok_or(Failure::NoProcess)?;
    // Yama lets a named process and its descendants trace us. The grant ends with that process.
    syscall!(SYS_prctl, libc::PR_SET_PTRACER, supervisor).ok();
    job.go.store(supervisor as u32, SeqCst);
    syscall!(SYS_futex, job.go.as_ptr(), libc::FUTEX_WAKE, 1).ok();

    let is_late = !wait_while(&job.running, 1, deadline);
    if is_late {
        // The supervisor gets a moment to reap the reporter, so that no orphan is left.
        if let reporter @ 1.. = job.reporter.load(SeqCst) {
            syscall!(SYS_kill, reporter, SIGKILL).ok();
        }
        if !wait_while(&job.running, 1, os::uptime().saturating_add(Duration::from_millis(500))) {
            syscall!(SYS_kill, supervisor, SIGKILL).ok();
        }
    }
    match reap(supervisor) {
        EXIT_DONE => Ok(()),
        _ if is_late => Err(Failure::Late),
        EXIT_NO_PROCESS => Err(Failure::NoProcess),
        EXIT_KILLED => Err(Failure::Killed),
        _ => Err(Failure::Crashed),
    }
}

extern "C" fn supervise(job: *mut c_void) -> i32 {
    // SAFETY: `run_reporter` keeps the job alive until it has reaped us.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    signals::exit_on_faults();
    // Outliving the process would keep all its memory.
    syscall!(SYS_prctl, libc::PR_SET_PDEATHSIG, SIGKILL).ok();
    [libc::SIGCHLD, libc::SIGALRM].into_iter().for_each(dispositions::set_default);
    os::set_limit(libc::RLIMIT_CORE as _, [0, 0]);
    for resource in [
        libc::RLIMIT_NOFILE,
        libc::RLIMIT_FSIZE,
        libc::RLIMIT_AS,
        libc::RLIMIT_DATA,
        libc::RLIMIT_NPROC,
    ] {
        os::lift_limit(resource as _);
    }
    arrange_descriptors(&job.plan.launcher);
    wait_while(&job.go, 0, os::uptime().saturating_add(job.plan.settings.deadline));
    // In another PID namespace, the ids that we and the process tell each other would be strangers'.
    if job.go.load(SeqCst) != os::process_id() {
        return EXIT_NO_PROCESS;
    }

    let wait = |reporter: Option<i32>| {
        job.reporter.store(reporter.unwrap_or(0), SeqCst);
        let status = reporter.map_or(EXIT_NO_PROCESS, reap);
        job.reporter.store(0, SeqCst);
        status
    };
    if can_exec(&job.plan.launcher) {
        let status =
            wait(spawn(exec_reporter, job.exec_stack, CLONE_VM | CLONE_VFORK | libc::SIGCHLD, job));
        if [EXIT_DONE, EXIT_KILLED].contains(&status) {
            return status;
        }
    }
    match syscall!(SYS_clone, libc::SIGCHLD) {
        Ok(0) => {
            limit_lifetime(job.plan);
            be_first_to_be_killed();
            os::exit((job.plan.launcher.run_forked)(job.incident))
        }
        forked => wait(forked.ok().map(|pid| pid as i32)),
    }
}

/// Leaves only the three descriptors that the reporter expects, and nowhere for the loader to print.
fn arrange_descriptors(launcher: &Launcher) {
    let move_to = |from: i32, to: i32| {
        let moved = if from == to {
            syscall!(SYS_fcntl, to, libc::F_SETFD, 0)
        } else {
            syscall!(SYS_dup3, from, to, 0)
        };
        if moved.is_err() || from != to {
            drop(File(if moved.is_ok() { from } else { to }));
        }
    };
    let open_as = |path: &CStr, to: i32| {
        move_to(
            syscall!(SYS_openat, AT_FDCWD, path.as_ptr(), O_RDONLY).map_or(-1, |fd| fd as i32),
            to,
        );
    };
    // The host may have closed our descriptor, and its number may be another file's by now.
    let is_held = launcher.identity.is_some() && identity(launcher.library) == launcher.identity;
    move_to(if is_held { launcher.library } else { -1 }, LIBRARY_FD);
    move_to(libc::STDERR_FILENO, STDERR_FD);
    if syscall!(SYS_close_range, STDERR_FD.wrapping_add(1), u32::MAX, 0).is_err() {
        let [limit, _] = os::limit(libc::RLIMIT_NOFILE as _);
        (STDERR_FD.wrapping_add(1)..limit.min(4096) as i32).for_each(|fd| drop(File(fd)));
    }
    [0, 1, 2, MEMORY_FD].into_iter().for_each(|fd| drop(File(fd)));
    // Opened here, where it is our own memory, this needs no permission to trace.
    open_as(c"/proc/self/mem", MEMORY_FD);
    if !is_held && launcher.identity.is_some() {
        open_as(launcher.library_path.as_c_str(), LIBRARY_FD);
    }
    (0..3).for_each(|fd| open_as(c"/", fd));
}

/// Whether `exec` is sure to run our constructor. If it did not, it would run the host's `main`.
fn can_exec(launcher: &Launcher) -> bool {
    let keeps_ids = syscall!(SYS_getuid) == syscall!(SYS_geteuid)
        && syscall!(SYS_getgid) == syscall!(SYS_getegid);
    let can_load = || {
        File::open(AT_FDCWD, LIBRARY_PATH, O_RDONLY)
            .is_ok_and(|file| identity(file.0) == launcher.identity && may_run(&file))
    };
    launcher.may_exec
        && keeps_ids
        && identity(MEMORY_FD).is_some()
        && (launcher.identity.is_none() || can_load())
}

/// A mount or a security module may have come to forbid it since the library was loaded.
fn may_run(library: &File) -> bool {
    let mapped = syscall!(SYS_mmap, 0, 1, libc::PROT_EXEC, libc::MAP_PRIVATE, library.0, 0);
    // A fresh address space will have the room that this one lacks.
    matches!(mapped.map(|start| os::unmap_pages(start, 1)), Ok(()) | Err(libc::ENOMEM))
}

extern "C" fn exec_reporter(job: *mut c_void) -> i32 {
    // SAFETY: the supervisor, which holds the job, is suspended until we have called `exec`.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    job.reporter.store(os::process_id() as i32, SeqCst);
    limit_lifetime(job.plan);
    be_first_to_be_killed();
    // An executable that gained privileges would ignore the preload.
    syscall!(SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1).ok();
    let launcher = &job.plan.launcher;
    let mut marker = Text::<64>::of(MARKER.to_bytes());
    marker.print(format_args!("={}", Address::of(job.incident).0));
    let mut preload = Text::<64>::of(b"LD_PRELOAD=");
    preload.push(if launcher.identity.is_some() { LIBRARY_PATH.to_bytes() } else { b"" });
    let arguments = [c"lastgasp-reporter".as_ptr(), std::ptr::null()];
    let environment = [
        marker.as_c_str().as_ptr(),
        preload.as_c_str().as_ptr(),
        launcher.search_path.as_c_str().as_ptr(),
        std::ptr::null(),
    ];
    syscall!(SYS_execve, c"/proc/self/exe".as_ptr(), arguments.as_ptr(), environment.as_ptr()).ok();
    EXIT_UNABLE
}

/// Ends a reporter that has outlived everyone who would have ended it.
fn limit_lifetime(plan: &Plan) {
    let timer = [0, 0, plan.settings.deadline.as_secs().saturating_add(2), 0];
    syscall!(SYS_setitimer, libc::ITIMER_REAL, timer.as_ptr(), 0).ok();
}

/// If the reporter takes the last of a cgroup's memory, the kernel should kill it and not the host.
/// The setting does not reach a process whose memory a `vfork` child shares (Linux 6.1, fs/proc/base.c).
fn be_first_to_be_killed() {
    let score = File::open(AT_FDCWD, c"/proc/self/oom_score_adj", libc::O_WRONLY);
    score.and_then(|score| score.write_all(b"1000")).ok();
}

fn spawn(
    main: extern "C" fn(*mut c_void) -> i32,
    stack_top: usize,
    flags: i32,
    job: &Job<'_>,
) -> Option<i32> {
    // SAFETY: the stack is reserved for this child, and the job outlives it.
    let child = unsafe {
        super::machine::clone(
            main,
            stack_top,
            flags,
            std::ptr::from_ref(job).cast_mut().cast(),
            job.running.as_ptr(),
        )
    };
    (child > 0).then_some(child as i32)
}

/// The child's exit status.
fn reap(child: i32) -> i32 {
    let mut status = 0;
    while syscall!(SYS_wait4, child, &raw mut status, libc::__WALL, 0) == Err(libc::EINTR) {}
    match libc::WIFSIGNALED(status) {
        true if libc::WTERMSIG(status) == SIGKILL => EXIT_KILLED,
        true => EXIT_CRASHED,
        false => libc::WEXITSTATUS(status),
    }
}

/// Whether `word` stopped being `value` before `deadline`.
fn wait_while(word: &AtomicU32, value: u32, deadline: Duration) -> bool {
    while word.load(SeqCst) == value {
        let Some(left) = deadline.checked_sub(os::uptime()).map(os::timespec) else { return false };
        syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &raw const left).ok();
    }
    true
}
