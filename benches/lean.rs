//! What the plugin costs a healthy Lean, and how long a report takes after a full stack overflow.
//!
//! `cargo bench --bench lean [empty] [theorems] [overflow]`

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use harness::{Ending, Run, Running, build, hosts};

const PAIRED_FOR: Duration = Duration::from_secs(55);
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

/// Checks `source` on one thread, with and without the plugin.
///
/// Wall time needs the two to take turns, and a shared machine's speed drifts by more than the plugin
/// costs. CPU time does not: run at once on one core, both meet the same machine.
fn healthy(lean: &Path, dir: &Path, source: &str) {
    let file = dir.join("Healthy.lean");
    fs::write(&file, source).unwrap();
    let start = |with_plugin: bool| {
        let run = Run::new("taskset").args(["--cpu-list", "0"]).arg(lean).arg("--threads=1");
        run.args(with_plugin.then(plugin_option)).arg(&file).start()
    };
    let finish = |running: Running| {
        let before = children_cpu_time();
        let outcome = running.finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stdout);
        (outcome.elapsed, children_cpu_time() - before)
    };
    finish(start(true));
    compare("wall, in turns", |order| order.map(|with_plugin| finish(start(with_plugin)).0));
    compare("CPU, at once", |order| order.map(start).map(|running| finish(running).1));
}

/// `pair` times two runs, given which of them has the plugin. Being first has an effect of its own,
/// so a round is one pair in each order.
fn compare(name: &str, pair: impl Fn([bool; 2]) -> [Duration; 2]) {
    let (mut plain, mut added, started) = (Vec::new(), Vec::new(), Instant::now());
    while started.elapsed() < PAIRED_FOR {
        let ([without, with], [with_first, without_last]) =
            (pair([false, true]), pair([true, false]));
        plain.push((without + without_last).as_secs_f64() * 500.0);
        added.push(((with + with_first).div_duration_f64(without + without_last) - 1.0) * 100.0);
    }
    let (rounds, [_, plain, _], [low, added, high]) = (added.len(), median(plain), median(added));
    println!(
        "  {name:14} {plain:6.0} ms, {added:+.2}% ({low:+.2} to {high:+.2}) in {rounds} rounds"
    );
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
    build::copy_sources(&["examples/lean-tactic", "packages/lean"], dir);
    let dir = dir.join("examples/lean-tactic");
    let script = r#"PATH="$0:$PATH" lake build runaway:exe"#;
    let mut shell = std::process::Command::new("sh");
    build::succeed(shell.args(["-c", script]).arg(bin).current_dir(&dir));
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
    let [low, median, high] = median((0..OVERFLOWS).map(|_| measure()).collect());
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
fn median(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let count = values.len();
    let low = ((count as f64 - 1.96 * (count as f64).sqrt()) / 2.0 - 0.5) as usize;
    [low, count / 2, count - 1 - low].map(|rank| values[rank])
}
