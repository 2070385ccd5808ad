//! On the real hosts, a report from outside has the frames of one from inside.

use std::fs;
use std::process::Command;

use harness::beam::{Beam, foreign_nif};
use harness::{Report, Run, build, hosts};

use crate::*;

/// Starts a host, and waits until it reads standard input, which never comes.
fn start_reading(mut run: Run) -> (Running, u32) {
    run.command.stdin(Stdio::piped());
    let running = run.start();
    let pid = running.child.id();
    let is_reading = |dir: &PathBuf| {
        let call = fs::read_to_string(dir.join("syscall")).unwrap_or_default();
        let file = |fd: u64| fs::read_link(dir.join(format!("fd/{fd}"))).ok();
        let arguments = call.strip_prefix(&format!("{} 0x", libc::SYS_read));
        let fd = arguments.and_then(|it| u64::from_str_radix(it.split(' ').next()?, 16).ok());
        fd.is_some_and(|fd| file(fd) == file(0))
    };
    running.wait_until("the read", || tasks(pid).iter().any(is_reading).then_some(()));
    (running, pid)
}

/// `host` gets stuck below `function`, and `with_plugin` loads lastgasp into it.
fn assert_same_when_stuck(host: impl Fn() -> Run, with_plugin: fn(Run) -> Run, function: &str) {
    let (running, pid) =
        start_reading(with_plugin(host()).env("LASTGASP_SNAPSHOT_SIGNAL", "SIGURG"));
    build::succeed(Command::new("kill").args(["-URG", &pid.to_string()]));
    let is_whole = |report: &Report| !report.missing().contains("did not finish reading");
    let stored = || Report::all_in(&running.scratch().join("reports")).pop().filter(is_whole);
    let inside = running.wait_until("a snapshot", stored);
    let calls = |report: &Value| frames(thread_in(report, function));

    let (running, pid) = start_reading(with_cores(host()));
    let attached = attach(pid);
    assert_eq!(calls(&attached.json), calls(&inside.json));
    assert_eq!(thread_in(&attached.json, function)["crashed"], true, "{}", attached.summary);

    // `show` reads the system's debug files for longer than a reporter does, so it is given both.
    build::succeed(Command::new("kill").args(["-ABRT", &pid.to_string()]));
    running.wait_until("its end", || (tasks(pid).len() == 1).then_some(()));
    let outcome = running.finish();
    let Some(core) = outcome.core().map(|core| shown(&core)) else { return };
    assert_eq!(calls(&core), calls(&shown(&inside.dir)));
    assert_eq!(thread_in(&core, function)["crashed"], true);
}

/// `host` dies below `function`.
fn assert_same_when_dead(host: impl Fn() -> Run, with_plugin: fn(Run) -> Run, function: &str) {
    let Some((_outcome, core)) = kernel_core(host()) else { return };
    let inside = with_plugin(host()).finish();
    let [outside, inside] = [core, inside.report().dir].map(|path| shown(&path));
    assert_eq!(frames(thread_in(&outside, function)), frames(&inside["threads"][0]));
    for field in ["kind", "signature"] {
        assert_eq!(outside[field], inside[field]);
    }
}

fn erlang(beam: &Beam, nif: &str) -> Run {
    let load = format!("ok = foreign:load(\"{}\", fine)", foreign_nif());
    beam.eval(&format!("{load}, lists:map(fun(_) -> foreign:{nif}() end, [1])"))
        .args(["-noinput", "+MIscs", "32"])
        .env("MALLOC_ARENA_MAX", "1")
}

#[test]
fn a_stuck_nif() {
    for beam in Beam::oldest_and_newest() {
        for nif in ["await_reply", "await_reply_on_dirty_io"] {
            assert_same_when_stuck(|| erlang(&beam, nif), preloaded, "lists:map/2");
        }
    }
}

#[test]
fn a_crashed_nif() {
    for beam in Beam::oldest_and_newest() {
        assert_same_when_dead(|| erlang(&beam, "crash"), preloaded, "lists:map/2");
    }
}

#[test]
fn gdbs_core_of_a_beam() {
    for beam in Beam::oldest_and_newest() {
        let (running, pid) = start_reading(erlang(&beam, "await_reply"));
        let Some(core) = gcore(&running, pid) else { return };
        let attached = succeed(lastgasp("attach").arg(pid.to_string()));
        let [core, attached] = [core, attached.report().dir].map(|path| shown(&path));
        assert_eq!(frames(thread_in(&core, "lists:map/2")), frames(&attached["threads"][0]));
    }
}

fn lean(action: &str) -> Option<Run> {
    let run = Run::new(hosts::installed("lean", "lean")?);
    let source = format!(
        "@[noinline] unsafe def inner : IO Nat := do {action}
@[noinline] unsafe def outer : IO Nat := do return (← inner) + 1
#eval outer"
    );
    fs::write(run.scratch().join("Test.lean"), source).unwrap();
    Some(run.env("LEAN_STACK_SIZE_KB", "8192").args(["-j2", "Test.lean"]))
}

fn with_plugin(run: Run) -> Run {
    run.arg(format!("--plugin={}", build::fixture(PLUGIN).display()))
}

#[test]
fn a_stuck_lean_declaration() {
    let host = || lean("return (← (← IO.FS.Handle.mk \"/dev/stdin\" .read).getLine).length");
    if host().is_some() {
        assert_same_when_stuck(|| host().unwrap(), with_plugin, "outer");
    }
}

#[test]
fn a_crashed_lean_declaration() {
    let host = || lean("return (unsafeCast ((← IO.monoMsNow) % 2) : Array Nat).size");
    if host().is_some() {
        assert_same_when_dead(|| host().unwrap(), with_plugin, "outer");
    }
}
