//! Stops the threads of the process under report, and lets them go.
//!
//! `PTRACE_SEIZE` and `PTRACE_INTERRUPT` stop a thread without a signal, so the process's parent sees
//! nothing. If the reporter dies, the kernel lets them all go.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::proc_files::{status_field, thread_name};
use crate::handler::incident::Incident;
use crate::handler::os::{self, syscall};
use crate::process::{Address, Registers, Thread};

#[cfg_attr(target_arch = "x86_64", path = "traced_x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "traced_aarch64.rs")]
mod traced;

/// How long to wait with no thread stopping. One in an uninterruptible sleep may never.
const PATIENCE: Duration = Duration::from_secs(1);
/// Threads may start others while we are stopping them.
const MOST_ROUNDS: usize = 8;

/// The stopped threads. They go on when this is dropped.
pub(crate) struct Stopped {
    /// The reporting thread first, then by id.
    pub threads: Vec<Thread>,
    pub missing: Vec<String>,
    /// Each thread that we hold, and the signal that it was about to take.
    held: Vec<(Pid, Option<Signal>)>,
}

/// The threads of a process.
pub(super) struct Tasks {
    pub dir: PathBuf,
    /// `/proc` belongs to another PID namespace, and numbers them differently.
    pub is_renumbered: bool,
}

impl Tasks {
    fn list(&self) -> Vec<(u64, PathBuf)> {
        let id = |dir: &Path| match self.is_renumbered {
            true => id_in_namespace(dir),
            false => dir.file_name()?.to_str()?.parse().ok(),
        };
        let dirs =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        dirs.filter_map(|dir| Some((id(&dir)?, dir))).collect()
    }
}

pub(super) fn id_in_namespace(dir: &Path) -> Option<u64> {
    status_field(&fs::read(dir.join("status")).ok()?, "NSpid")?
        .split_ascii_whitespace()
        .last()?
        .parse()
        .ok()
}

impl Stopped {
    /// With `refusal`, which says why, no thread is stopped and they are only listed.
    pub(super) fn stop(
        tasks: Option<&Tasks>,
        incident: &Incident,
        mut refusal: Option<String>,
    ) -> Self {
        let mut stopped = Self { threads: Vec::new(), missing: Vec::new(), held: Vec::new() };
        let (mut threads, mut ended) = (BTreeMap::new(), Vec::new());
        for _ in 0..MOST_ROUNDS {
            let mut new = tasks.map(Tasks::list).unwrap_or_default();
            new.retain(|(id, _)| !threads.contains_key(id));
            if new.is_empty() {
                break;
            }
            let mut seized = 0;
            for &(id, _) in &new {
                if id != incident.thread && refusal.is_none() {
                    match seize(id) {
                        Ok(()) => seized += 1,
                        Err(error) => {
                            refusal = refusal_of(error, id, &new);
                            ended.extend(refusal.is_none().then_some(id));
                        }
                    }
                }
            }
            // Read while they come to a stop.
            threads.extend(new.iter().map(|(id, dir)| {
                (*id, Thread { id: *id, name: thread_name(dir), ..Thread::default() })
            }));
            stopped.collect(seized, &mut threads);
        }

        for id in &ended {
            threads.remove(id);
        }
        let mut first = threads
            .remove(&incident.thread)
            .unwrap_or(Thread { id: incident.thread, ..Thread::default() });
        (first.registers, first.thread_pointer) =
            (Some(incident.registers), Some(incident.thread_pointer));
        let lost = threads.values().filter(|thread| thread.registers.is_none()).count();
        if tasks.is_none() {
            stopped
                .missing
                .push("other threads: /proc is not mounted, so they cannot be listed".into());
        } else if lost > 0 {
            let reason = refusal.as_deref().unwrap_or("they ended, or did not stop in time");
            stopped.missing.push(format!("the stacks of other threads ({lost}): {reason}"));
        }
        stopped.threads = [first].into_iter().chain(threads.into_values()).collect();
        stopped
    }

    /// Waits for `count` threads to stop, and reads their registers.
    fn collect(&mut self, mut count: usize, threads: &mut BTreeMap<u64, Thread>) {
        let mut give_up = Instant::now() + PATIENCE;
        while count > 0 {
            let (id, signal) = match waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG))
            {
                Ok(WaitStatus::StillAlive) if Instant::now() < give_up => {
                    let (child, pause) =
                        (os::bit(libc::SIGCHLD), os::timespec(Duration::from_millis(10)));
                    syscall!(SYS_rt_sigtimedwait, &raw const child, 0, &raw const pause, 8).ok();
                    continue;
                }
                Ok(WaitStatus::StillAlive) | Err(Errno::ECHILD) => return,
                Ok(WaitStatus::Stopped(id, signal)) => (id, Some(signal)),
                Ok(WaitStatus::PtraceEvent(id, ..)) => (id, None),
                _ => {
                    count -= 1;
                    continue;
                }
            };
            (count, give_up) = (count - 1, Instant::now() + PATIENCE);
            self.held.push((id, signal));
            if let Some(thread) = threads.get_mut(&(id.as_raw() as u64)) {
                (thread.registers, thread.thread_pointer) = read(id, signal.is_none()).unzip();
            }
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for &(id, signal) in &self.held {
            ptrace::detach(id, signal).ok();
        }
    }
}

fn seize(id: u64) -> nix::Result<()> {
    let id = Pid::from_raw(id as i32);
    ptrace::seize(id, ptrace::Options::empty())?;
    ptrace::interrupt(id)
}

/// `None` if the thread is only gone or going.
fn refusal_of(error: Errno, id: u64, tasks: &[(u64, PathBuf)]) -> Option<String> {
    let (_, dir) =
        tasks.iter().find(|(other, _)| *other == id).filter(|_| error != Errno::ESRCH)?;
    let status = fs::read(dir.join("status")).ok()?;
    status_field(&status, "State").filter(|state| !state.starts_with(['Z', 'X']))?;
    Some(match status_field(&status, "TracerPid") {
        Some("0") | None => format!("ptrace was denied ({error}), as by seccomp or Yama"),
        Some(tracer) => {
            format!("ptrace was denied: process {tracer}, a debugger or tracer, is attached")
        }
    })
}

fn read(id: Pid, stopped_by_us: bool) -> Option<(Registers, Address)> {
    if stopped_by_us {
        traced::hide_interruption(id);
    }
    traced::registers(id)
}

/// The calls that answer EINTR after a mere stop, and are safe to make again (signal(7)).
fn is_repeatable(number: i64) -> bool {
    use libc::*;
    let calls = [
        SYS_epoll_pwait2,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_read,
        SYS_readv,
        SYS_write,
        SYS_writev,
        SYS_accept,
        SYS_accept4,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_sendto,
        SYS_sendmsg,
        SYS_io_uring_enter,
    ];
    calls.contains(&number) || crate::handler::adopt::is_epoll_wait(number)
}
