//! Stops the threads of the process under report, and lets them go.
//!
//! In a process that lives on, a thread is left asleep unless its call would end exactly as if it had not
//! been stopped. Then `/proc` gives its stack pointer and program counter.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use crate::handler::blocked::{Activity, BlockedCall};
use crate::handler::incident::{Incident, Trigger};
use crate::handler::kernel_files::{FixedPath, status_field};
use crate::handler::tracing::{self, Stop};
use crate::process::Thread;

/// How long to wait with no thread stopping. One in an uninterruptible sleep may never.
const PATIENCE: Duration = Duration::from_secs(1);
/// Threads may start others while we are stopping them.
const MOST_ROUNDS: usize = 8;

/// The stopped threads. They go on when this is dropped.
pub(crate) struct Stopped {
    /// The reporting thread first, then by id.
    pub threads: Vec<Thread>,
    pub missing: Vec<String>,
    stops: Vec<Stop>,
}

/// The threads of a process.
pub(super) struct Tasks {
    pub dir: PathBuf,
    /// `/proc` belongs to another PID namespace, and numbers them differently.
    pub is_renumbered: bool,
    /// Where the process has [`finish_call`](crate::handler::machine::finish_call).
    pub finish_call: usize,
}

impl Tasks {
    pub fn list(&self) -> Vec<(u64, PathBuf)> {
        let id = |dir: &Path| match self.is_renumbered {
            true => id_in_namespace(dir),
            false => dir.file_name()?.to_str()?.parse().ok(),
        };
        let dirs =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        dirs.filter_map(|dir| Some((id(&dir)?, dir))).collect()
    }
}

pub(crate) fn id_in_namespace(dir: &Path) -> Option<u64> {
    let status = fs::read(dir.join("status")).ok()?;
    status_field(&status, "NSpid")?.split_ascii_whitespace().last()?.parse().ok()
}

pub(super) fn thread_name(dir: &Path) -> Option<String> {
    let mut buffer = [0; 64];
    let name = fixed(dir).with("/comm").read(&mut buffer)?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(name)).into_owned())
}

pub(super) fn fixed(dir: &Path) -> FixedPath {
    FixedPath::new(dir.as_os_str().as_bytes())
}

/// Each thread that was told to stop, with its directory and the call that it was seen in.
type Asked<'a> = BTreeMap<u64, (&'a Path, Option<BlockedCall>)>;

impl Stopped {
    /// With `refusal`, which says why, no thread is stopped.
    pub(super) fn stop(
        tasks: Option<&Tasks>,
        incident: &Incident,
        mut refusal: Option<String>,
    ) -> Self {
        let mut stopped = Self { threads: Vec::new(), missing: Vec::new(), stops: Vec::new() };
        let (mut threads, mut ended) = (BTreeMap::new(), Vec::new());
        let held = incident.pressure.iter().flat_map(|it| it.held.iter().flatten());
        for _ in 0..MOST_ROUNDS {
            let mut new = tasks.map(Tasks::list).unwrap_or_default();
            new.retain(|(id, _)| !threads.contains_key(id));
            if new.is_empty() {
                break;
            }
            let mut asked = Asked::new();
            for &(id, ref dir) in &new {
                let thread = threads.entry(id).or_insert(Thread { id, ..Thread::default() });
                if let Some(held) = held.clone().find(|held| u64::from(held.id) == id) {
                    (thread.registers, thread.thread_pointer) =
                        (Some(held.registers), Some(held.pointer));
                } else if id != incident.thread && refusal.is_none() {
                    match ask_to_stop(thread, dir, incident) {
                        Ok(Some(seen)) => drop(asked.insert(id, (dir, seen))),
                        Ok(None) => {}
                        Err(errno) => {
                            refusal = refusal_of(errno, dir);
                            ended.extend(refusal.is_none().then_some(id));
                        }
                    }
                }
            }
            stopped.collect(&asked, &mut threads, tasks.map_or(0, |tasks| tasks.finish_call));
            for (id, dir) in &new {
                threads.entry(*id).and_modify(|thread| thread.name = thread_name(dir));
            }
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

    /// Waits for the threads to stop, and reads their registers.
    fn collect(
        &mut self,
        asked: &Asked<'_>,
        threads: &mut BTreeMap<u64, Thread>,
        finish_call: usize,
    ) {
        let early: Vec<_> =
            asked.keys().filter_map(|&id| tracing::stop_of(id as u32).ok()).collect();
        let late = (early.len()..asked.len()).map_while(|_| tracing::next_stop(PATIENCE).ok());
        for stop in early.into_iter().chain(late).flatten() {
            self.stops.push(stop);
            let id = stop.thread.into();
            if let Some((thread, (dir, seen))) = threads.get_mut(&id).zip(asked.get(&id)) {
                (thread.registers, thread.thread_pointer) =
                    stop.read(&fixed(dir), seen.as_ref(), finish_call).unzip();
            }
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.stops.iter().for_each(Stop::release);
    }
}

/// Returns the call that the thread was seen in, if it was asked. If not, it gets what `/proc` knows.
fn ask_to_stop(
    thread: &mut Thread,
    dir: &Path,
    incident: &Incident,
) -> Result<Option<Option<BlockedCall>>, i32> {
    let seen = match (incident.trigger == Trigger::Live).then(|| Activity::of(&fixed(dir))) {
        None | Some(Activity::Running) => None,
        Some(Activity::Blocked(call)) if call.outlasts_a_stop(&fixed(dir)) => Some(call),
        Some(Activity::Blocked(call)) => {
            thread.registers = Some(call.registers());
            return Ok(None);
        }
        // The file is guarded as ptrace is.
        Some(Activity::Unknown) => return Err(libc::EACCES),
    };
    tracing::interrupt(thread.id as u32).map(|_| Some(seen))
}

/// `None` if the thread is only gone or going.
fn refusal_of(errno: i32, dir: &Path) -> Option<String> {
    let status = fs::read(dir.join("status")).ok().filter(|_| errno != libc::ESRCH)?;
    status_field(&status, "State").filter(|state| !state.starts_with(['Z', 'X']))?;
    // One that is exiting has given up its memory.
    status_field(&status, "VmSize")?;
    Some(match status_field(&status, "TracerPid") {
        Some("0") | None => {
            let error = io::Error::from_raw_os_error(errno);
            format!("ptrace was denied ({error}), as by seccomp or Yama")
        }
        Some(tracer) => {
            format!("ptrace was denied: process {tracer}, a debugger or tracer, is attached")
        }
    })
}
