//! Running out of memory: a refused allocation, the kernel's killer, and our own ceiling.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod allocation;
mod ending;
mod guest;
mod holders;
mod neighbours;
mod pressure;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use harness::{Cgroup, Ending, Outcome, Report, Run, Running, build};

const KILLED: Ending = Ending::Signal(9);
const ABORTED: Ending = Ending::Signal(6);
const MIB: u64 = 1 << 20;

/// The program in tests/support/glutton, with its steps.
fn glutton(steps: &str) -> Run {
    let mut run = Run::new(build::fixture("glutton")).args(steps.split(' '));
    run.command.stdin(Stdio::piped());
    run
}

fn finish_in(cgroup: &Cgroup, run: Run) -> Outcome {
    let outcome = cgroup.confine(run).finish();
    cgroup.wait_until_empty();
    outcome
}

/// Ends a `wait` step.
fn proceed(running: &mut Running) {
    running.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
}

fn lastgasp(dir: &Path, arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lastgasp"));
    build::succeed(command.args(arguments).env("LASTGASP_DIR", dir))
}

fn limit_name(report: &Report) -> &str {
    report.json["memory"]["limit"]["name"].as_str().expect(&report.summary)
}

/// The one report of a process that the kernel killed, as `lastgasp show` gives it.
#[track_caller]
fn pressure_report(outcome: &Outcome) -> Report {
    assert_eq!(outcome.ending, KILLED, "{}", outcome.stderr);
    let mut report = outcome.report();
    assert_eq!(report.kind(), "memory_pressure");
    if report.json["written_by"] == "handler" {
        let shown = lastgasp(&outcome.report_dir(), &["show", "--json"]);
        report.json = serde_json::from_str(&shown).unwrap();
    }
    report
}

#[track_caller]
fn assert_ended_well(outcome: &Outcome) {
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    assert!(outcome.reports().is_empty(), "{}", outcome.reports()[0].summary);
}

/// Waits for the other tests to end. The watcher needs a processor at once, and with growers on all of
/// them it sometimes loses the race to the kill.
fn lone_cgroup(mib: u64) -> Option<Cgroup> {
    use std::cell::OnceCell;
    use std::sync::{Mutex, MutexGuard, PoisonError};
    static MACHINE: Mutex<()> = Mutex::new(());
    thread_local!(static TURN: OnceCell<MutexGuard<'static, ()>> = const { OnceCell::new() });
    TURN.with(|turn| {
        turn.get_or_init(|| MACHINE.lock().unwrap_or_else(PoisonError::into_inner));
    });
    Cgroup::new(mib)
}
