//! What every back end must report of a real BEAM and a real Lean. `.github/workflows/macos.yml` runs
//! it on macOS, so it uses nothing that only Linux has.

#![cfg(unix)]

use std::env::consts::DLL_SUFFIX;
use std::fs;

use harness::Ending::{Exit, Signal};
use harness::beam::{Beam, erlang_frames, fact};
use harness::{Outcome, Run, build, hosts};
use libc::{SIGABRT, SIGBUS, SIGSEGV};

fn erlang(expressions: &str) -> Option<Outcome> {
    Some(Beam::system()?.eval(expressions).finish())
}

fn lean(source: &str) -> Option<Outcome> {
    let run = Run::new(hosts::installed("lean", "lean")?).env("LEAN_STACK_SIZE_KB", "8192");
    fs::write(run.scratch().join("Test.lean"), source).unwrap();
    let plugin = build::fixture(&format!("liblastgasp_plugin{DLL_SUFFIX}"));
    Some(run.arg(format!("--plugin={}", plugin.display())).arg("Test.lean").finish())
}

#[test]
fn a_nifs_fault_has_its_line_its_process_and_its_erlang_caller() {
    for (place, scheduler) in [("normal", "normal"), ("dirty_cpu", "dirty CPU")] {
        let call = format!("register(till, self()), crashy:die(null_write, {place})");
        let Some(outcome) = erlang(&call) else { return };
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Signal(SIGSEGV), "segfault"));
        report.assert_calls(&["store_cell", "crashy::ways::null_write", "crashy:die/2"]);
        let file = report.frame("store_cell")["file"].as_str();
        assert!(file.is_some_and(|file| file.ends_with("src/ways.rs")), "{}", report.summary);
        assert!(erlang_frames(&report).iter().any(|frame| frame.contains("crashy.erl")));
        let facts = ["nif", "registered_name", "scheduler"].map(|name| fact(&report, name));
        let nif = format!("crashy:on_{place}/1");
        assert_eq!(facts, [&*nif, "till", scheduler].map(Some), "{}", report.summary);
    }
}

#[test]
fn an_overflow_is_caught_on_a_scheduler_that_was_idle_when_the_nif_loaded() {
    // A timer on the second scheduler gives its sleep a timeout, which on macOS makes it a `select`.
    let on = |scheduler, work: &str| {
        format!("spawn_opt(fun() -> {work} end, [{{scheduler, {scheduler}}}])")
    };
    for place in ["normal", "dirty_cpu", "dirty_io"] {
        let die = format!("receive go -> crashy:die(overflow, {place}) after 60000 -> halt(9) end");
        let load = on(1, "timer:sleep(100), crashy:ping(), Idle ! go");
        let Some(outcome) =
            erlang(&format!("Idle = {}, {load}, timer:sleep(infinity)", on(2, &die)))
        else {
            return;
        };
        // On macOS a thread's guard page gives a bus error.
        assert!(matches!(outcome.ending, Signal(SIGSEGV | SIGBUS)), "{outcome:?}");
        assert_eq!(outcome.report().kind(), "stack_overflow", "{place}");
        outcome.report().assert_calls(&["crashy::ways::overflow", "crashy:die/2"]);
    }
}

#[test]
fn the_vm_is_heard_when_it_gives_up_and_a_healthy_one_leaves_nothing() {
    let Some(healthy) = erlang("crashy:ping(), timer:sleep(50)") else { return };
    assert_eq!((healthy.ending, healthy.reports().len(), &*healthy.stderr), (Exit(0), 0, ""));
    let Some(outcome) = erlang("crashy:ping(), binary:copy(<<0>>, 1 bsl 50)") else { return };
    let report = outcome.report();
    assert!(matches!(outcome.ending, Exit(1) | Signal(SIGABRT)), "{outcome:?}");
    assert_eq!(report.kind(), "out_of_memory");
    assert!(report.message().contains("Cannot allocate"), "{}", report.summary);
}

#[test]
fn a_fault_in_lean_names_the_interpreted_calls_and_the_release() {
    let source = "@[noinline] unsafe def My.peek (n : Nat) : Nat := (unsafeCast n : Nat × Nat).1
@[noinline] unsafe def My.outer (n : Nat) : Nat := My.peek n + 1
#eval My.outer 7";
    let Some(outcome) = lean(source) else { return };
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Signal(SIGSEGV), "segfault"));
    report.assert_calls(&["My.peek", "My.outer"]);
    assert_eq!(report.frame("My.peek")["language"], "lean");
    assert!(fact(&report, "version").is_some_and(|it| it.starts_with("4.")), "{}", report.summary);
}

#[test]
fn a_runaway_recursion_in_lean_is_named() {
    let source =
        "partial def My.descend (n : Nat) : Nat := My.descend (n + 1) + 1\n#eval My.descend 0";
    let Some(outcome) = lean(source) else { return };
    assert_eq!((outcome.ending, outcome.report().kind()), (Signal(SIGABRT), "stack_overflow"));
    outcome.report().assert_calls(&["My.descend"]);
}
