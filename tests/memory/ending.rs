//! What counts as pressure, and what is said of the end.

use super::pressure::{notices, tempfile_on_disk, wait_for_notice};
use super::*;

#[test]
fn pages_given_back_lazily_are_not_pressure_until_they_are_used_again() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let steps = "take=60 free-lazily sleep=150 ".repeat(8) + "sleep=1100";
    let outcome = finish_in(&cgroup, glutton(&steps));
    assert_ended_well(&outcome);
    assert_eq!(outcome.stderr, "");

    let steps = "take=60 free-lazily take=60 sleep=1100";
    assert_ended_well(&finish_in(&cgroup, glutton(steps).env("LASTGASP_MEMORY_LIMIT", "100M")));

    let outcome = finish_in(&cgroup, glutton("take=150 free-lazily sleep=1100 reuse leak=40"));
    pressure_report(&outcome).frame("serve_requests");
}

#[test]
fn the_kernels_memory_counts_but_not_its_caches() {
    let Some(cgroup) = lone_cgroup(64) else { return };
    let report = pressure_report(&finish_in(&cgroup, glutton("sleep=300 pipes")));
    assert!(report.message().contains("The kernel holds"), "{}", report.summary);

    let scratch = tempfile_on_disk();
    let mut run = glutton("take=20 look-up=200000 sleep=1100");
    run.command.current_dir(scratch.path());
    let outcome = finish_in(&cgroup, run);
    assert_ended_well(&outcome);
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_process_that_sigterm_ended_is_not_said_to_be_killed() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let running = cgroup.confine(glutton("take=212 wait")).start();
    wait_for_notice(&running, 1);
    // SAFETY: it takes no pointer, and the process is our child.
    unsafe { libc::kill(running.child.id() as i32, libc::SIGTERM) };
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGTERM));
    let list = lastgasp(&outcome.report_dir(), &["list"]);
    assert!(list.contains("has ended since") && !list.contains("killed"), "{list}");
}

#[test]
fn the_warning_is_one_line_whose_path_leads_to_the_final_report() {
    for (steps, kind) in [
        ("sleep=1100 take=20 sleep=1100 grow", "memory_pressure"),
        ("free sleep=1100 take=240 sleep=1100 grow", "memory_pressure"),
        ("snapshot segfault", "segfault"),
    ] {
        let Some(cgroup) = lone_cgroup(256) else { return };
        let running = cgroup.confine(glutton(&format!("take=212 wait {steps}"))).start();
        wait_for_notice(&running, 1);
        let outcome = running.finish();
        cgroup.wait_until_empty();
        let report = outcome.reports().remove(0);
        assert_eq!(report.kind(), kind);
        let lines: Vec<_> = outcome.stderr.lines().collect();
        let is_warning = |line: &&&str| {
            line.contains("provisional") && line.ends_with(report.dir.to_str().unwrap())
        };
        let expected = 1 + usize::from(steps.starts_with("free"));
        assert_eq!(lines.iter().take_while(is_warning).count(), expected, "{}", outcome.stderr);
        assert!(
            kind == "segfault" || (lines.len(), notices(&outcome.stderr)) == (expected, expected)
        );
        assert!(lastgasp(&outcome.report_dir(), &["show", "--json"]).contains(kind));
    }
}
