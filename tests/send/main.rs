//! `lastgasp send`, against servers that the tests start on loopback.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod contents;
mod failures;
mod once;
mod server;

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Ending, Outcome, Run, TempDir};
use serde_json::{Value, json};

use server::Server;

const KEY: &str = "0123456789abcdef0123456789abcdef";

/// With none of this machine's proxies, certificates or destinations.
fn isolated(program: impl AsRef<std::ffi::OsStr>) -> Run {
    let mut run = Run::new(program);
    run.command.env_clear();
    let home = run.scratch().to_owned();
    run.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", &home).env("TMPDIR", &home)
}

fn send(reports: &Path) -> Run {
    isolated(env!("CARGO_BIN_EXE_lastgasp")).env("LASTGASP_DIR", reports).arg("send")
}

fn to_sentry(reports: &Path, server: &Server) -> Run {
    send(reports).args(["--sentry", &server.dsn()])
}

/// Checks the status, that the output has each of `parts`, and that it lacks the key.
#[track_caller]
fn expect(run: Run, status: i32, parts: &[&str]) -> Outcome {
    let outcome = run.finish();
    let output = format!("{}{}", outcome.stdout, outcome.stderr);
    assert_eq!(outcome.ending, Ending::Exit(status), "{output}");
    assert!(parts.iter().all(|part| output.contains(part)), "not all of {parts:?} in:\n{output}");
    assert!(!output.contains(&KEY[..12]), "{output}");
    outcome
}

/// A real crash of the BEAM, which an earlier version stored.
fn beam_report() -> Value {
    serde_json::from_str(include_str!("../cli/format-1/report.json")).unwrap()
}

fn store(dir: &Path, second: u32, mut report: Value) -> PathBuf {
    let dir = dir.join(format!("20260304T0506{second:02}.000000Z-4711"));
    report["time"] = json!(format!("2026-03-04T05:06:{second:02}.000000Z"));
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("report.json"), report.to_string()).unwrap();
    dir
}

fn stored(count: u32) -> TempDir {
    let dir = harness::tempdir().unwrap();
    (0..count).for_each(|second| drop(store(dir.path(), second, beam_report())));
    dir
}
