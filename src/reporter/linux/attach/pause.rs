//! Holds another process's threads still for a bounded time.
//!
//! The tracer is a thread of its own. So it lets go on time whatever the analysis is doing, and when
//! it ends the kernel frees even a thread that never stopped. It waits for no child: a wait would take
//! a pending signal out of the kernel's hands, or an exit status from a caller that is the parent.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::super::threads::{fixed, thread_name};
use super::{access, transfer};
use crate::handler::blocked::{Activity, BlockedCall, is_epoll_wait};
use crate::handler::kernel_files::stat_field;
use crate::handler::os;
use crate::handler::tracing::{self, Stop};
use crate::process::{self, Address, Mapping, Registers, Thread};

/// How long a thread may take to stop. The others are not held for it past the pause's limit.
const PATIENCE: Duration = Duration::from_secs(2);
/// How much of a running thread's stack is copied as soon as it stops, and how much below its pointer.
const STACK_COPY: u64 = 64 << 10;
const RED_ZONE: u64 = 128;
/// How far a lock reaches before and after the word that its waiters sleep on.
const BEFORE_FUTEX: u64 = 12;
const AFTER_FUTEX: u64 = 32;

/// What is learned of a thread before the pause.
pub(super) struct Task {
    /// As the process itself numbers it, which is what its locks record.
    id: u64,
    /// In our PID namespace.
    outer_id: u32,
    dir: PathBuf,
    name: Option<String>,
    /// As `ps` shows it.
    state: char,
}

impl Task {
    pub fn new((id, dir): (u64, PathBuf)) -> Option<Self> {
        let state = stat_field(&fs::read(dir.join("stat")).ok()?, 3)?.chars().next()?;
        let (outer_id, name) = (dir.file_name()?.to_str()?.parse().ok()?, thread_name(&dir));
        (!matches!(state, 'Z' | 'X')).then_some(Self { id, outer_id, dir, name, state })
    }

    /// With the registers that `/proc` tells, if it is asleep.
    pub fn as_it_sleeps(&self) -> Thread {
        Thread { registers: self.asleep_at(), ..self.thread() }
    }

    fn thread(&self) -> Thread {
        Thread { id: self.id, name: self.name.clone(), ..Thread::default() }
    }

    fn asleep_at(&self) -> Option<Registers> {
        match Activity::of(&fixed(&self.dir)) {
            Activity::Blocked(call) => Some(call.registers()),
            _ => None,
        }
    }

    /// Whether the kernel alone carries the call on after a stop, so that our death cannot fail it.
    fn may_stop_in(&self, call: &BlockedCall) -> bool {
        match self.state {
            'D' => false,
            'T' => true,
            _ => !is_epoll_wait(call.number) && call.outlasts_a_stop(&fixed(&self.dir)),
        }
    }
}

pub(super) struct Seen {
    /// By id.
    pub threads: Vec<Thread>,
    /// The innermost stack of each thread that was running, and the locks that the others waited for.
    pub copies: Vec<(Address, Vec<u8>)>,
    /// Why some threads have no registers.
    pub missing: Option<String>,
}

/// Runs `read` while the threads are held, for `longest` at most. Also returns whether that sufficed.
pub(super) fn during<T>(
    tasks: &[Task],
    mappings: &[Mapping],
    longest: Duration,
    read: impl FnOnce(Seen) -> T,
) -> (T, bool) {
    // Ctrl-Z must not leave the process held, nor Ctrl-C a call half repaired.
    let mask = os::mask_signals(libc::SIG_BLOCK, !os::fatal_signals());
    let ((seen, on_seen), (done, on_done)) = (mpsc::channel(), mpsc::channel::<()>());
    let result = thread::scope(|scope| {
        let tracer = scope.spawn(move || {
            let mut pause = Pause::new(tasks, mappings, longest);
            seen.send(pause.stop_all()).ok();
            let left = pause.end.saturating_duration_since(Instant::now());
            let is_in_time = on_done.recv_timeout(left) != Err(mpsc::RecvTimeoutError::Timeout);
            pause.release();
            // From here on a signal can do no harm, and a read that hangs should not outlive Ctrl-C.
            os::mask_signals(libc::SIG_SETMASK, mask);
            on_done.recv().ok();
            is_in_time && !left.is_zero()
        });
        let result = read(on_seen.recv().expect("the tracer's threads"));
        drop(done);
        (result, tracer.join().unwrap_or(false))
    });
    os::mask_signals(libc::SIG_SETMASK, mask);
    result
}

struct Pause<'a> {
    tasks: &'a [Task],
    mappings: &'a [Mapping],
    memory: Option<File>,
    end: Instant,
    seen: Seen,
    /// Told to stop and not yet stopped: an index into `tasks`, and the call that it was seen in.
    asked: Vec<(usize, Option<BlockedCall>)>,
    held: Vec<Stop>,
}

impl<'a> Pause<'a> {
    fn new(tasks: &'a [Task], mappings: &'a [Mapping], longest: Duration) -> Self {
        let memory = tasks.iter().find_map(|task| File::open(task.dir.join("mem")).ok());
        let threads = tasks.iter().map(Task::thread).collect();
        let seen = Seen { threads, copies: Vec::new(), missing: None };
        let (asked, held) = (Vec::new(), Vec::new());
        Self { tasks, mappings, memory, end: Instant::now() + longest, seen, asked, held }
    }

    fn stop_all(&mut self) -> Seen {
        let tasks = self.tasks;
        let mut order: Vec<_> = (0..tasks.len()).collect();
        // The running ones first, which frees processors for the sleepers to stop on.
        order.sort_by_key(|&index| tasks[index].state != 'R');
        let mut refused = None;
        for index in order {
            if let Err(errno) = self.ask(index) {
                refused = refused.or((errno != libc::ESRCH).then_some((index, errno)));
            }
            self.collect();
        }
        let give_up = Instant::now() + PATIENCE;
        while !self.asked.is_empty() && Instant::now() < give_up {
            thread::sleep(Duration::from_micros(20));
            self.collect();
            if Instant::now() >= self.end {
                self.asked.retain(|&(index, _)| access::is_alive(&tasks[index].dir));
            }
        }
        let mut threads = Vec::new();
        for (mut thread, task) in std::mem::take(&mut self.seen.threads).into_iter().zip(tasks) {
            // One that did not stop has most likely begun an uninterruptible sleep.
            thread.registers = thread.registers.or_else(|| task.asleep_at());
            if thread.registers.is_some() || access::is_alive(&task.dir) {
                threads.push(thread);
            }
        }
        threads.sort_by_key(|thread| thread.id);
        let lost = threads.iter().filter(|thread| thread.registers.is_none()).count();
        let missing = (lost > 0).then(|| {
            let reason = refused.map_or("they did not stop in time".into(), |(index, errno)| {
                access::refusal(&tasks[index].dir, &io::Error::from_raw_os_error(errno))
            });
            format!("the stacks of {lost} of its threads: {reason}")
        });
        Seen { threads, copies: std::mem::take(&mut self.seen.copies), missing }
    }

    /// Tells a thread to stop, or takes what `/proc` knows if a stop would disturb its call.
    fn ask(&mut self, index: usize) -> Result<(), i32> {
        let task = &self.tasks[index];
        let call = match Activity::of(&fixed(&task.dir)) {
            Activity::Running => None,
            Activity::Blocked(call) if task.may_stop_in(&call) => Some(call),
            Activity::Blocked(call) => {
                self.seen.threads[index].registers = Some(call.registers());
                self.copy_lock(&call);
                return Ok(());
            }
            Activity::Unknown if access::is_alive(&task.dir) => return Err(libc::EACCES),
            Activity::Unknown => return Err(libc::ESRCH),
        };
        tracing::interrupt(task.outer_id)?;
        self.asked.push((index, call));
        Ok(())
    }

    /// Reads the threads that have stopped. Once the time is up, each goes on as soon as it is read.
    fn collect(&mut self) {
        for (index, call) in std::mem::take(&mut self.asked) {
            match Stop::of(self.tasks[index].outer_id) {
                Some(stop) => self.read(stop, index, call),
                None => self.asked.push((index, call)),
            }
        }
        if Instant::now() >= self.end {
            self.release();
        }
    }

    fn read(&mut self, stop: Stop, index: usize, call: Option<BlockedCall>) {
        self.held.push(stop);
        let (task, thread) = (&self.tasks[index], &mut self.seen.threads[index]);
        let finish_call = || transfer::install(stop.thread, self.memory.as_ref()?, self.mappings);
        // What a stop by signal did to a call is not ours to undo.
        let read = match task.state {
            'T' => stop.registers(),
            _ => stop.read_and_repair(&fixed(&task.dir), call.as_ref(), &finish_call),
        };
        (thread.registers, thread.thread_pointer) = read.unzip();
        if let Some(call) = call {
            self.copy_lock(&call);
        } else if let Some((registers, _)) = read
            && let Some(stack) = process::mapping_at(self.mappings, registers.sp())
        {
            let start = (registers.sp() - RED_ZONE).max(stack.range.start);
            self.copy(start, (stack.range.end - start).min(STACK_COPY));
        }
    }

    /// Read after the pause, a lock that its waiter has taken since would look like a deadlock.
    fn copy_lock(&mut self, call: &BlockedCall) {
        if call.number == libc::SYS_futex {
            self.copy(Address(call.arguments[0]) - BEFORE_FUTEX, BEFORE_FUTEX + AFTER_FUTEX);
        }
    }

    fn copy(&mut self, start: Address, size: u64) {
        let mut bytes = vec![0; size as usize];
        let count = self.memory.as_ref().and_then(|it| it.read_at(&mut bytes, start.0).ok());
        bytes.truncate(count.unwrap_or(0));
        self.seen.copies.push((start, bytes));
    }

    /// The sleepers first: a running thread could take our processor before the rest are free.
    fn release(&mut self) {
        self.held.drain(..).rev().for_each(|stop| stop.release());
    }
}
