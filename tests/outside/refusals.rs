//! When `lastgasp attach` cannot or may not, it says why.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use harness::{Ending, Run, hosts};

use crate::*;

const NOBODY: u32 = 65534;

fn refused(pid: impl ToString, parts: &[&str]) {
    assert_refused(lastgasp("attach").arg(pid.to_string()), parts);
}

/// Runs a copy of `program`, since the build directory may be closed to other users.
fn as_nobody(program: &Path) -> Run {
    let mut run = Run::new("./program");
    fs::set_permissions(run.scratch(), fs::Permissions::from_mode(0o777)).unwrap();
    build::succeed(
        std::process::Command::new("cp").arg(program).arg(run.scratch().join("program")),
    );
    run.command.uid(NOBODY).gid(NOBODY);
    run
}

#[test]
fn what_is_no_running_process_is_named() {
    let (mut running, pid) = start_asleep(program("wait"));
    let thread = tasks(pid).pop().unwrap();
    refused(thread.file_name().unwrap().display(), &[&format!("a thread of process {pid}")]);
    drop(running.child.stdin.take());
    running.wait_until("its end", || (tasks(pid).len() == 1).then_some(()));
    settle(&running, pid, "Z");
    refused(pid, &["zombie", &std::process::id().to_string()]);
    refused(i32::MAX, &["no such process"]);
    assert_refused(
        Run::new("sh").args(["-c", "exec $0 attach $$", LASTGASP]),
        &["lastgasp itself"],
    );
    if status(Path::new("/proc/2"), "Name") == "kthreadd" {
        refused(2, &["kernel thread"]);
    }
    for word in ["0", "beam.smp", "4294967296", ""] {
        let outcome = lastgasp("attach").arg(word).finish();
        assert_eq!(outcome.ending, Ending::Exit(2));
        assert!(outcome.stderr.contains("a number above 0"), "{}", outcome.stderr);
    }
}

#[test]
fn a_missing_right_is_named_with_its_remedy() {
    if !hosts::is_root() {
        return;
    }
    let by_nobody = |pid: u32| as_nobody(Path::new(LASTGASP)).args(["attach", &pid.to_string()]);
    let (_running, pid) = start_asleep(program("wait"));
    assert_refused(by_nobody(pid), &["another user (uid 0)", "sudo"]);
    if let Some(setpriv) = hosts::tool("setpriv") {
        let run = Run::new(setpriv).args(["--bounding-set=-sys_ptrace", LASTGASP, "attach"]);
        assert_refused(run.arg(pid.to_string()), &["lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE"]);
    }
    let (_running, pid) = start_asleep(as_nobody(fixture()).arg("undumpable"));
    assert_refused(by_nobody(pid), &["not dumpable", "sudo"]);
    thread_in(&attach(pid).json, "await_reply");
}

#[test]
fn so_are_another_tracer_and_a_seccomp_filter() {
    let (_running, pid) = start_asleep(program("wait"));
    for filter in ["deny_ptrace", "kill_for_ptrace"] {
        let run = Run::new(fixture()).args([filter, LASTGASP, "attach", &pid.to_string()]);
        assert_refused(run, &["seccomp filter", "SystemCallFilter"]);
    }
    let Some(strace) = hosts::tool("strace") else { return };
    let tracer = start(Run::new(strace).arg(fixture()).arg("wait"));
    let id = tracer.child.id();
    refused(only_child(id), &[&format!("already traced by process {id} (strace)")]);
}

#[test]
fn so_is_a_directory_that_cannot_be_written() {
    let (_running, pid) = start_asleep(program("wait"));
    let run = lastgasp("attach").arg(pid.to_string()).env("LASTGASP_DIR", "stdout/reports");
    assert_refused(run, &["stdout/reports", "Not a directory"]);
}
