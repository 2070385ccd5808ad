//! What Lean lives through: errors that leave no report, and snapshots.

use std::fs;

use harness::Ending;

use crate::{bare_lean, fact, lean, own_calls, snapshot, written_pid};

#[test]
fn what_lean_handles_itself_leaves_no_report() {
    let source = "theorem failed : 1 = 2 := by decide
#eval (panic! \"on purpose\" : Nat)
set_option maxRecDepth 20 in example : List.range 100 ≠ [] := by decide
set_option maxHeartbeats 1 in example (a b c : Nat) : a * (b + c) = c * a + b * a := by grind
def count : Nat → Nat | 0 => 0 | n + 1 => count n + 1
example : count 1000000 = 1000000 := by decide +kernel";
    let (Some(plain), Some(run)) = (bare_lean(source), lean(source)) else { return };
    let [plain, outcome] = [plain, run].map(|run| run.env("LEAN_BACKTRACE", "0").finish());
    for error in ["is false", "PANIC", "maximum recursion depth", "heartbeats", "deep recursion"] {
        assert!(outcome.stdout.contains(error), "no {error} in:\n{}", outcome.stdout);
    }
    assert_eq!(outcome.ending, Ending::Exit(1));
    assert_eq!((&outcome.stdout, &outcome.stderr), (&plain.stdout, &plain.stderr));
    assert!(outcome.reports().is_empty());
}

#[test]
fn a_program_that_chooses_to_exit_with_status_1_leaves_no_report() {
    let Some(run) = lean("#eval (IO.Process.exit 1 : IO Unit)") else { return };
    let outcome = run.finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(1), 0));
}

/// A signal seldom meets these moments: a call that is recorded but not made, or over but still on
/// record, and a call stack that is moving to larger storage.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_snapshot_in_the_middle_of_a_call_has_the_right_frames() {
    use std::collections::BTreeSet;

    // The first round looks the functions up, which would be long to step through.
    let source = "import Lean.CoreM
@[noinline] def leaf (n : Nat) : Nat := n + 1
partial def deep (n : Nat) : Nat := if n = 0 then leaf n + 1 else deep (n - 1) + 1
@[noinline] def nested (n : Nat) : Nat := leaf n + 1
@[noinline] def work (other : Nat → Nat) (n : Nat) : Nat := ffi (other (deep (ffi n * 7)))
#eval show Lean.CoreM _ from do
  let other ← unsafe Lean.evalConst (Nat → Nat) ``nested
  return work other (min 1 (work other 0))";
    let Some(run) = crate::lean_with_ffi("ffi_single_step", source) else { return };
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stdout);
    let (mut stacks, mut places) = (BTreeSet::new(), BTreeSet::new());
    for report in outcome.reports() {
        assert!(!report.missing().contains("Lean frames"), "{}", report.summary);
        let mut calls = own_calls(&report);
        calls.dedup();
        stacks.insert(calls.join(" ").replace("ffi ", "").replace("leaf ", ""));
        places.insert(report.functions().iter().rev().position(|&name| name == "work"));
    }
    assert_eq!(Vec::from_iter(stacks), ["deep work _eval", "nested work _eval", "work _eval"]);
    assert_eq!(places.len(), 1, "`work` moved among the native frames: {places:?}");
}

#[test]
fn a_signal_takes_snapshots_of_a_spinning_tactic_and_lean_carries_on() {
    let source = "import Lean.Elab.Tactic.Basic
@[noinline] def step (n : Nat) : Nat := n * 3 % 1001
partial def churn (n rounds : Nat) : Nat := if rounds = 0 then n else churn (step n) (rounds - 1)
partial def spin (n : Nat) : IO Unit := do
  if n = 0 then IO.FS.writeFile \"pid\" (toString (← IO.Process.getPID))
  unless ← System.FilePath.pathExists \"stop\" do spin (churn (n + 1) 1000 + 1)
syntax (name := stall) \"stall\" : tactic
@[tactic stall] def evalStall : Lean.Elab.Tactic.Tactic := fun _ => do spin 0; Lean.logInfo \"carried on\"
theorem slow : True := by stall; trivial";
    let Some(run) = lean(source) else { return };
    // Or else work on the earlier declarations might go on beside the tactic, and be the busiest.
    let running = run.arg("-DElab.async=false").start();
    let pid = written_pid(&running, &running.scratch().join("pid"));
    // Several, so that some catch the interpreter in the middle of a call.
    for _ in 0..5 {
        let report = snapshot(&running, &pid);
        assert_eq!(report.kind(), "snapshot");
        let calls = own_calls(&report);
        assert!(["step", "churn", "spin", "evalStall"].ends_with(&calls), "{}", report.summary);
        assert!(calls.contains(&"spin"), "{}", report.summary);
        assert_eq!(fact(report.crashed(), "elaborating"), "slow");
    }
    fs::write(running.scratch().join("stop"), "").unwrap();
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Exit(0));
    assert!(outcome.stdout.contains("carried on"));
}
