//! In each phase of Lean's work, the head names that phase and the declaration.

use crate::heads::{assert_head, compile, overflow};
use crate::{fact, lean};

const DIVE: &str = "partial def dive (n : Nat) : Nat := dive (n + 1) + 1";

#[test]
fn the_parser() {
    let nested = format!("{}1{}", "(".repeat(20_000), ")".repeat(20_000));
    let Some(run) = lean(&format!("def flat := 1\ndef nested : Nat :=\n  {nested}")) else {
        return;
    };
    let rows = [("In ", "nested"), ("Inside", "Lean.Parser."), ("phase: parser", "Test.lean:3:")];
    assert_head(&overflow(run), &rows);
}

#[test]
fn the_compiler() {
    let mut source = "@[macro_inline] def f0 (x : Nat) : Nat := x * 3 + 1\n".to_owned();
    for (inner, outer) in (0..14).zip(1..) {
        source +=
            &format!("@[macro_inline] noncomputable def f{outer} x := f{inner} (f{inner} x)\n");
    }
    let Some(run) = lean(&(source + "def tower (n : Nat) : Nat := f14 n")) else { return };
    let rows = [("In ", "tower"), ("phase: compiler", "Test.lean:16:"), ("The", "Lean's own code")];
    assert_head(&overflow(run.env("LEAN_STACK_SIZE_KB", "2048")), &rows);
}

#[test]
fn a_linter() {
    let source = format!(
        "import Lean.Elab.Command
{DIVE}
def lint (stx : Lean.Syntax) : Lean.Elab.Command.CommandElabM Unit := do
  if stx.isOfKind ``Lean.Parser.Command.declaration then Lean.logInfo m!\"{{dive stx.getNumArgs}}\"
run_cmd Lean.Elab.Command.addLinter {{ run := lint }}
def linted := 1"
    );
    let Some(run) = lean(&source) else { return };
    assert_head(&overflow(run), &[("In ", "dive"), ("phase: linter", "declaration: linted")]);
}

#[test]
fn writing_the_module() {
    let Some(run) = lean("import Store") else { return };
    let dir = run.scratch().to_owned();
    let store = format!(
        "import Lean.Environment
{DIVE}
initialize store : Lean.PersistentEnvExtension Nat Nat Nat ← Lean.registerPersistentEnvExtension {{
  mkInitial := pure 0, addImportedFn := fun _ => pure 0, addEntryFn := (· + ·)
  exportEntriesFn := fun n => unsafe (unsafeCast n : Array (Array Nat))[0]! }}"
    );
    compile(&dir, "Store", &store);
    let report = run.env("LEAN_PATH", &dir).args(["-o", "Test.olean"]).finish().report();
    assert_head(&report, &[("phase: writing the module", "Test.lean"), ("Try", "`unsafeCast`")]);
}

#[test]
fn an_initializer_that_faults_is_not_blamed_on_an_olean() {
    let Some(run) = lean("import Start") else { return };
    let dir = run.scratch().to_owned();
    let start = "@[noinline] unsafe def width (n : Nat) := (unsafeCast n : Array Nat).size + 1
initialize IO.println (unsafe width 3)";
    compile(&dir, "Start", start);
    let report = run.env("LEAN_PATH", &dir).finish().report();
    let rows = [("In ", "width"), ("phase: import", "Test.lean"), ("Try", "`unsafeCast`")];
    assert_head(&report, &rows);
}

#[test]
fn a_message_that_is_printed() {
    let source = "theorem before : True := trivial
theorem pick : ∃ o : Option Nat, o = o := by
  refine ⟨?w, ?_⟩
  cases ?w with
  | none => rfl
  | some _ => rfl
theorem after : True := trivial";
    let Some(run) = lean(source) else { return };
    assert_head(&overflow(run), &[("In ", "pick"), ("phase: printing a message", "Test.lean:2:")]);
}

#[test]
fn the_kernel_on_inductive_types_and_mutual_definitions() {
    let inductive = ".inductDecl [] 0 [{ name := `Deep, type := .sort 1, ctors := [
  { name := `Deep.mk, type := over (.forallE `x (.app (.const ``Fin []) deep) (.const `Deep []) .default) }] }] false";
    let mutual = ".mutualDefnDecl <| [`ping, `pong].map fun name =>
  { name, levelParams := [], type := over nat, value := .lam `n nat deep .default,
    hints := .opaque, safety := .unsafe }";
    for (declaration, name) in [(inductive, "Deep"), (mutual, "ping and pong")] {
        let source = format!(
            "import Lean.Elab.Command
open Lean
def nat : Expr := .const ``Nat []
def over (body : Expr) : Expr := .forallE `n nat body .default
def deep : Expr := Nat.repeat (.app (.const ``Nat.succ [])) 100000 (.bvar 0)
run_meta addDecl <| {declaration}"
        );
        let Some(run) = lean(&source) else { return };
        let report = overflow(run.env("LEAN_STACK_SIZE_KB", "2048"));
        assert!(fact(report.crashed(), "checking").starts_with(name), "{}", report.summary);
        assert_head(&report, &[("In ", name), ("phase: kernel", "Test.lean")]);
    }
}
