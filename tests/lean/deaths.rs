//! Each way that Lean dies leaves one report, and Lean's own message and status.

use harness::{Cgroup, Ending, Outcome, Report, Run, build, hosts};

use crate::{
    PLUGIN, bare_lean, bare_lean_with_ffi, call_count, fact, lean, lean_with_ffi, own_calls,
    with_data_limit,
};

const GROW: &str = "namespace My.Tactic
partial def grow (n : Array Nat) : Nat := grow (n.append n)
#eval grow #[1]";

#[track_caller]
fn died(outcome: &Outcome, ending: Ending, stderr: &str, kind: &str) -> Report {
    assert_eq!(outcome.ending, ending, "{}{:.2000}", outcome.stdout, outcome.stderr);
    assert!(outcome.stderr.contains(stderr), "{:.2000}", outcome.stderr);
    let report = outcome.report();
    assert_eq!(report.kind(), kind, "{}", report.summary);
    report
}

#[track_caller]
fn grow_is_named(run: Run, ending: Ending) {
    let outcome = with_data_limit(run, 750).finish();
    let report = died(&outcome, ending, "INTERNAL PANIC: out of memory\n", "out_of_memory");
    assert_eq!(own_calls(&report)[0], "My.Tactic.grow", "{}", report.summary);
    assert_eq!(fact(report.crashed(), "position"), "Test.lean:3:0");
    assert_eq!(fact(&report.json["hosts"][0], "file"), "Test.lean");
    assert!(fact(&report.json["hosts"][0], "version").starts_with("4.33."));
    assert!(outcome.stderr.contains("My.Tactic.grow"), "{}", outcome.stderr);
}

#[test]
fn a_growing_array() {
    let Some(run) = lean(GROW) else { return };
    grow_is_named(run, Ending::Exit(1));
}

#[test]
fn a_growing_array_with_the_plugin_preloaded() {
    let Some(run) = bare_lean(GROW) else { return };
    grow_is_named(run.env("LD_PRELOAD", build::fixture(PLUGIN)), Ending::Exit(1));
}

/// This is late: Lean's threads are running, and its own handler for overflows is in place.
#[test]
fn a_c_library_starts_lastgasp_in_place_of_the_plugin() {
    let started = |source| bare_lean_with_ffi("ffi_start_lastgasp", source);
    let source = "partial def grow (n : Array Nat) : Nat := grow (n.append n)\n#eval grow #[ffi 1]";
    let Some(run) = started(source) else { return };
    let outcome = with_data_limit(run, 750).finish();
    let report = died(&outcome, Ending::Exit(1), "INTERNAL PANIC", "out_of_memory");
    assert_eq!(own_calls(&report)[0], "grow", "{}", report.summary);

    let source = "partial def deep (n : Nat) : Nat := deep (n + 1) + 1\n#eval deep (ffi 1)";
    let outcome = started(source).unwrap().finish();
    let report = died(&outcome, Ending::Signal(libc::SIGABRT), "", "stack_overflow");
    assert!(call_count(&report, "deep") > 1000, "{}", report.summary);
}

#[test]
fn a_growing_array_when_lean_aborts_on_panic() {
    let Some(run) = lean(GROW) else { return };
    grow_is_named(run.env("LEAN_ABORT_ON_PANIC", "1"), Ending::Signal(libc::SIGABRT));
}

#[test]
fn a_growing_list_that_meets_the_oom_killer() {
    let source = "partial def hoard (n : List Nat) : Nat := hoard (n ++ n)\n#eval hoard [1]";
    let (Some(run), Some(cgroup)) = (lean(source), Cgroup::new(500)) else { return };
    let outcome = cgroup.confine(run).finish();
    cgroup.wait_until_empty();
    let report = died(&outcome, Ending::Signal(libc::SIGKILL), "", "memory_pressure");
    assert_eq!(own_calls(&report).first(), Some(&"hoard"), "{}", report.summary);
}

#[test]
fn a_growing_list_that_passes_leans_own_limit() {
    // Lean looks at its memory every few hundred calls, so this list grows in small steps.
    let source =
        "partial def hoard (n : List Nat) : Nat := hoard (List.range 1000 ++ n)\n#eval hoard []";
    let Some(run) = lean(source) else { return };
    let outcome = with_data_limit(run.arg("--memory=600"), 2000).finish();
    let aborted = Ending::Signal(libc::SIGABRT);
    let report = died(&outcome, aborted, "excessive memory consumption", "out_of_memory");
    assert_eq!(own_calls(&report)[0], "hoard");
}

#[test]
fn an_interpreted_recursion_in_a_tactic() {
    let source = "import Lean.Elab.Tactic.Basic
mutual
  partial def ping (n : Nat) : Nat := pong (n + 1) + 1
  partial def pong (n : Nat) : Nat := ping (n + 1) + 2
end
syntax (name := dive) \"dive\" : tactic
@[tactic dive] def evalDive : Lean.Elab.Tactic.Tactic := fun stx => Lean.logInfo m!\"{ping stx.getNumArgs}\"
theorem deep : True := by dive";
    let Some(run) = lean(source) else { return };
    let outcome = run.finish();
    let aborted = Ending::Signal(libc::SIGABRT);
    let report = died(&outcome, aborted, "deep recursion was detected", "stack_overflow");
    assert!(own_calls(&report).len() < 9, "{}", report.summary);
    assert_eq!(own_calls(&report).last(), Some(&"evalDive"));
    // Lean lists the interpreter's stack as it dies, one call a line.
    for function in ["ping", "pong"] {
        let listed = |line: &&str| line.starts_with('#') && line.ends_with(function);
        assert_eq!(
            call_count(&report, function),
            outcome.stderr.lines().filter(listed).count() as u64
        );
    }
    assert_eq!(fact(report.crashed(), "position"), "Test.lean:8:26");
    assert_eq!(fact(report.crashed(), "elaborating"), "deep");
}

#[test]
fn an_interpreted_recursion_in_a_task() {
    let source = "partial def deep (n : Nat) : Nat := deep (n + 1) + 1
def start (n : Nat) : Task Nat := Task.spawn (prio := .dedicated) fun _ => deep n + 1
#eval (start 0).get";
    let Some(run) = lean(source) else { return };
    let report = died(&run.finish(), Ending::Signal(libc::SIGABRT), "", "stack_overflow");
    assert_eq!(own_calls(&report).last(), Some(&"start"), "{}", report.summary);
    assert!(call_count(&report, "deep") > 1000);
}

/// This C++ has no symbols and lies next to the interpreter's, and the term makes it irregular.
#[test]
fn an_overflow_in_the_interpreters_neighbour_gets_no_interpreted_names() {
    let source = "import Lean.Elab.Tactic.Basic
open Lean
partial def odd (n : Nat) : Bool := n != 0 && (n % 2 == 1) != odd (n / 2)
syntax (name := dive) \"dive\" : tactic
@[tactic dive] def evalDive : Elab.Tactic.Tactic := fun _ => do
  let mut term := Expr.mvar (← Elab.Tactic.getMainGoal)
  for n in [:30000] do term := if odd n then .mdata {} term else .lam `x term (.bvar 0) .default
  logInfo m!\"{(← instantiateMVars term).hash}\"
example : True := by dive";
    let Some(run) = lean(source) else { return };
    let outcome = run.env("LEAN_STACK_SIZE_KB", "1024").finish();
    let report = died(&outcome, Ending::Signal(libc::SIGABRT), "Stack overflow", "stack_overflow");
    let innermost = &report.frames()[..20.min(report.frames().len() / 8)];
    assert!(innermost.iter().all(|frame| frame["function"] != "evalDive"), "{}", report.summary);
    assert_eq!(own_calls(&report).last(), Some(&"evalDive"), "{}", report.summary);
}

#[test]
fn other_internal_panics() {
    let power = "def huge (n : Nat) : Nat := 2 ^ 2 ^ n + 1\n#eval huge 100";
    let calling = "def huge (n : Nat) : Nat := ffi n + 1\n#eval huge 0";
    for (run, text) in [
        (lean(power), "Nat.pow exponent is too big"),
        (lean_with_ffi("ffi_panic", calling), "the test's own text"),
        (lean_with_ffi("ffi_unreachable", calling), "unreachable code has been reached"),
    ] {
        let Some(run) = run else { return };
        let message = format!("INTERNAL PANIC: {text}");
        let report = died(&run.finish(), Ending::Exit(1), &message, "abort");
        assert_eq!(report.message(), message);
        assert!(own_calls(&report).contains(&"huge"), "{}", report.summary);
    }
}

#[test]
fn a_segfault_in_the_example_rust_tactic() {
    let Some(lean) = hosts::installed("lean", "lean") else { return };
    let plugin = format!("--plugin={}", build::fixture("libprime_tactic.so").display());
    let file = build::root().join("examples/lean-rust-tactic/Prime.lean");
    let outcome = Run::new(lean).arg(plugin).arg(file).finish();
    let report = died(&outcome, Ending::Signal(libc::SIGSEGV), "", "segfault");
    report.assert_calls(&[
        "prime_nth",
        "Prime.nth",
        "Prime.evalUsePrime",
        "Lean.Elab.Tactic.evalTactic",
    ]);
    assert!(report.frame("prime_nth")["file"].as_str().unwrap().ends_with("src/lib.rs"));
    assert_eq!(fact(report.crashed(), "elaborating"), "large");
    assert_eq!(report.json["annotations"]["index"], "1000000000000000");
}
