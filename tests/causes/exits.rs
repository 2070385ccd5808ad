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
