//! What the plugin costs a healthy Lean, and how long a report takes after a full stack overflow.
//!
//! `cargo bench --bench lean`

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use harness::{Ending, Run, build, hosts};

const OVERFLOWS: usize = 3;

const INTERPRETED_OVERFLOW: &str =
    "partial def descend (n : Nat) : Nat := descend (n + 1) + 1\n#eval descend 0";

fn main() {
    let Some(lean) = hosts::installed("lean", "lean") else { return };
    let dir = harness::tempdir().unwrap();
    let theorem =
        |n| format!("theorem t{n} (a b : Nat) (h : a + {n} < b) : a < b ∧ b ≠ 0 := by omega\n");
    println!("Checking a healthy file: median and quartiles of paired runs");
    healthy(&lean, dir.path(), "an empty file", "", 40);
    healthy(&lean, dir.path(), "200 theorems", &(0..200).map(theorem).collect::<String>(), 12);

    println!("From the fault to the last file of the report, on Lean's default 1 GiB stack");
    let file = dir.path().join("Overflow.lean");
    fs::write(&file, INTERPRETED_OVERFLOW).unwrap();
    overflow("interpreted", || Run::new(&lean).arg(plugin_option()).arg(&file));
    let program = compiled_example(lean.parent().unwrap(), dir.path());
    overflow("compiled", || Run::new(&program).env("LD_PRELOAD", plugin()));
}

fn plugin() -> std::path::PathBuf {
    build::fixture("liblastgasp_plugin.so")
}

fn plugin_option() -> String {
    format!("--plugin={}", plugin().display())
}

fn healthy(lean: &Path, dir: &Path, name: &str, source: &str, pairs: usize) {
    let file = dir.join("Healthy.lean");
    fs::write(&file, source).unwrap();
    let check = |with_plugin: bool| {
        let outcome = Run::new(lean).args(with_plugin.then(plugin_option)).arg(&file).finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stdout);
        outcome.elapsed.as_secs_f64() * 1000.0
    };
    check(true);
    let (mut plain, mut added) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        // Whichever runs second finds warmer caches, so they take turns.
        let plugin_first = pair % 2 == 0;
        let (first, second) = (check(plugin_first), check(!plugin_first));
        let (with, without) = if plugin_first { (first, second) } else { (second, first) };
        plain.push(without);
        added.push(with - without);
    }
    let ([_, plain, _], [low, added, high]) = (quartiles(plain), quartiles(added));
    let percent = added / plain * 100.0;
    println!(
        "  {name:14} {plain:6.0} ms, plugin {added:+.1} ms ({low:+.1} to {high:+.1}), {percent:+.2}%"
    );
}

fn compiled_example(bin: &Path, dir: &Path) -> std::path::PathBuf {
    let example = build::root().join("examples/lean-tactic");
    let script = r#"cp -R "$0"/. . && cp "$1" . && PATH="$2:$PATH" lake build runaway:exe"#;
    let mut shell = std::process::Command::new("sh");
    build::succeed(shell.args(["-c", script]).args([&example, &plugin(), bin]).current_dir(dir));
    dir.join(".lake/build/bin/runaway")
}

fn overflow(name: &str, run: impl Fn() -> Run) {
    let mut calls = 0;
    let mut measure = || {
        let outcome = run().finish();
        let report = outcome.report();
        assert_eq!(report.kind(), "stack_overflow");
        let lean_frames = report.frames().iter().filter(|frame| frame["language"] == "lean");
        calls = lean_frames.filter_map(|frame| frame["repeat"].as_u64()).sum();
        let files = fs::read_dir(&report.dir).unwrap();
        let written = files.map(|file| file.unwrap().metadata().unwrap().modified().unwrap()).max();
        seconds_since(report.json["time"].as_str().unwrap(), written.unwrap()) * 1000.0
    };
    let [low, median, high] = quartiles((0..OVERFLOWS).map(|_| measure()).collect());
    println!("  {name:14} {median:6.0} ms ({low:.0} to {high:.0}) for {calls} Lean calls");
}

/// From a report's time, such as `2026-12-25T05:14:46.123456Z`, to a moment within the next day.
fn seconds_since(time: &str, moment: SystemTime) -> f64 {
    const DAY: Duration = Duration::from_secs(24 * 3600);
    let clock = time[11..].trim_end_matches('Z').split(':');
    let start = clock.fold(0.0, |seconds, part| seconds * 60.0 + part.parse::<f64>().unwrap());
    let end = moment.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
    (end - start).rem_euclid(DAY.as_secs_f64())
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
