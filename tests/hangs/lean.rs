//! Declarations that hang in the real `lean`, and files that are only long.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use harness::{Ending, Report, Run, build, hosts};
use serde_json::json;

use crate::{PLUGIN, assert_head, holders, nth_report};

const PRELUDE: &str = "import Lean.Elab.Tactic.Basic
import Std.Sync.Mutex
open Lean Elab Tactic
";

fn lean(limit: &str, is_preloaded: bool) -> Option<Run> {
    let (run, plugin) = (Run::new(hosts::installed("lean", "lean")?), build::fixture(PLUGIN));
    let run = run.env("LASTGASP_HANG", limit).env("LEAN_NUM_THREADS", "2");
    Some(match is_preloaded {
        true => run.env("LD_PRELOAD", plugin).env("LASTGASP_WATCH_MEMORY", "off"),
        false => run.arg(format!("--plugin={}", plugin.display())),
    })
}

/// `tactics` are pairs of a name and a `do` block.
fn check(run: Run, tactics: &[(&str, &str)], source: &str) -> Run {
    let declare = |(name, body): &(&str, &str)| {
        format!(
            "syntax (name := {name}Syntax) \"{name}!\" : tactic\n@[tactic {name}Syntax] def {name} : Tactic := fun _ => do\n  {body}\n"
        )
    };
    let tactics: String = tactics.iter().map(declare).collect();
    fs::write(run.scratch().join("Test.lean"), [PRELUDE, &tactics, source].concat()).unwrap();
    run.arg("Test.lean")
}

/// The first `COUNT` reports, and no more come while the limit passes again.
fn hangs<const COUNT: usize>(run: Run) -> [Report; COUNT] {
    let mut running = run.start();
    let reports = std::array::from_fn(|index| nth_report(&running, index));
    std::thread::sleep(Duration::from_secs(3));
    assert!(running.child.try_wait().unwrap().is_none(), "lean has ended");
    let all = Report::all_in(&running.scratch().join("reports"));
    assert_eq!(all.len(), COUNT, "{}", all[all.len() - 1].summary);
    assert!(all.iter().all(|report| report.kind() == "hang"));
    reports
}

const AWAIT: &str =
    "let promise ← IO.Promise.new (α := Nat); let _ ← IO.wait promise.result!; promise.resolve 1";

#[test]
fn a_promise_that_nobody_resolves_is_one_hang_for_all_that_wait_behind_it() {
    let source = "theorem blocked : True := by oracle!; trivial
theorem fine : 1 + 1 = 2 := rfl
#print axioms blocked";
    for is_preloaded in [false, true] {
        let Some(run) = lean("2s", is_preloaded) else { return };
        let [report] = hangs(check(run, &[("oracle", AWAIT)], source));
        let expected = ["(blocked) in oracle waits for a Lean task or promise", "Test.lean:"];
        assert_head(&report, &expected, &["fine"]);
    }
}

#[test]
fn a_spinning_tactic_is_reported_and_then_a_later_deadlock() {
    let tactics = [
        (
            "churn",
            "while !(← System.FilePath.pathExists \"reports/never\") do for _ in [0:100000] do pure ()",
        ),
        ("nap", "IO.sleep 700"),
        ("relock", "let lock ← Std.BaseMutex.new; lock.lock; lock.lock; lock.unlock"),
    ];
    let source = "theorem endless : True := by churn!; trivial
def pause0 : Nat := by nap!; exact 0
def pause1 : Nat := by nap!; exact 0
def pause2 : Nat := by nap!; exact 0
def pause3 : Nat := by nap!; exact 0
theorem locked : True := by relock!; trivial";
    let Some(run) = lean("2s", false) else { return };
    let [spin, deadlock] = hangs(check(run, &tactics, source));
    assert_head(
        &spin,
        &["a Lean declaration has run", "(endless) in churn is running"],
        &["locked"],
    );
    assert_head(&deadlock, &["with itself", "(locked) in "], &["endless"]);
    assert!(holders(&deadlock).contains(&"relock"), "{}", deadlock.summary);
}

#[test]
fn a_long_file_of_short_declarations_is_no_hang() {
    let mut source = "#eval IO.sleep 100\n".repeat(40);
    source.extend((0..80).map(|n| format!("theorem short{n} : True := by nap!; trivial\n")));
    // This waits for all the proofs.
    source += "#print axioms short79\n#eval 1";
    let Some(run) = lean("2s", false) else { return };
    let outcome = check(run, &[("nap", "IO.sleep 100")], &source).finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(0), 0), "{outcome:?}");
}

#[test]
fn an_idle_server_is_no_hang_and_an_edit_that_hangs_is() {
    let Some(mut run) = lean("1500ms", true) else { return };
    run.command.arg("--server").stdin(Stdio::piped());
    let mut running = run.start();
    let mut input = running.child.stdin.take().unwrap();
    let mut send = |mut message: serde_json::Value| {
        message["jsonrpc"] = "2.0".into();
        let text = message.to_string();
        write!(input, "Content-Length: {}\r\n\r\n{text}", text.len()).unwrap();
    };
    let uri = format!("file://{}/Test.lean", running.scratch().display());
    let text = "theorem fine : 1 + 1 = 2 := rfl\n#eval \"all\" ++ \"done\"\n";
    let document = json!({ "uri": uri, "languageId": "lean", "version": 1, "text": text });
    send(json!({ "id": 1, "method": "initialize", "params": { "capabilities": {} } }));
    send(json!({ "method": "initialized", "params": {} }));
    send(json!({ "method": "textDocument/didOpen", "params": { "textDocument": document } }));
    running.wait_for_output("alldone");
    std::thread::sleep(Duration::from_secs(3));
    assert!(Report::all_in(&running.scratch().join("reports")).is_empty());

    let change = json!([{ "text": format!("{text}def rest := IO.sleep 100000\n#eval rest") }]);
    let params = json!({ "textDocument": { "uri": uri, "version": 2 }, "contentChanges": change });
    send(json!({ "method": "textDocument/didChange", "params": params }));
    assert_head(&nth_report(&running, 0), &["Hang in", "waits in a sleep", "Test.lean"], &[]);
    send(json!({ "id": 2, "method": "shutdown" }));
    send(json!({ "method": "exit" }));
}
