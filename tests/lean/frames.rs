//! Lean frames are the right ones, in the right order, whatever the shape of the stack.

use harness::Report;

use crate::{call_count, fact, lean_with_ffi, own_calls};

fn crash(source: &str) -> Option<Report> {
    let outcome = lean_with_ffi("ffi_write_null", source)?.finish();
    assert!(outcome.stdout.is_empty(), "{}", outcome.stdout);
    let report = outcome.report();
    assert_eq!(report.kind(), "segfault");
    assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);
    Some(report)
}

#[test]
fn names_read_as_they_were_written() {
    let source = "namespace My
@[noinline] private def hidden (n : Nat) : Nat := ffi n + 1
@[noinline] def größe₁ (n : Nat) : Nat := hidden n + 1
@[noinline] def «two words» (ns : List Nat) : Nat := ns.foldl (fun sum n => sum + größe₁ n) 0 + 1
@[noinline] def twice (f : Nat → Nat) (n : Nat) : Nat := f (f n) + 1
@[noinline] def outer (n : Nat) : Nat := twice (fun m => «two words» [m] + n) n + 1
#eval outer 0";
    let Some(report) = crash(source) else { return };
    let expected = [
        "ffi",
        "My.hidden",
        "My.größe₁",
        "List.foldl",
        "My.«two words»",
        "My.outer",
        "My.twice",
        "My.outer",
        "_eval",
    ];
    assert_eq!(own_calls(&report)[..9], expected, "{}", report.summary);
    assert_eq!(report.frame("List.foldl")["note"], "specialized in My.«two words»");
    assert_eq!(report.frame("My.outer")["note"], "closure");
    assert_eq!(report.frame("Lean.Elab.Command.elabEval")["language"], "lean");
    assert!(!report.summary.contains("lean_apply_"), "{}", report.summary);
}

/// Whether Lean's library runs interpreted or compiled is the interpreter's choice.
#[test]
fn whose_a_function_is_does_not_depend_on_its_name_or_on_how_it_runs() {
    for prefer_native in [false, true] {
        let source = format!(
            "set_option interpreter.prefer_native {prefer_native}
@[noinline] def Lean.Elab.Tactic.mine (n : Nat) : Bool := ffi n == 1
@[noinline] def Nat.mine (find : List Nat → Option Nat) : Nat := (find [0]).getD 0 + 1
@[noinline] def apply (f : α → β) (a : α) : β := f a
#eval Nat.mine (apply List.find? Lean.Elab.Tactic.mine)"
        );
        let Some(report) = crash(&source) else { return };
        report.assert_calls(&["Tactic.mine", "List.find?", "Nat.mine"]);
        let mut calls = own_calls(&report);
        calls.dedup();
        let expected = ["ffi", "Lean.Elab.Tactic.mine", "Nat.mine", "_eval"];
        assert_eq!(calls, expected, "{}", report.summary);
    }
}

/// Each tactic is declared in another environment, so each runs in an interpreter of its own.
#[test]
fn nested_tactics_alternate_with_leans_compiled_code() {
    let mut source = "import Lean.Elab.Tactic.Basic\nopen Lean Elab Tactic\n".to_owned();
    for level in 0..6 {
        let body = match level {
            0 => "logInfo m!\"{ffi stx.getNumArgs}\"".to_owned(),
            _ => format!("evalTactic (← `(tactic| t{})); logInfo stx", level - 1),
        };
        source += &format!("syntax (name := k{level}) \"t{level}\" : tactic\n");
        source += &format!("@[tactic k{level}] def eval{level} : Tactic := fun stx => do {body}\n");
    }
    let Some(report) = crash(&(source + "example : True := by t5")) else { return };
    let mut calls = report.functions();
    calls.retain(|name| name.starts_with("eval") || *name == "Lean.Elab.Tactic.evalTactic");
    calls.dedup();
    let expected =
        (0..6).flat_map(|level| [format!("eval{level}"), "Lean.Elab.Tactic.evalTactic".into()]);
    assert_eq!(calls, expected.collect::<Vec<_>>(), "{}", report.summary);
}

/// Lean's own frames between the two tactics follow the parity of the ones in a number, so do not fold.
#[test]
fn a_tactic_in_the_middle_of_a_long_stack_is_shown() {
    let wrap = |inner, level: u32| match level.count_ones() % 2 {
        0 => format!("focus {inner}"),
        _ => format!("all_goals {inner}"),
    };
    let nested = (0..16).fold("last".to_owned(), wrap);
    let source = format!(
        "import Lean.Elab.Tactic.Basic
open Lean Elab Tactic
syntax (name := last) \"last\" : tactic
@[tactic last] def evalLast : Tactic := fun stx => do logInfo (toString (ffi stx.getNumArgs))
syntax (name := middle) \"middle\" : tactic
@[tactic middle] def evalMiddle : Tactic := fun _ => do evalTactic (← `(tactic| {nested}))
example : True := by {}",
        nested.replace("last", "middle")
    );
    let Some(report) = crash(&source) else { return };
    assert!(report.frames().len() > 2000, "{}", report.frames().len());
    assert_eq!(own_calls(&report), ["ffi", "evalLast", "evalMiddle"], "{}", report.summary);
    assert!(report.summary.contains("  evalMiddle [Lean]"), "{}", report.summary);
}

/// From outside, the one context of a task looks like one left over from earlier work.
#[test]
fn a_context_that_no_other_agrees_with_is_a_guess() {
    let source = "import Lean.CoreM
@[noinline] def inner : Lean.CoreM Nat := do return ffi (← Lean.getRef).getNumArgs + 1
#eval show Lean.CoreM _ from fun context state => do
  EIO.ofExcept (← IO.wait (← (inner context state).asTask .dedicated))";
    let Some(report) = crash(source) else { return };
    assert_eq!(fact(report.crashed(), "position"), "Test.lean:3:0 (a guess)");
}

#[test]
fn recursions_that_look_alike_to_the_unwinder_are_told_apart() {
    let source =
        "partial def inner (n : Nat) : Nat := if n = 0 then ffi n + 1 else inner (n - 1) + 1
partial def outer (n : Nat) : Nat := if n = 0 then inner 299 + 1 else outer (n - 1) + 1
#eval outer 499";
    let Some(report) = crash(source) else { return };
    assert_eq!((call_count(&report, "inner"), call_count(&report, "outer")), (300, 500));
    let mut calls = own_calls(&report);
    assert!(calls.len() < 12, "{}", report.summary);
    calls.dedup();
    assert_eq!(calls, ["ffi", "inner", "outer", "_eval"]);
}

/// The calls follow the parity of the number of ones in `n`, which never repeats itself three times.
#[test]
fn a_stack_too_irregular_to_fold_is_named_at_both_ends() {
    let source = "@[noinline] def through (f : Nat → Nat) (n : Nat) : Nat := f n + 1
partial def odd (n : Nat) : Bool := n != 0 && (n % 2 == 1) != odd (n / 2)
@[noinline] def last (n : Nat) : Nat := ffi n + 1
partial def walk (n : Nat) : Nat :=
  if n = 0 then last n + 1 else if odd n then through walk (n - 1) + 1 else walk (n - 1) + 1
@[noinline] def first (n : Nat) : Nat := walk n + 1
#eval first 1500";
    let Some(report) = crash(source) else { return };
    let calls = own_calls(&report);
    let expected = ["ffi", "last", "walk", "through", "walk", "through", "walk", "walk", "through"];
    assert_eq!(calls[..9], expected, "{}", report.summary);
    let mut outermost = calls[calls.len() - 8..].to_vec();
    outermost.dedup();
    assert!(outermost.ends_with(&["walk", "first", "_eval"]), "{}", report.summary);
    assert!(report.summary.contains("left out"));
}

#[test]
fn an_unknown_release_is_read_by_its_shapes() {
    let source = "def caller (n : Nat) : Nat := ffi n + 1\n#eval caller 0";
    let Some(run) = lean_with_ffi("ffi_crash_as_lean_5", source) else { return };
    let report = run.finish().report();
    assert!(fact(&report.json["hosts"][0], "version").starts_with("5."));
    assert!(own_calls(&report).contains(&"caller"), "{}", report.summary);
    assert_eq!(fact(report.crashed(), "position"), "Test.lean:3:0");
    assert!(!report.missing().contains("Lean frames"), "{}", report.missing());
}

#[test]
#[cfg(feature = "cli")]
fn the_dump_alone_gives_the_same_frames() {
    let source = "def caller (n : Nat) : Nat := ffi n + 1\n#eval caller 0";
    let Some(run) = lean_with_ffi("ffi_write_null", source) else { return };
    let outcome = run.finish();
    let mut report = outcome.report();
    let written = own_calls(&report).join(" ");
    let alone = outcome.scratch.path().join("alone.dmp");
    std::fs::copy(report.dump(), &alone).unwrap();
    let mut show = std::process::Command::new(env!("CARGO_BIN_EXE_lastgasp"));
    let shown = harness::build::succeed(show.args(["show", "--json"]).arg(alone));
    report.json = serde_json::from_str(&shown).unwrap();
    assert!(written.contains("caller"));
    assert_eq!(own_calls(&report).join(" "), written);
}
