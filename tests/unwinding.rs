//! The unwinder in a real crash. Its own cases are in src/unwind/tests.
#![cfg(backend = "linux")]

use harness::{Ending, Outcome, Run, build};

fn crash(source: &str, arguments: &[&str]) -> Outcome {
    crash_with(source, arguments, |run| run)
}

fn crash_with(source: &str, arguments: &[&str], adjust: impl Fn(Run) -> Run) -> Outcome {
    let dir = harness::tempdir().unwrap();
    let program = dir.path().join("program");
    build::compile(source, &program, &[]);
    let plugin = build::fixture("liblastgasp_plugin.so");
    let outcome = adjust(Run::new(program).args(arguments).env("LD_PRELOAD", plugin)).finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV), "{}", outcome.stderr);
    outcome
}

#[test]
fn a_table_that_loops_costs_neither_stage_its_report() {
    let report = crash("tests/support/fixtures/unwind/bad_table.c", &[]).report();
    report.assert_calls(&["endless", "caller", "main"]);
    assert_eq!(report.frame("endless")["guess"], false);
    assert_eq!(report.frame("caller")["guess"], true);
}

#[test]
fn an_overflow_of_any_shape_shows_the_way_in() {
    for shape in ["simple", "mutual", "irregular"] {
        let report = crash("tests/support/fixtures/unwind/overflow.c", &[shape, "64"]).report();
        assert_eq!(report.kind(), "stack_overflow");
        assert_eq!(report.frame("way_in")["guess"], false, "{}", report.summary);
        let unordered = "in no fixed order: apply, bind, irregular, match";
        assert_eq!(report.summary.contains(unordered), shape == "irregular", "{}", report.summary);
        assert!(report.frames().len() < if shape == "irregular" { 1700 } else { 12 });
    }
}

#[test]
fn stacks_too_slow_for_the_deadline_cost_only_their_outer_frames() {
    for slow_threads in [0, 24] {
        let (source, count) = ("tests/support/fixtures/unwind/slow.c", slow_threads.to_string());
        let outcome = crash_with(source, &[&count], |run| run.env("LASTGASP_DEADLINE", "600ms"));
        let report = outcome.report();
        let threads_in = |function: &str| {
            let stacks = report.threads().iter().filter_map(|thread| thread["frames"].as_array());
            stacks.filter(|frames| frames.iter().any(|it| it["function"] == function)).count()
        };
        assert_eq!(report.functions()[0], "sink", "{}", report.summary);
        assert_eq!(threads_in("sink"), 1 + slow_threads, "{}", report.summary);
        assert_eq!((threads_in("idle"), threads_in("main")), (3, 1), "{}", report.summary);
        let says_so = report.missing().contains("there was no time to walk all of it");
        assert!(says_so || slow_threads == 0, "{}", report.summary);
    }
}
