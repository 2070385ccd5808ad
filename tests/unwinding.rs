//! The unwinder in a real crash. Its own cases are in src/unwind/tests.
#![cfg(backend = "linux")]

use harness::{Ending, Outcome, Run, build};

fn crash(source: &str, arguments: &[&str]) -> Outcome {
    let dir = harness::tempdir().unwrap();
    let program = dir.path().join("program");
    build::compile(source, &program, &[]);
    let plugin = build::fixture("liblastgasp_plugin.so");
    let outcome = Run::new(program).args(arguments).env("LD_PRELOAD", plugin).finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV), "{}", outcome.stderr);
    outcome
}

#[test]
fn a_table_that_loops_costs_neither_stage_its_report() {
    let report = crash("tests/fixtures/unwind/bad_table.c", &[]).report();
    report.assert_calls(&["endless", "caller", "main"]);
    assert_eq!(report.frame("endless")["guess"], false);
    assert_eq!(report.frame("caller")["guess"], true);
}

#[test]
fn an_overflow_of_any_shape_shows_the_way_in() {
    for shape in ["simple", "mutual", "irregular"] {
        let report = crash("tests/fixtures/unwind/overflow.c", &[shape, "64"]).report();
        assert_eq!(report.kind(), "stack_overflow");
        assert_eq!(report.frame("way_in")["guess"], false, "{}", report.summary);
        let unordered = "in no fixed order: apply, bind, irregular, match";
        assert_eq!(report.summary.contains(unordered), shape == "irregular", "{}", report.summary);
        assert!(report.frames().len() < if shape == "irregular" { 1700 } else { 12 });
    }
}
