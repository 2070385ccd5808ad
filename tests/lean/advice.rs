//! Each piece of advice is given for a real crash, and following it ends the crash.

use std::fs;

use harness::{Ending, Run};

use crate::heads::{assert_head, compile, overflow};
use crate::{bare_lean, lean, lean_with_ffi, with_data_limit};

const LARGER_STACK: &str = "--tstack=262144";

#[track_caller]
fn passes(run: Option<Run>) {
    let outcome = run.unwrap().finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}{:.2000}", outcome.stdout, outcome.stderr);
}

#[test]
fn a_simp_lemma_that_loops() {
    let source = |option: &str, lemmas: &str| {
        format!(
            "{option}
theorem grows (f : Nat → Nat) (_step : ∀ n, f n = f (n + 1) + 1) (h : g = 0) : f g = f 0 := by
  simp only [{lemmas}]"
        )
    };
    let option = "set_option maxRecDepth 1000000";
    let Some(run) = lean(&source(option, "_step, h")) else { return };
    let rows = [("`simp`", "rewrites its own result"), ("In ", "grows"), ("Try", "lemma out")];
    assert_head(&overflow(run), &rows);
    passes(lean(&source(option, "h")));
    assert_eq!(lean(&source("", "_step, h")).unwrap().finish().ending, Ending::Exit(1));
}

#[test]
fn decide_on_a_large_range() {
    let proof = |tactic: &str| {
        let source =
            format!("set_option maxRecDepth 10000\nexample : ∀ n < 600, n != 2025 := by {tactic}");
        lean(&source).map(|run| run.env("LEAN_STACK_SIZE_KB", "2048"))
    };
    let Some(run) = proof("decide") else { return };
    let rows = [("Lean was", "unfolding"), ("In ", " example"), ("Try", "`native_decide`")];
    assert_head(&overflow(run), &rows);
    passes(proof("native_decide"));
    passes(proof("decide").map(|run| run.arg(LARGER_STACK)));
}

#[test]
fn thread_stacks_that_do_not_fit_a_limit() {
    // There is room for the first such stack, whose failure Lean would catch, and not for a second.
    let limited = |stack| lean("def one := 1").map(|run| with_data_limit(run.arg(stack), 2700));
    let Some(run) = limited("--tstack=1000000") else { return };
    assert_head(&run.finish().report(), &[("Cause", "create thread"), ("Try", "`--tstack`")]);
    passes(limited("--tstack=8192"));
}

#[test]
fn a_long_do_block() {
    let block = |name: &str, lines| {
        format!("def {name} : IO Unit := do\n{}", "  IO.println 1\n".repeat(lines))
    };
    let small = |source: String| {
        let source = format!("set_option maxRecDepth 100000\n{source}");
        lean(&source).map(|run| run.env("LEAN_STACK_SIZE_KB", "1024"))
    };
    let Some(run) = small(block("many", 300)) else { return };
    assert_head(&overflow(run), &[("In ", "many"), ("Try", "Split a long term or `do` block")]);
    passes(small((0..6).map(|part| block(&format!("part{part}"), 50)).collect()));
}

#[test]
fn a_recursion_of_the_users_under_native_decide() {
    let source = |body: &str| {
        format!(
            "def total : Nat → Nat → Nat\n  | 0, sum => sum\n  | n + 1, sum => {body}
theorem positive : total 50000 0 > 0 := by native_decide"
        )
    };
    let deep = source("total n sum + n");
    let Some(run) = lean(&deep) else { return };
    let rows = [("Cycle", "total"), ("Try", "tail-recursive"), ("Try", "`lean --tstack`")];
    assert_head(&overflow(run), &rows);
    passes(lean(&source("total n (sum + n)")));
    passes(lean(&deep).map(|run| run.arg(LARGER_STACK)));
}

#[test]
fn an_index_whose_bound_is_proved_by_sorry() {
    let source = "@[noinline] def fetch (a : Array (Array Nat)) (h : 50000000000 < a.size) :=
  a[50000000000].size + 1
#eval! fetch #[] sorry";
    let Some(run) = lean(source) else { return };
    assert_head(&run.finish().report(), &[("In ", "fetch"), ("Try", "`sorry`")]);
}

#[test]
fn a_bad_value_that_faults_after_the_users_code_has_returned() {
    let source = "import Lean.Elab.Term
import Lean.Elab.ElabRules
elab \"forged\" : term => do return unsafe unsafeCast (← Lean.getRef).getNumArgs
def holder : Nat := forged";
    let Some(run) = lean(source) else { return };
    let rows = [("In ", "holder"), ("Try", "No code of yours"), ("Try", "`unsafeCast`")];
    assert_head(&run.finish().report(), &rows);
}

#[test]
fn an_olean_that_is_damaged_within() {
    for rebuilds in [false, true] {
        let Some(run) = lean("import Shelf") else { return };
        let (dir, source) = (run.scratch().to_owned(), "def describe (n : Nat) := toString n");
        compile(&dir, "Shelf", source);
        let mut bytes = fs::read(dir.join("Shelf.olean")).unwrap();
        let end = bytes.len() - 64;
        bytes[128..end].fill(0x10);
        fs::write(dir.join("Shelf.olean"), bytes).unwrap();
        let run = run.env("LEAN_PATH", &dir);
        if rebuilds {
            compile(&dir, "Shelf", source);
            passes(Some(run));
        } else {
            assert_head(&run.finish().report(), &[("Try", "An imported .olean may be damaged")]);
        }
    }
}

#[test]
fn an_extern_without_its_library_in_a_task() {
    let task = "#eval (Task.spawn fun _ => ffi 1 + 1).get";
    let declaration = "@[extern \"ffi_identity\", export ffi_identity] opaque ffi : Nat → Nat";
    let Some(run) = lean(&format!("{declaration}\n{task}")) else { return };
    assert_head(&run.finish().report(), &[("Cause", "'ffi'"), ("Try", "--load-dynlib")]);
    passes(lean_with_ffi("ffi_identity", task));
}

#[test]
fn leans_own_reasons_to_end_are_not_taken_for_damage() {
    let index = "@[noinline] def third (a : Array Nat) := a[3]! + 1\n#eval third #[]";
    let Some(run) = lean(index) else { return };
    let report = run.env("LEAN_ABORT_ON_PANIC", "1").finish().report();
    assert_head(&report, &[("Likely", "Lean panic"), ("In ", "third"), ("Try", "`a[i]!`")]);
    passes(bare_lean(index));

    let run = lean("theorem shifted : 1 <<< 4294967296 ≠ 0 := by decide").unwrap();
    assert_head(&run.finish().report(), &[("In ", "shifted"), ("Try", "refused")]);

    let run = lean_with_ffi("l_Proved_impossible", "#eval ffi 0").unwrap();
    assert_head(&run.finish().report(), &[("Try", "proved impossible")]);
}
