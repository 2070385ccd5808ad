//! The host does not stay as it was at `init`.

use std::fs;

use harness::Ending::{Exit, Signal};
use harness::hosts;
use harness::victim::host;

use super::ends_as_without_us;

#[test]
fn a_file_that_took_the_number_of_standard_error_is_not_written_to() {
    for end in ["null_write", "deny=clone null_write", "kill_self=12 sleep=1500"] {
        let run = host(&format!("load init reopen_stderr=data {end}"));
        let outcome = run.env("LASTGASP_SNAPSHOT_SIGNAL", "usr2").finish();
        assert_eq!(outcome.reports().len(), 1, "{outcome:?}");
        assert_eq!(fs::read_to_string(outcome.scratch.path().join("data")).unwrap(), "");
    }
}

#[test]
fn but_a_log_that_took_its_place_is() {
    let outcome = host("load init reopen_stderr=log null_write").finish();
    assert!(fs::read_to_string(outcome.scratch.path().join("log")).unwrap().contains("near null"));
}

#[test]
fn our_threads_keep_no_right_that_the_host_gives_up() {
    if hosts::is_root() {
        assert_eq!(ends_as_without_us("load init drop_capabilities").ending, Exit(0));
    }
}

#[test]
fn the_host_may_unload_us_as_it_exits() {
    assert_eq!(ends_as_without_us("at_exit=unload_and_go_on load init").ending, Exit(0));
}

#[test]
fn its_handlers_can_be_unwound_after_we_are_unloaded() {
    if !hosts::is_musl() {
        let outcome = ends_as_without_us("load init handler=trace unload touch_guard");
        assert!(outcome.stdout.contains("the trace passes the fault"), "{outcome:?}");
    }
}

#[test]
fn a_signal_can_end_a_shutdown_that_our_thread_runs() {
    let outcome = ends_as_without_us("at_exit=await_alarm load init after_main_thread=ignore");
    assert_eq!(outcome.ending, Signal(libc::SIGALRM));
}

#[test]
fn a_new_thread_erases_no_handler() {
    assert_eq!(ends_as_without_us("load init switch_handlers").ending, Exit(0));
}
