//! `LASTGASP_SNAPSHOT_SIGNAL`, in a program that knows nothing of lastgasp.

use harness::{Ending, Report, Run, Running, build};

fn start(setting: &str) -> Running {
    let program = harness::tempdir().unwrap();
    build::compile("tests/support/fixtures/spinner.c", &program.path().join("spinner"), &[]);
    let mut run = Run::new(program.path().join("spinner")).env("LASTGASP_SNAPSHOT_SIGNAL", setting);
    run.command.stdin(std::process::Stdio::piped());
    let running = run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so")).start();
    running.wait_for_output("spinning");
    running
}

fn send(running: &Running, signal: i32) {
    // SAFETY: the child is ours and has not been reaped.
    assert_eq!(unsafe { libc::kill(running.child.id() as i32, signal) }, 0);
}

#[test]
fn the_spinning_thread_is_marked_and_a_blocked_read_goes_on() {
    let running = start(" SIGUSR2");
    send(&running, libc::SIGUSR2);
    let report =
        running.wait_until("a report", || Report::all_in(&running.scratch().join("reports")).pop());
    assert_eq!(report.kind(), "snapshot");
    report.assert_calls(&["spin"]);
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Exit(0));
    assert!(outcome.stdout.contains(&format!("the forked child died of signal {}", libc::SIGUSR2)));
}

#[test]
fn by_default_no_signal_is_taken_from_a_program_that_is_not_lean() {
    let running = start("");
    send(&running, libc::SIGUSR1);
    let outcome = running.finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Signal(libc::SIGUSR1), 0));
}
