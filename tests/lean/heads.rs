//! The head names the file, the declaration, the phase and the likely cause, and its advice works.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use harness::{Ending, Report, Run, build, hosts};

use crate::{fact, lean};

/// The head has a line that starts with each label and holds its text.
#[track_caller]
pub(crate) fn assert_head(report: &Report, rows: &[(&str, &str)]) {
    let head: Vec<_> = report.summary.lines().take_while(|line| !line.is_empty()).collect();
    for (label, text) in rows {
        let fits = |line: &&str| line.trim_start().starts_with(label) && line.contains(text);
        assert!(head.iter().any(fits), "no {label} with {text} in\n{}", head.join("\n"));
    }
}

/// The report of an overflow. This does not wait for Lean to end: its own handler allocates, and so
/// never returns if the stack ran out inside `malloc`.
pub(crate) fn overflow(run: Run) -> Report {
    let running = run.start();
    let is_full = |report: &Report| {
        report.summary.contains("phase: ") && report.crashed()["facts"][0]["name"] == "phase"
    };
    let full = || Report::all_in(&running.scratch().join("reports")).into_iter().find(is_full);
    let stat = format!("/proc/{}/stat", running.child.id());
    let has_ended = || fs::read_to_string(&stat).unwrap().contains(") Z ");
    let found = running.wait_until("an end", || match has_ended() {
        true => Some(full()),
        false => full().map(Some),
    });
    found.unwrap_or_else(|| panic!("no overflow: {:.2000}", running.finish().stdout))
}

/// Builds the module `name` in `dir`.
pub(crate) fn compile(dir: &Path, name: &str, source: &str) {
    let (file, olean) = (format!("{name}.lean"), format!("{name}.olean"));
    fs::write(dir.join(&file), source).unwrap();
    let mut lean = Command::new(hosts::installed("lean", "lean").unwrap());
    build::succeed(lean.current_dir(dir).env("LEAN_PATH", dir).args(["-o", &olean, &file]));
}

#[test]
fn a_cyclic_metavariable_is_the_cycle() {
    let source = |assign: &str| {
        format!(
            "import Lean.Elab.ElabRules
import Lean.Elab.Term
open Lean Meta
elab \"loopy\" : term => do
  let u ← mkFreshLevelMVar
  {assign}
  return .sort u
def holder : Nat := let _x := loopy; 0"
        )
    };
    let Some(run) = lean(&source("assignLevelMVar u.mvarId! (.succ u)")) else { return };
    let report = overflow(run);
    let rounds = report.frames().iter().filter_map(|frame| frame["repeat"].as_u64()).max().unwrap();
    let rounds = format!("{},{:03} times", rounds / 1000, rounds % 1000);
    let rows = [
        ("Likely", "cyclic metavariable"),
        ("In ", "holder"),
        ("Inside", "MVars"),
        ("Cycle", &rounds),
        ("phase: elaboration", "Test.lean:8:"),
    ];
    assert_head(&report, &rows);

    let checked = lean(&source("discard <| isDefEq (.sort u) (.sort (.succ u))")).unwrap().finish();
    assert!(matches!(checked.ending, Ending::Exit(_)), "{}", checked.stderr);
}

#[test]
fn the_kernel_names_the_theorem_that_it_checks_on_another_thread() {
    let source = "def tree : Nat → Nat → Nat
  | 0, s => s % 5
  | d + 1, s => tree d (2 * s) + tree d (2 * s + 1)
theorem before : tree 2 1 = 7 := by decide +kernel
theorem culprit : tree 40 1 = 3 := Eq.trans (b := tree 40 1) rfl (by decide +kernel)";
    let Some(run) = lean(source) else { return };
    let report = run.env("LASTGASP_MEMORY_LIMIT", "500M").finish().report();
    assert!(fact(report.crashed(), "checking").starts_with("culprit"), "{}", report.summary);
    assert_head(&report, &[("In ", "culprit"), ("phase: kernel", "Test.lean"), ("Try", "kernel")]);
    let inside = report.summary.lines().find(|line| line.starts_with("  Inside")).unwrap();
    assert!(!inside.contains("alloc"), "{inside}");
}

#[test]
fn a_bad_cast_leads_with_the_declaration_and_not_its_loop() {
    let source = "unsafe def fastImpl (n : Nat) : Array Nat × Nat := unsafeCast n
@[implemented_by fastImpl] def fast (n : Nat) : Array Nat × Nat := (#[n], n)
def total (k : Nat) : Nat := (List.range k).foldl (fun sum i => sum + (fast i).1.size) 0
#eval total 5";
    let Some(run) = lean(source) else { return };
    let rows = [("In ", "total [Lean] (in its copy of List.foldl)"), ("Try", "`unsafeCast`")];
    assert_head(&run.finish().report(), &rows);
}

#[test]
fn a_cut_olean_is_named() {
    let Some(run) = lean("import Shelf\n#eval describe 3") else { return };
    let dir = run.scratch().to_owned();
    compile(&dir, "Shelf", "def describe (n : Nat) : String := toString (List.range n)");
    let olean = fs::File::options().write(true).open(dir.join("Shelf.olean")).unwrap();
    olean.set_len(1000).unwrap();
    let report = run.env("LEAN_PATH", &dir).finish().report();
    assert_head(&report, &[("The", "Shelf.olean is cut short"), ("phase: import", "Test.lean")]);
}

#[test]
fn a_stale_olean_is_named_and_building_it_again_cures_the_fault() {
    let base = |kind: &str, value: &str| {
        format!(
            "structure Row where\n  pad : Nat := 0\n  {kind}\n  size : Nat\n\
             @[noinline] def row (n : Nat) : Row := {{ size := n, {value} }}"
        )
    };
    let user = "import Base\n@[noinline] def width (n : Nat) : Nat := (row n).cells.size";
    for rebuilds in [false, true] {
        let Some(run) = lean("import User\n#eval width 3") else { return };
        let dir = run.scratch().to_owned();
        compile(&dir, "Base", &base("cells : Array Nat", "cells := #[n]"));
        compile(&dir, "User", user);
        let olean = fs::File::options().write(true).open(dir.join("User.olean")).unwrap();
        olean.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        compile(&dir, "Base", &base("id : Nat\n  cells : Array Nat", "id := n, cells := #[n]"));
        if rebuilds {
            compile(&dir, "User", user);
        }
        let outcome = run.env("LEAN_PATH", &dir).finish();
        match rebuilds {
            true => assert_eq!(outcome.ending, Ending::Exit(0)),
            false => assert_head(&outcome.report(), &[("/", "User.olean may be stale")]),
        }
    }
}
