//! Reports what is still running when a signal ends the run.

use std::fs;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::heads::NewReports;
use crate::cli::{Failure, attach, warn};
use crate::report::{Kind, counted};

/// CI runners follow their first signal with SIGKILL within seconds.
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

/// `seen` holds the processes that an earlier signal found.
pub(super) fn report(signal: Signal, group: Pid, reports: &NewReports, seen: &mut Vec<u32>) {
    let hung = reports.read().into_iter().filter(|(_, report)| report.kind == Kind::Hang);
    seen.extend(hung.map(|(_, report)| report.process.id));
    let run = of_run(group.as_raw() as u32);
    let is_news = |process: &&Process| !seen.contains(&process.id) && !is_bystander(process, &run);
    let mut survivors: Vec<_> = run.iter().filter(is_news).collect();
    // The hosts that we know best have threads.
    survivors.sort_by_key(|process| process.threads == 1);
    seen.extend(survivors.iter().map(|process| process.id));
    let reason = format!("still running when {signal} ended the run");
    for process in survivors.iter().take(MOST) {
        let stored = attach::store_report(process.id, Some(&reports.dir), (Kind::Hang, &reason));
        if let (Err(Failure::Failed(cause)), Some(_)) = (stored, Process::read(process.id)) {
            warn(cause);
        }
    }
    if let Some(rest @ [_, ..]) = survivors.get(MOST..) {
        warn(format_args!(
            "no report of {}: the limit is {MOST}",
            counted(rest.len() as u64, "more program")
        ));
    }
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
