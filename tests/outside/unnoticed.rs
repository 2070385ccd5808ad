//! Attaching changes nothing in the process, even if the command dies half way.

use std::fs;

use harness::victim::c_fixture;
use harness::{Ending, Run};

use crate::*;

/// On aarch64 a stopped thread does not show enough of its call to carry that on.
const WORK: &str = match cfg!(target_arch = "x86_64") {
    true => "start_transfers start_copies start_polling start_signals",
    false => "start_signals",
};

/// Runs `look` while the C host is between two lists of steps, and returns what the host printed.
fn watched(before: &str, after: &str, look: impl FnOnce(&Running, u32)) -> String {
    let steps = format!("{before} say=ready await_file=done {after}");
    let running = start(Run::new(c_fixture("host")).args(steps.split(' ')));
    look(&running, running.child.id());
    fs::write(running.scratch().join("done"), "").unwrap();
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Exit(0));
    outcome.stdout
}

#[test]
fn no_transfer_is_cut_short_and_no_signal_lost() {
    let output = watched(WORK, "finish_work", |running, pid| {
        (0..5).for_each(|_| drop(attach(pid)));
        for _ in 0..5 {
            let mut command = lastgasp("attach").arg(pid.to_string()).start();
            let is_traced = || tasks(pid).iter().any(|dir| status(dir, "TracerPid") != "0");
            while !is_traced() && command.child.try_wait().unwrap().is_none() {}
            command.child.kill().unwrap();
            command.child.wait().unwrap();
            running.wait_until("the end of the pause", || (!is_traced()).then_some(()));
        }
    });
    assert_eq!(output, "ready\nthe work ended\n");
}

#[test]
fn no_wait_is_disturbed() {
    let output = watched("start_waits", "finish_waits", |_, pid| drop(attach(pid)));
    assert!(!output.contains("disturbed") && output.contains("all waits ended"), "{output}");
}
