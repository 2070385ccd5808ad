//! What `lastgasp attach` finds, wherever the process and its files are.

use std::fs;
use std::path::Path;
use std::process::Command;

use harness::{Ending, Run, build, hosts};
use serde_json::Value;

use crate::*;

#[test]
fn the_report_is_printed_and_stored_and_the_process_lives_on() {
    let (running, pid) = start_asleep(program("wait"));
    let text = succeed(lastgasp("attach").arg(format!(" {pid}\r\n")));
    let stored = text.report();
    assert_eq!((stored.kind(), stored.threads().len()), ("snapshot", 2));
    assert!(text.stdout.starts_with(&format!("Snapshot of outside (pid {pid})")));
    assert!(text.stdout.contains("await_reply at ") && text.stdout.contains("idle at "));
    assert!(text.stderr.contains(stored.dir.to_str().unwrap()), "{}", text.stderr);

    let json = succeed(lastgasp("attach").args([&pid.to_string(), "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&json.stdout).unwrap(), json.report().json);
    let later = succeed(lastgasp("show").arg(stored.dump()).arg("--json"));
    thread_in(&serde_json::from_str(&later.stdout).unwrap(), "await_reply");
    assert_eq!(running.finish().ending, Ending::Exit(0));
}

#[test]
fn the_secrets_are_those_of_the_target() {
    let (_running, pid) = start_asleep(program("wait_with_secrets").env("MIX_ENV", "theirs"));
    let attach = || lastgasp("attach").arg(pid.to_string()).env("MIX_ENV", "ours");
    let outcome = succeed(attach());
    assert_no_secret(outcome.stdout.as_bytes());
    let report = outcome.report();
    assert_eq!(report.json["process"]["environment"]["MIX_ENV"], "theirs");
    for file in fs::read_dir(&report.dir).unwrap() {
        assert_no_secret(&fs::read(file.unwrap().path()).unwrap());
    }
    let kept = succeed(attach().env("LASTGASP_KEEP_COMMAND_LINE", "1"));
    assert_eq!(kept.report().json["process"]["command_line"][2], SECRETS[1]);
}

#[test]
fn a_deleted_program_has_its_names() {
    let run = Run::new("sh").args(["-c", "cp $0 gone && exec ./gone wait"]).arg(fixture());
    let (running, pid) = start_asleep(run);
    fs::remove_file(running.scratch().join("gone")).unwrap();
    thread_in(&attach(pid).json, "await_reply");
}

#[test]
fn the_main_thread_may_have_ended() {
    let (_running, pid) = start_asleep(program("without_main"));
    let report = attach(pid);
    assert_eq!(report.threads().len(), 1);
    thread_in(&report.json, "await_reply");
}

/// The program is process 1 of a container. Its file and debug file exist only there.
fn contained(way: &str) -> Option<(Running, u32)> {
    let unshare = hosts::tool("unshare").filter(|_| hosts::is_root())?;
    let script = format!(
        "mkdir in && mount -t tmpfs none in && cd in && objcopy --only-keep-debug $0 app.dbg && \
         objcopy --strip-all --add-gnu-debuglink=app.dbg $0 app && exec ./app {way}"
    );
    let flags = "--user --map-root-user --pid --mount-proc --kill-child sh -c".split(' ');
    let running = start(Run::new(unshare).args(flags).arg(script).arg(fixture()));
    let pid = only_child(running.child.id());
    settle(&running, pid, "S");
    Some((running, pid))
}

#[test]
fn a_container_has_its_own_files_and_thread_ids() {
    let Some((running, pid)) = contained("wait") else { return };
    assert!(!running.scratch().join("in/app").exists());
    let report = attach(pid);
    assert_eq!(report.json["process"]["id"], pid);
    let main = thread_in(&report.json, "await_reply");
    assert_eq!(main["id"], 1);
    assert!(frames(main).concat().contains("outside.c"), "{}", report.summary);
}

#[test]
fn a_deadlock_is_found_in_a_container_by_attach_and_in_gdbs_core() {
    let Some((running, pid)) = contained("deadlock") else { return };
    assert_deadlock(&attach(pid).json);
    let Some(core) = gcore(&running, pid) else { return };
    let run = lastgasp("show").arg(core).args(["--json", "--symbols"]).arg(fixture());
    assert_deadlock(&serde_json::from_str(&succeed(run).stdout).unwrap());
}

#[test]
fn a_stopped_process_stays_stopped() {
    let running = start(program("spin"));
    let pid = running.child.id();
    let signal = |name| build::succeed(Command::new("kill").arg(name).arg(pid.to_string()));
    signal("-STOP");
    settle(&running, pid, "T");
    thread_in(&attach(pid).json, "spin");
    settle(&running, pid, "T");
    signal("-CONT");
    settle(&running, pid, "RS");
}

#[test]
fn a_thread_in_an_uninterruptible_sleep_has_a_stack_and_is_not_left_traced() {
    let (running, pid) = start_asleep(program("uninterruptible"));
    let dir = format!("/proc/{pid}");
    assert!(status(Path::new(&dir), "State").starts_with('D'));
    let report = attach(pid);
    let main = report.threads().iter().find(|thread| thread["id"] == pid).unwrap();
    assert!(frames(main)[0].contains("vfork"), "{}", report.summary);
    assert_eq!(status(Path::new(&dir), "TracerPid"), "0");
    assert_eq!(running.finish().ending, Ending::Exit(0));
}
