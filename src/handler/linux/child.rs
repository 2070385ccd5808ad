//! Child processes that share our memory. They are quick to start at any size, have descriptors of
//! their own, may trace our threads, and send the host no `SIGCHLD`.

use core::ffi::c_void;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicUsize};
use core::time::Duration;

use super::os::{self, syscall};
use super::{machine, seccomp};
use crate::handler::chain;
use crate::handler::failure::EXIT_CRASHED;

// More exit statuses, after those that every system has.
pub(super) const EXIT_NO_PROCESS: i32 = 83;
pub(super) const EXIT_KILLED: i32 = 84;

/// The process that the host itself has allowed to trace it, or 0.
static HOSTS_TRACER: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn remember_hosts_tracer(process: usize) {
    HOSTS_TRACER.store(process, SeqCst);
}

/// Runs `work` in a child, on the stack that ends at `stack_top`, and `meanwhile` here. The child is
/// killed if it outlasts `meanwhile`, which is given a word that is 1 until the child ends.
///
/// # Safety
/// Nothing else uses the stack. `work` shares this thread's locals, `errno` among them.
pub(crate) unsafe fn run(
    stack_top: usize,
    work: impl FnOnce() -> i32,
    meanwhile: impl FnOnce(&AtomicU32),
) -> i32 {
    // `go` becomes the child's id once it may trace us.
    let (go, running, mut work) = (AtomicU32::new(0), AtomicU32::new(1), Some(work));
    let mut main = || {
        chain::exit_on_faults();
        // Outliving the process would keep all its memory.
        // SAFETY: it takes no pointer.
        unsafe { syscall!(SYS_prctl, libc::PR_SET_PDEATHSIG, libc::SIGKILL) }.ok();
        os::set_default_action(libc::SIGCHLD);
        os::set_default_action(libc::SIGALRM);
        // With a limit of 1 the kernel does not even start a program that collects cores.
        os::set_limit(libc::RLIMIT_CORE as _, [os::limit(libc::RLIMIT_CORE as _)[1].min(1); 2]);
        os::wait_while(&go, 0, os::uptime().saturating_add(Duration::from_secs(10)));
        // In another PID namespace, the ids that we and the process tell each other would be strangers'.
        match work.take().filter(|_| go.load(SeqCst) == os::process_id()) {
            Some(work) => work(),
            None => EXIT_NO_PROCESS,
        }
    };
    // Untraced, because a debugger would take it for a thread.
    let flags = libc::CLONE_VM | libc::CLONE_UNTRACED | libc::CLONE_CHILD_CLEARTID;
    // SAFETY: the caller vouches for the stack, and the child is reaped before this returns.
    let Some(child) = (unsafe { spawn(stack_top, flags, &running, &mut main) }) else {
        return EXIT_NO_PROCESS;
    };
    allow_tracing_by(child as usize);
    os::store_and_wake(&go, child as u32);
    meanwhile(&running);
    if running.load(SeqCst) == 1 {
        os::kill(child);
    }
    let status = reap(child);
    if let tracer @ 1.. = HOSTS_TRACER.load(SeqCst) {
        allow_tracing_by(tracer);
    }
    status
}

/// Yama lets one named process and its descendants trace us. The grant ends with that process.
fn allow_tracing_by(process: usize) {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_prctl, libc::PR_SET_PTRACER, process) }.ok();
}

/// # Safety
/// The stack is the child's alone, and all three outlive its use of our memory.
pub(super) unsafe fn spawn<F: FnMut() -> i32>(
    stack_top: usize,
    flags: i32,
    cleared_at_exit: &AtomicU32,
    main: &mut F,
) -> Option<i32> {
    extern "C" fn enter<F: FnMut() -> i32>(main: *mut c_void) -> i32 {
        // SAFETY: `spawn` passes its own `main`.
        unsafe { (*main.cast::<F>())() }
    }
    let arguments = [flags as usize, stack_top, 0, 0, 0, 0];
    if !seccomp::allows(libc::SYS_clone, &arguments) {
        return None;
    }
    let main = core::ptr::from_mut(main).cast();
    // SAFETY: the caller vouches for them.
    let child =
        unsafe { machine::clone(enter::<F>, stack_top, flags, main, cleared_at_exit.as_ptr()) };
    (child > 0).then_some(child as i32)
}

/// Waits for a child, and returns its exit status.
pub(super) fn reap(child: i32) -> i32 {
    os::wait_for_child(child, 0).map_or(EXIT_CRASHED, |(_, status)| exit_status(status))
}

pub(super) fn exit_status(status: i32) -> i32 {
    match libc::WIFSIGNALED(status) {
        true if libc::WTERMSIG(status) == libc::SIGKILL => EXIT_KILLED,
        true => EXIT_CRASHED,
        false => libc::WEXITSTATUS(status),
    }
}
