//! Reports what is still running when a signal ends the run.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::heads::NewReports;
use crate::cli::{Failure, attach, load, warn};
use crate::report::{Kind, Report, counted};

/// CI runners follow their first signal with SIGKILL within seconds.
pub(super) const TIME: Duration = Duration::from_secs(5);
const MOST: usize = 16;

/// The BEAM's helpers, by their first 15 bytes. They are always there, and always idle.
const IDLE: [&str; 6] = ["erl_child_setup", "inet_gethost", "epmd", "heart", "memsup", "cpu_sup"];
/// They have threads, but with a child they wait for it.
const BUILD_TOOLS: [&str; 3] = ["lake", "elan", "cargo"];

struct Process {
    id: u32,
    name: String,
    parent: u32,
    group: u32,
    threads: u32,
}

pub(super) fn report(signal: Signal, group: Pid, reports: &NewReports) {
    let (started, earlier) = (Instant::now(), reports.read());
    let run = of_run(group.as_raw() as u32);
    let mut survivors: Vec<_> = run.iter().filter(|it| !is_bystander(it, &run)).collect();
    // The hosts that we know best have threads.
    survivors.sort_by_key(|process| process.threads == 1);
    let reason = format!("still running when the run got {signal}");
    for (index, process) in survivors.iter().enumerate() {
        if index == MOST || started.elapsed() > TIME {
            let rest = counted((survivors.len() - index) as u64, "more program");
            return warn(format_args!("no report of {rest}, so that the signal is not held up"));
        }
        match attach::store_report(process.id, Some(&reports.dir), (Kind::Hang, &reason)) {
            Ok(path) => {
                let is_known = |new: Report| earlier.iter().any(|(_, it)| is_same_hang(it, &new));
                if load::as_stored(&path).is_ok_and(is_known) {
                    fs::remove_dir_all(path).ok();
                }
            }
            Err(Failure::Failed(cause)) if Process::read(process.id).is_some() => warn(cause),
            Err(_) => {}
        }
    }
}

/// One hang gives one report. A thread that spins has other frames each time, but the same work.
fn is_same_hang(earlier: &Report, new: &Report) -> bool {
    let work = |report: &Report| {
        let thread = report.crashed_thread()?;
        let names = ["nif", "erlang_process", "elaborating", "checking"];
        let facts = thread.facts.iter().filter(|fact| names.contains(&&*fact.name));
        Some((thread.id, facts.cloned().collect::<Vec<_>>())).filter(|(_, it)| !it.is_empty())
    };
    (earlier.kind, earlier.process.id) == (Kind::Hang, new.process.id)
        && (earlier.signature == new.signature
            || (work(new).is_some() && work(new) == work(earlier)))
}

/// Our descendants, and the orphans that are still in the command's group.
fn of_run(group: u32) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?));
    let (mut run, mut rest): (Vec<_>, Vec<_>) = all
        .filter(|process| process.id != group)
        .partition(|process| process.parent == std::process::id() || process.group == group);
    let mut next = 0;
    while let Some(parent) = run.get(next).map(|process| process.id) {
        run.extend(rest.extract_if(.., |process| process.parent == parent));
        next += 1;
    }
    run
}

/// A shell or a build tool is only as stuck as the child that it waits for.
fn is_bystander(process: &Process, run: &[Process]) -> bool {
    let name = process.name.as_str();
    let has_child = run.iter().any(|child| child.parent == process.id);
    IDLE.contains(&name)
        || (has_child && (BUILD_TOOLS.contains(&name) || process.waits_for_child()))
}

impl Process {
    /// `None` for a process that has ended.
    fn read(id: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse().ok();
        let (parent, group, threads) = (number(1)?, number(2)?, number(17)?);
        (fields[0] != "Z").then(|| Self { id, name: name.to_owned(), parent, group, threads })
    }

    /// In `wait`, or, as for `$(command)` and `make -j`, asleep with no other thread to be stuck in.
    fn waits_for_child(&self) -> bool {
        let place = fs::read_to_string(format!("/proc/{}/wchan", self.id)).unwrap_or_default();
        let waits = ["do_wait", "pipe_read", "sigsuspend", "poll", "select"];
        self.threads == 1 && waits.iter().any(|wait| place.contains(wait))
    }
}
