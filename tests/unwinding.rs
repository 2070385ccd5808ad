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
        for text in ["The stack is 64 MiB.", "turn it into a loop", "`pthread_attr_setstacksize`"] {
            assert!(report.summary.contains(text), "{}", report.summary);
        }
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

#[test]
fn a_function_without_a_table_costs_one_guess_whatever_is_far_above_it() {
    let dir = harness::tempdir().unwrap();
    let (leaf, program) = (dir.path().join("leaf.o"), dir.path().join("program"));
    let no_table = ["-c", "-O0", "-g0", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
    build::compile("tests/support/fixtures/unwind/no_table.c", &leaf, &no_table);
    for start in [&[][..], &["-nostartfiles", "-DOWN_START"]] {
        let flags = [start, &[leaf.to_str().unwrap()]].concat();
        build::compile("tests/support/fixtures/unwind/own_start.c", &program, &flags);
        let run = Run::new(&program).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"));
        let report = run.finish().report();
        assert_eq!(report.functions()[..3], ["leaf", "middle", "outer"], "{}", report.summary);
        assert_eq!(report.functions().last(), Some(&"_start"), "{}", report.summary);
        let guesses = report.frames().iter().filter(|frame| frame["guess"] == true);
        assert_eq!(guesses.collect::<Vec<_>>(), [report.frame("middle")], "{}", report.summary);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_walk_that_ends_early_says_so_and_takes_no_header_for_a_caller() {
    let dir = harness::tempdir().unwrap();
    let (source, program) =
        ("tests/support/fixtures/unwind/lost_callers.c", dir.path().join("program"));
    // The header is then executable, as it is with older linkers.
    build::compile(source, &program, &["-Wl,-z,noseparate-code"]);
    let run = Run::new(program).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"));
    let report = run.finish().report();
    assert_eq!(report.frames().len(), 2, "{}", report.summary);
    assert!(report.missing().contains("no unwind table covers program+"), "{}", report.summary);
}
