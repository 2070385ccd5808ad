//! The first fault is reported however the host's own handler then goes.

use harness::Ending::{Exit, Signal};
use harness::victim::host;
use harness::{Report, hosts};

use super::ends_as_without_us;

#[track_caller]
fn assert_first_fault(report: &Report) {
    assert!(report.message().starts_with("write to 0x18, near null"), "{}", report.summary);
    assert!(report.functions()[0].ends_with("store_cell"), "{}", report.summary);
}

#[test]
fn a_handler_that_faults_or_leaves_by_any_route() {
    let routes =
        ["fault", "exit_group", "quick_exit", "kill", "terminate", "exec", "abort", "_exit"];
    for route in routes {
        for handler in ["handler", "small_signal_stack signal_stack_handler"] {
            let outcome = ends_as_without_us(&format!("load init {handler}={route} null_write"));
            println!("{handler} {route}");
            assert_first_fault(&outcome.report());
        }
    }
}

#[test]
fn a_handler_that_hangs() {
    // musl's `pause` has no unwind table.
    for conduct in ["hang", "spin"].into_iter().skip(hosts::is_musl().into()) {
        let run = host(&format!("load init handler={conduct} new_thread=null_write"));
        let mut running = run.env("LASTGASP_DEADLINE", "4s").start();
        let stderr = running.scratch().join("stderr");
        let is_announced = || std::fs::read_to_string(&stderr).unwrap().contains("/reports/");
        running.wait_until("a report", || is_announced().then_some(()));
        running.child.kill().unwrap();
        let report = running.finish().report();
        assert_first_fault(&report);
        assert!(report.message().contains("has not returned"), "{}", report.summary);
    }
}

#[test]
fn a_handler_that_recovers_late_or_left_long_ago_leaves_nothing() {
    let runs =
        ["handler=slow touch_guard", "handler=jump touch_guard sleep=3000 in_signal_handler=exit"];
    let start = |steps| host(&format!("load init {steps}")).env("LASTGASP_DEADLINE", "2s").start();
    for running in runs.map(start) {
        let outcome = running.finish();
        assert_eq!((outcome.ending, outcome.reports().len()), (Exit(0), 0), "{outcome:?}");
    }
}

#[test]
fn an_abort_whose_signal_is_blocked_or_ignored() {
    let mut deaths = vec![("abort", "give_up"), ("failed_assert", "step_failed_assert")];
    deaths.extend((!hosts::is_musl()).then_some(("double_free", "step_double_free")));
    for before in ["block_signals", "ignore_signal=6"] {
        for (death, function) in &deaths {
            let outcome = ends_as_without_us(&format!("load init {before} {death}"));
            let report = outcome.report();
            assert_eq!((outcome.ending, report.kind()), (Signal(libc::SIGABRT), "abort"));
            report.frame(function);
        }
    }
}

#[test]
fn an_overflow_kills_where_the_hosts_handler_would_have_had_no_stack() {
    let outcome = ends_as_without_us("load init signal_stack_handler=_exit new_thread=overflow");
    assert_eq!(
        (outcome.ending, outcome.report().kind()),
        (Signal(libc::SIGSEGV), "stack_overflow")
    );
}
