//! Processes that are stuck: who is named, what it waits for, and when `LASTGASP_HANG` reports.
#![cfg(target_os = "linux")]

mod beam;
mod lean;
mod threads;

use harness::{Report, Running};
use serde_json::Value;

const PLUGIN: &str = "liblastgasp_plugin.so";

/// The summary's first paragraph.
fn head(report: &Report) -> &str {
    let head = report.summary.split("\n\n").next().unwrap();
    assert!(head.lines().count() <= 14, "{head}");
    head
}

#[track_caller]
fn assert_head(report: &Report, present: &[&str], absent: &[&str]) {
    let head = head(report);
    present.iter().for_each(|text| assert!(head.contains(text), "no {text:?} in:\n{head}"));
    absent.iter().for_each(|text| assert!(!head.contains(text), "{text:?} in:\n{head}"));
}

/// The functions of the related stacks that hold a lock.
fn holders(report: &Report) -> Vec<&str> {
    let related = report.json["related"].as_array().into_iter().flatten();
    let stacks = related.filter(|it| it["role"] == "holds_lock");
    let frames = stacks.flat_map(|it| it["frames"].as_array().unwrap());
    frames.map(|frame| &frame["function"]).filter_map(Value::as_str).collect()
}

/// Waits for the report with this index.
fn nth_report(running: &Running, index: usize) -> Report {
    let dir = running.scratch().join("reports");
    let with_lines =
        |report: &Report| !report.missing().contains("did not finish reading debug info");
    running
        .wait_until("a report", || Report::all_in(&dir).into_iter().nth(index).filter(with_lines))
}

fn signal(running: &Running, signal: i32) {
    // SAFETY: the child has not been reaped.
    assert_eq!(unsafe { libc::kill(running.child.id() as i32, signal) }, 0);
}
