//! Looking at a live process changes nothing in it.

use harness::Ending::Signal;
use harness::victim::host;
use harness::{Cgroup, hosts};

use super::assert_unnoticed;

/// On aarch64 a stopped thread does not show enough of its call to carry that on.
const WORK: &str = if cfg!(target_arch = "x86_64") { "start_transfers start_polling" } else { "" };

#[test]
fn snapshots_cut_no_transfer_short_and_lose_no_signal() {
    let steps = format!("{WORK} start_signals load init repeat=25=snapshot finish_work");
    assert_unnoticed(&host(&steps).finish());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn nor_a_copy_between_files() {
    assert_unnoticed(&host("start_copies load init repeat=10=snapshot finish_work").finish());
}

#[test]
fn nor_does_init() {
    for _ in 0..10 {
        assert_unnoticed(
            &host("load start_transfers start_polling init sleep=5 finish_work").finish(),
        );
    }
}

#[test]
fn nor_a_memory_warning() {
    let Some(cgroup) = Cgroup::new(256) else { return };
    let steps =
        format!("{WORK} load init start_waits fill_memory=210 finish_waits sleep=1000 finish_work");
    let outcome = cgroup.confine(host(&steps)).finish();
    assert_unnoticed(&outcome);
    assert!(!outcome.stdout.contains("disturbed") && outcome.stderr.contains("MiB"), "{outcome:?}");
}

#[test]
fn no_timeout_starts_over() {
    let mut runs =
        vec!["load init start_waits sleep=250 snapshot", "load start_waits sleep=250 init"];
    if hosts::is_root() {
        runs.push("load become_nobody start_waits sleep=250 init");
    }
    for steps in runs {
        let run = host(&format!("{steps} finish_waits")).env("LASTGASP_DIR", "");
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        std::fs::set_permissions(run.scratch(), permissions).unwrap();
        let outcome = run.finish();
        let is_exact = !outcome.stdout.contains("disturbed") && !outcome.stdout.contains("late");
        assert!(is_exact && outcome.stdout.contains("all waits ended"), "{steps}: {outcome:?}");
    }
}

#[test]
fn a_thread_that_is_left_asleep_has_its_frames() {
    let report = host("load init start_waits snapshot finish_waits").finish().report();
    let is_waiting = |thread: &&serde_json::Value| {
        thread["frames"].as_array().unwrap().iter().any(|frame| frame["function"] == "wait_one_way")
    };
    assert_eq!(report.threads().iter().filter(is_waiting).count(), 11, "{}", report.summary);
}

#[test]
fn a_thread_that_was_busy_at_init_reports_its_overflow() {
    let outcome = host("busy_thread load init on_busy_thread=overflow").finish();
    assert_eq!(
        (outcome.ending, outcome.report().kind()),
        (Signal(libc::SIGSEGV), "stack_overflow")
    );
}

#[test]
fn fifteen_reporters_do_not_push_their_cgroup_over_its_limit() {
    let Some(cgroup) = Cgroup::new(256) else { return };
    let steps = "load init fill_memory=14 sleep=1000 repeat=2=snapshot sleep=1000";
    let workers: Vec<_> = (0..15).map(|_| cgroup.confine(host(steps)).start()).collect();
    let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.finish()).collect();
    assert!(outcomes.iter().all(|outcome| outcome.ending == harness::Ending::Exit(0)));
    assert!(outcomes.iter().any(|outcome| outcome.stdout.contains("snapshot in")));
    assert_eq!(cgroup.kills(), 0);
}
