//! Calls of `exit` that are deaths, and those that are not.

use super::*;

#[test]
fn a_nif_that_exits_is_named_and_the_status_stays() {
    let Some(library) = library() else { return };
    for (cause, status) in [("exit", 0), ("_exit", 3)] {
        let outcome = loading(library, cause).finish();
        assert_eq!(outcome.ending, Ending::Exit(status));
        let report = outcome.report();
        assert_eq!(report.kind(), "exit");
        assert_head_has(&report, &[&format!("status {status}"), "give_up"]);
    }
}

#[test]
fn a_halt_a_forked_child_and_an_exit_handler_leave_no_report() {
    let Some(library) = library() else { return };
    for cause in ["none", "fork", "exit handler"] {
        let outcome = loading(library, cause).finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{outcome:?}");
        assert!(outcome.reports().is_empty(), "{cause}: {}", outcome.stderr);
    }
}

#[test]
fn a_crash_while_another_thread_exits_says_so() {
    let Some(library) = library() else { return };
    let report = loading(library, "halt").finish().report();
    assert_head_has(&report, &["The process was exiting", "Stop and join"]);
}

#[test]
fn a_library_that_ends_lean_is_named() {
    let Some(lean) = harness::hosts::installed("lean", "lean") else { return };
    let run = Run::new(lean).arg(format!("--plugin={}", plugin().display()));
    let library = run.scratch().join("quits.so");
    build::compile("tests/support/fixtures/lean/quits.c", &library, &["-shared", "-fPIC"]);
    std::fs::write(run.scratch().join("Empty.lean"), "").unwrap();
    let outcome = run.arg(format!("--plugin={}", library.display())).arg("Empty.lean").finish();
    assert_eq!(outcome.ending, Ending::Exit(4));
    assert_head_has(&outcome.report(), &["exit status 4", "initialize_quits"]);
}

#[test]
fn in_any_other_host_a_library_may_be_the_way_out() {
    let Some(python) = harness::hosts::tool("python3") else { return };
    let run = Run::new(python).args(["-c", "import ctypes; ctypes.CDLL(None).exit(5)"]);
    let outcome = run.env("LD_PRELOAD", plugin()).finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(5), 0));
}
