//! Processes that never loaded lastgasp: `lastgasp attach`, and `lastgasp show` with a core file.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod attach;
mod cores;
mod real_hosts;
mod refusals;
mod unnoticed;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::OnceLock;

use harness::{Ending, Outcome, Report, Run, Running, build, file_starting, hosts, with_cores};
use serde_json::Value;

const LASTGASP: &str = env!("CARGO_BIN_EXE_lastgasp");
const PLUGIN: &str = "liblastgasp_plugin.so";
const SOURCE: &str = "tests/support/fixtures/outside.c";
/// The first is for the environment, the second for the arguments, and the program sets the third.
const SECRETS: [&str; 3] = ["env-5f4e3d2c1b", "arg-9a8b7c6d5e", "late-0a1b2c3d4e"];

fn lastgasp(command: &str) -> Run {
    let mut run = Run::new(LASTGASP).arg(command);
    run.command.env_remove("DEBUGINFOD_URLS");
    run
}

fn fixture() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside");
        build::compile(SOURCE, &program, &[]);
        program
    })
}

fn program(way: &str) -> Run {
    Run::new(fixture()).args([way, SECRETS[1]]).env("API_TOKEN", SECRETS[0])
}

/// Starts a program that says "ready", and that ends when its standard input does.
fn start(mut run: Run) -> Running {
    run.command.stdin(Stdio::piped());
    let running = run.start();
    running.wait_for_output("ready");
    running
}

/// The threads of a process, each as its directory in `/proc`.
fn tasks(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn status(dir: &Path, field: &str) -> String {
    let status = fs::read_to_string(dir.join("status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_default().trim().to_owned()
}

/// Waits until each thread's state, as `ps` shows it, is one of `states`.
fn settle(running: &Running, pid: u32, states: &str) {
    let has_state = |dir: &PathBuf| status(dir, "State").starts_with(|it| states.contains(it));
    running.wait_until(states, || tasks(pid).iter().all(has_state).then_some(()));
}

/// As [`start`], for a program whose threads all go to sleep. Also returns its id.
fn start_asleep(run: Run) -> (Running, u32) {
    let running = start(run);
    let pid = running.child.id();
    settle(&running, pid, "SDZ");
    (running, pid)
}

fn only_child(pid: u32) -> u32 {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap().trim().parse().unwrap()
}

#[track_caller]
fn succeed(run: Run) -> Outcome {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    outcome
}

#[track_caller]
fn attach(pid: u32) -> Report {
    succeed(lastgasp("attach").arg(pid.to_string())).report()
}

fn preloaded(run: Run) -> Run {
    run.env("LD_PRELOAD", build::fixture(PLUGIN))
}

/// Runs a program to its death. The core is deleted with the outcome.
fn kernel_core(run: Run) -> Option<(Outcome, PathBuf)> {
    let outcome = with_cores(run).finish();
    outcome.core().map(|core| (outcome, core))
}

fn gcore(running: &Running, pid: u32) -> Option<PathBuf> {
    let (pid, core) = (pid.to_string(), running.scratch().join("dumped"));
    let run = Run::new(hosts::tool("gcore")?).arg("-o").arg(&core).arg(&pid);
    succeed(run.env("DEBUGINFOD_URLS", ""));
    Some(core.with_extension(pid))
}

#[track_caller]
fn shown(path: &Path) -> Value {
    serde_json::from_str(&succeed(lastgasp("show").arg(path).arg("--json")).stdout).unwrap()
}

#[track_caller]
fn assert_deadlock(report: &Value) {
    let (stuck, sides) = (&report["stuck"], ["transfer", "audit"].map(|it| thread_in(report, it)));
    assert!(stuck["deadlock"] == true && sides.iter().any(|it| it["crashed"] == true), "{stuck}");
    for [one, other] in [sides, [sides[1], sides[0]]] {
        let mut chain = stuck["chain"].as_array().unwrap().iter();
        assert!(chain.any(|it| it["thread"] == one["id"] && it["owner"] == other["id"]), "{stuck}");
    }
}

#[track_caller]
fn assert_refused(run: Run, parts: &[&str]) {
    let outcome = run.finish();
    assert_eq!((outcome.ending, &*outcome.stdout), (Ending::Exit(1), ""), "{}", outcome.stderr);
    for part in parts {
        assert!(outcome.stderr.contains(part), "no {part:?} in: {}", outcome.stderr);
    }
}

/// The thread that has a frame of `function`.
#[track_caller]
fn thread_in<'a>(report: &'a Value, function: &str) -> &'a Value {
    let has_frame = |thread: &&Value| {
        thread["frames"].as_array().unwrap().iter().any(|frame| frame["function"] == function)
    };
    let found = report["threads"].as_array().unwrap().iter().find(has_frame);
    found.unwrap_or_else(|| {
        panic!("no thread is in {function}: {:#?}", frames(&report["threads"][0]))
    })
}

/// All that a thread's frames say, less what depends on where things were loaded.
fn frames(thread: &Value) -> Vec<String> {
    let fields = ["language", "function", "file", "line", "module", "offset", "inlined", "guess"];
    let describe = |frame: &Value| fields.map(|field| frame[field].to_string()).join(" ");
    thread["frames"].as_array().unwrap().iter().map(describe).collect()
}

#[track_caller]
fn assert_no_secret(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for secret in SECRETS {
        assert!(!text.contains(secret), "{secret} leaked");
    }
}
