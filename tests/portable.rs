//! What every back end must do as a guest, in a host that uses only POSIX. It is run on glibc, on musl
//! (`scripts/test-musl`) and on macOS (`.github/workflows/macos.yml`).

#![cfg(unix)]

use std::env::consts::DLL_SUFFIX;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use harness::Ending::{Exit, Signal};
use harness::{Outcome, Run, build, hosts};
use libc::{SIGABRT, SIGBUS, SIGSEGV};

const SECRET: &str = "hunter2-is-the-password";

static HOST: LazyLock<PathBuf> = LazyLock::new(|| {
    let host = build::fixture("victim").with_file_name("portable_host");
    if !hosts::is_musl() {
        build::compile("tests/support/fixtures/portable_host.c", &host, &["-ldl"]);
    }
    host
});

/// `load` loads the victim's library, and `load_second` a copy of it.
fn run(steps: &str) -> Outcome {
    let (run, library) = (Run::new(&*HOST), build::fixture(&format!("libvictim{DLL_SUFFIX}")));
    let second = run.scratch().join("second");
    let steps = steps.split(' ').map(|step| match step {
        "load" => format!("load={}", library.display()),
        "load_second" => {
            fs::copy(&library, &second).unwrap();
            format!("load={}", second.display())
        }
        _ => step.to_owned(),
    });
    run.args(steps).env("API_TOKEN", SECRET).finish()
}

#[test]
fn a_fault_is_named_with_every_thread_and_no_secret() {
    let outcome = run("worker load init null_write");
    let report = outcome.report();
    assert_eq!((outcome.ending, report.message()), (Signal(SIGSEGV), "write to 0x18, near null"));
    report.assert_calls(&["store_cell", "update_table", "victim_take", "main"]);
    let waiting =
        |thread: &&serde_json::Value| thread["frames"].to_string().contains("await_order");
    assert_eq!(report.threads().iter().filter(waiting).count(), 1, "{}", report.summary);
    for file in fs::read_dir(&report.dir).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes()));
    }
}

#[test]
fn an_overflow_is_caught_on_the_first_an_old_and_a_new_thread() {
    for steps in [
        "load init overflow",
        "worker load init on_worker=overflow",
        "load init worker on_worker=overflow",
    ] {
        let outcome = run(steps);
        // On macOS a thread's guard page gives a bus error.
        assert!(matches!(outcome.ending, Signal(SIGSEGV | SIGBUS)), "{outcome:?}");
        assert_eq!(outcome.report().kind(), "stack_overflow", "{steps}");
        outcome.report().assert_calls(&["descend", "enter_recursion"]);
    }
}

#[test]
fn a_failed_assertion_has_its_text() {
    let outcome = run("load init failed_assert");
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Signal(SIGABRT), "abort"));
    assert!(report.message().contains("strlen(text) == 42"), "{}", report.summary);
    report.assert_calls(&["check_length", "main"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_corrupt_heap_is_called_so() {
    let report = run("load init overrun").report();
    assert!(report.message().contains("corrupt"), "{}", report.summary);
    report.assert_calls(&["overrun", "main"]);
}

#[test]
fn a_signal_that_the_host_survives_is_no_crash() {
    for steps in ["load init survive=null_write", "load init catch_abort raise_abort"] {
        let outcome = run(steps);
        assert_eq!((outcome.ending, outcome.reports().len()), (Exit(0), 0), "{steps}");
    }
    assert_eq!(run("load init survive=wild_read null_write").report().kind(), "segfault");
}

#[test]
fn an_abort_is_reported_though_the_host_catches_its_signal() {
    let outcome = run("load init catch_abort abort");
    assert_eq!((outcome.ending, outcome.report().kind()), (Signal(SIGABRT), "abort"));
}

#[test]
fn two_copies_write_one_report() {
    let outcome = run("load init annotate=first=1 load_second init annotate=second=2 panic=oops");
    let report = outcome.report();
    assert_eq!(report.json["annotations"], serde_json::json!({ "first": "1", "second": "2" }));
    assert_eq!(report.kind(), "panic");
}

#[test]
fn the_threads_go_on_after_a_snapshot() {
    let outcome = run("worker load init snapshot=stuck? on_worker=breadcrumb=alive");
    assert_eq!((outcome.ending, outcome.report().kind()), (Exit(0), "snapshot"));
    assert!(outcome.report().json["threads"].to_string().contains("await_order"));
}
