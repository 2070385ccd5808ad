//! On the real hosts, a report from outside has the frames of one from inside.

use std::fs;
use std::process::Command;

use harness::beam::{Beam, foreign_nif};
use harness::{Report, Run, build, hosts};

use crate::*;

const PLUGIN: &str = "liblastgasp_plugin.so";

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
    let inside = frames(thread_in(&running.wait_until("a snapshot", stored).json, function));

    let (_running, pid) = start_reading(host());
    assert_eq!(frames(thread_in(&attach(pid).json, function)), inside);
}

fn preloaded(run: Run) -> Run {
    run.env("LD_PRELOAD", build::fixture(PLUGIN))
}

fn erlang(beam: &Beam, nif: &str) -> Run {
    let load = format!("ok = foreign:load(\"{}\", fine)", foreign_nif());
    beam.eval(&format!("{load}, lists:map(fun(_) -> foreign:{nif}() end, [1])")).arg("-noinput")
}

#[test]
fn a_stuck_nif() {
    for beam in Beam::oldest_and_newest() {
        for nif in ["await_reply", "await_reply_on_dirty_io"] {
            assert_same_when_stuck(|| erlang(&beam, nif), preloaded, "lists:map/2");
        }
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
