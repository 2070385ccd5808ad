//! `lastgasp list` and `lastgasp show`, run as a user would.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod bad_input;
mod fake_dump;
mod foreign;
mod forms;
mod list;
mod loading;
mod ours;
mod preloaded;
mod run;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use harness::{Ending, Outcome, Run, build, hosts};
use serde_json::{Value, json};

const LASTGASP: &str = env!("CARGO_BIN_EXE_lastgasp");

/// The command, with 1 GiB for its heap and nothing from this machine's settings.
fn lastgasp(command: &str) -> Run {
    let mut run = Run::new(LASTGASP).arg(command).deadline(Duration::from_secs(90));
    run.command.env_remove("DEBUGINFOD_URLS").env_remove("NO_COLOR");
    let cap = || {
        let limit = libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 };
        // SAFETY: `limit` outlives the call.
        unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
        Ok(())
    };
    // SAFETY: `setrlimit` may be called between fork and exec.
    unsafe { run.command.pre_exec(cap) };
    run
}

fn show(path: impl AsRef<OsStr>) -> Run {
    lastgasp("show").arg(path)
}

#[track_caller]
fn succeed(run: Run) -> Outcome {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    outcome
}

#[track_caller]
fn as_json(run: Run) -> Value {
    serde_json::from_str(&succeed(run.arg("--json")).stdout).expect("JSON")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// The crashed thread's function names; an unknown one is `?`.
fn functions(report: &Value) -> Vec<&str> {
    let frames = report["threads"][0]["frames"].as_array().expect("frames");
    frames.iter().map(|frame| frame["function"].as_str().unwrap_or("?")).collect()
}

/// A report with no more than the contract's fields.
fn minimal_report(kind: &str, function: &str) -> Value {
    let frame = json!({
        "language": "native", "function": function, "file": "src/lib.rs", "line": 14,
        "module": "libmy_nif.so", "inlined": false, "repeat": 1,
    });
    json!({
        "format": 1, "kind": kind, "message": format!("trouble in {function}"), "signature": function,
        "threads": [{ "id": 7, "name": "main", "crashed": true, "frames": [frame] }],
        "missing": [],
    })
}

/// Writes `report.json` in a directory whose id has this second.
fn store(dir: &Path, second: u32, mut report: Value) -> PathBuf {
    let dir = dir.join(format!("20260304T0506{second:02}.000000Z-4711"));
    report["time"] = json!(format!("2026-03-04T05:06:{second:02}.000000Z"));
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("report.json"), report.to_string()).unwrap();
    dir
}

/// Validates with python-jsonschema, and also refuses any field that the schema does not describe.
#[track_caller]
fn assert_fit_the_schema(reports: &[Value]) {
    fn close(schema: &mut Value) {
        let Some(object) = schema.as_object_mut() else { return };
        object.values_mut().for_each(close);
        if object.contains_key("properties") && object.contains_key("description") {
            object.insert("additionalProperties".into(), false.into());
        }
    }
    let Some(validator) = hosts::tool("jsonschema") else { return };
    let schema = fs::read(build::root().join("docs/report.schema.json")).unwrap();
    let mut schema = serde_json::from_slice(&schema).unwrap();
    close(&mut schema);
    let mut run = Run::new(validator).arg("schema.json");
    fs::write(run.scratch().join("schema.json"), schema.to_string()).unwrap();
    for (index, report) in reports.iter().enumerate() {
        let name = format!("{index}.json");
        fs::write(run.scratch().join(&name), report.to_string()).unwrap();
        run = run.args(["--instance", &name]);
    }
    succeed(run);
}
