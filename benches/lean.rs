//! What the plugin costs a healthy Lean, and how long a report takes after a full stack overflow.
//!
//! `cargo bench --bench lean [empty] [theorems] [overflow]`

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use harness::{Ending, Run, build, hosts};

const PAIRED_FOR: Duration = Duration::from_secs(100);
const THEOREMS: usize = 10;
const OVERFLOWS: usize = 7;

const INTERPRETED_OVERFLOW: &str =
    "partial def descend (n : Nat) : Nat := descend (n + 1) + 1\n#eval descend 0";

fn main() {
    let Some(lean) = hosts::installed("lean", "lean") else { return };
    let dir = harness::tempdir().unwrap();
    let theorem =
        |n| format!("theorem t{n} (a b : Nat) (h : a + {n} < b) : a < b ∧ b ≠ 0 := by omega\n");
    let names: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let begins = |name: &str| {
        let is_chosen = names.is_empty() || names.iter().any(|chosen| chosen == name);
        is_chosen
            .then(|| println!("{name}: medians, with their 95% confidence intervals"))
            .is_some()
    };
    if begins("empty") {
        healthy(&lean, dir.path(), "");
    }
    if begins("theorems") {
        healthy(&lean, dir.path(), &(0..THEOREMS).map(theorem).collect::<String>());
    }
    if begins("overflow") {
        let file = dir.path().join("Overflow.lean");
        fs::write(&file, INTERPRETED_OVERFLOW).unwrap();
        overflow("interpreted", || Run::new(&lean).arg(plugin_option()).arg(&file));
        let program = compiled_example(lean.parent().unwrap(), dir.path());
        overflow("compiled", || Run::new(&program).env("LD_PRELOAD", plugin()));
    }
}

fn plugin() -> std::path::PathBuf {
    build::fixture("liblastgasp_plugin.so")
}

fn plugin_option() -> String {
    format!("--plugin={}", plugin().display())
}

/// Checks `source` on one thread, with and without the plugin in turns, for [`PAIRED_FOR`].
fn healthy(lean: &Path, dir: &Path, source: &str) {
    let file = dir.join("Healthy.lean");
    fs::write(&file, source).unwrap();
    let plugin = plugin_option();
    let check = |with_plugin: bool| {
        let run = Run::new(lean).arg("--threads=1").args(with_plugin.then_some(&plugin)).arg(&file);
        let before = children_cpu_time();
        let outcome = run.finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stdout);
        [outcome.elapsed, children_cpu_time() - before].map(|time| time.as_secs_f64() * 1000.0)
    };
    check(true);
    let (mut pairs, started) = (Vec::new(), Instant::now());
    while started.elapsed() < PAIRED_FOR {
        // Whichever runs second finds warmer caches, so they take turns.
        let [without, with, with_again, without_again] = [false, true, true, false].map(check);
        pairs.extend([(without, with), (without_again, with_again)]);
    }
    for (index, clock) in ["wall", "CPU"].into_iter().enumerate() {
        let [_, plain, _] = median(pairs.iter().map(|(without, _)| without[index]));
        let added = median(pairs.iter().map(|(without, with)| with[index] - without[index]));
        let [low, percent, high] = added.map(|added| added / plain * 100.0);
        let (added, count) = (added[1], pairs.len());
        println!(
            "  {clock:4} {plain:5.0} ms, plugin {added:+.1} ms, {percent:+.2}% \
             ({low:+.2} to {high:+.2}) over {count} pairs"
        );
    }
}

fn children_cpu_time() -> Duration {
    // SAFETY: zeros are a valid `rusage`, and it outlives the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let times = [usage.ru_utime, usage.ru_stime];
    times.iter().map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)).sum()
}

fn compiled_example(bin: &Path, dir: &Path) -> std::path::PathBuf {
    let example = build::root().join("examples/lean-tactic");
    let script = r#"cp -R "$0"/. . && cp "$1" . && PATH="$2:$PATH" lake build runaway:exe"#;
    let mut shell = std::process::Command::new("sh");
    build::succeed(shell.args(["-c", script]).args([&example, &plugin(), bin]).current_dir(dir));
    dir.join(".lake/build/bin/runaway")
}

/// Times from the fault to the last file of the report, on Lean's default stack of 1 GiB.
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
    let [low, median, high] = median((0..OVERFLOWS).map(|_| measure()));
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

/// The median, between the ends of its 95% confidence interval. Ranks assume no shape of the noise.
fn median(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let count = values.len();
    let low = ((count as f64 - 1.96 * (count as f64).sqrt()) / 2.0 - 0.5) as usize;
    [low, count / 2, count - 1 - low].map(|rank| values[rank])
}
