//! A conversation with `lean --server`, started by `lake serve` as an editor does.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};

use harness::{Ending, Report, hosts};
use serde_json::{Value, json};

use crate::lake::{lake, project};
use crate::{SMALL_STACKS_KIB, fact, own_calls, snapshot, written_pid};

struct Editor {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    requests: u64,
}

impl Editor {
    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let text = message.to_string();
        write!(self.input, "Content-Length: {}\r\n\r\n{text}", text.len()).unwrap();
    }

    fn receive(&mut self) -> Value {
        let lines = self.output.by_ref().lines().map(Result::unwrap);
        let header: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = header.iter().find_map(|line| line.strip_prefix("Content-Length: "));
        let length = length.expect("the server is still there").parse().unwrap();
        serde_json::from_reader(self.output.by_ref().take(length)).unwrap()
    }

    fn notify(&mut self, method: &str, params: Value) {
        self.send(json!({ "method": method, "params": params }));
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.requests += 1;
        let id = self.requests;
        self.send(json!({ "id": id, "method": method, "params": params }));
        let answers = |message: &Value| message["id"] == id && message["method"].is_null();
        std::iter::repeat_with(|| self.receive()).find(answers).unwrap()
    }

    fn open(&mut self, uri: &str, text: &str) {
        let document = json!({ "uri": uri, "languageId": "lean", "version": 1, "text": text });
        self.notify("textDocument/didOpen", json!({ "textDocument": document }));
    }
}

#[test]
fn workers_are_snapshotted_cancelled_and_crashed() {
    let Some(run) = lake() else { return };
    let root = project(&hosts::installed("lean", "lake").unwrap()).display();
    let mut run = run.arg("serve").env("LEAN_STACK_SIZE_KB", SMALL_STACKS_KIB);
    run.command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut running = run.start();
    let (input, output) =
        (running.child.stdin.take().unwrap(), running.child.stdout.take().unwrap());
    let mut editor = Editor { input, output: BufReader::new(output), requests: 0 };
    editor.request("initialize", json!({ "processId": null, "rootUri": null, "capabilities": {} }));
    editor.notify("initialized", json!({}));

    let (spinning, pid_file) =
        (format!("file://{root}/Spinning.lean"), running.scratch().join("pid"));
    let announce = format!(
        "#eval show IO Unit from do IO.FS.writeFile {pid_file:?} (toString (← IO.Process.getPID))"
    );
    editor
        .open(&spinning, &format!("import Runaway\n{announce}\nexample : True := by runaway spin"));
    let pid = written_pid(&running, &pid_file);
    let has_begun = |report: &Report| own_calls(report).contains(&"Runaway.spin");
    let report =
        running.wait_until("the tactic", || Some(snapshot(&running, &pid)).filter(has_begun));
    assert_eq!(fact(&report.json["hosts"][0], "file"), spinning);
    editor.notify("textDocument/didClose", json!({ "textDocument": { "uri": spinning } }));

    let crashing = format!("file://{root}/Crashing.lean");
    editor.open(&crashing, "import Runaway\ntheorem deep : True := by runaway descend");
    let answer =
        editor.request("textDocument/waitForDiagnostics", json!({ "uri": crashing, "version": 1 }));
    assert!(answer["error"]["message"].as_str().unwrap().contains("crashed"), "{answer}");

    editor.request("shutdown", Value::Null);
    editor.notify("exit", Value::Null);
    let outcome = running.finish();
    assert_eq!(outcome.ending, Ending::Exit(0));
    let mut reports = outcome.reports();
    reports.retain(|report| report.kind() != "snapshot");
    let [report] = &reports[..] else { panic!("{} crashes were reported", reports.len()) };
    assert_eq!(report.kind(), "stack_overflow");
    assert_eq!(own_calls(report).last(), Some(&"Runaway.evalRunaway"), "{}", report.summary);
    assert!(fact(report.crashed(), "position").ends_with("Crashing.lean:2:26"));
}
