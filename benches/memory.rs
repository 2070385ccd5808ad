//! How often a report beats the kernel's OOM killer, and what the watcher costs meanwhile.
//!
//! `cargo bench --features cli --bench memory -- [RUNS]`. The targets are stated for 100 runs.

use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use harness::{Cgroup, Outcome, Run, build};

fn main() {
    let runs = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(10);
    println!("{:<44} {:>9} {:>9} {:>14}", "Growth", "named", "in full", "least headroom");
    for limit in [256, 512, 2048] {
        race(limit, "one thread", "grow", "grow_without_end", runs);
    }
    race(256, "four threads", "grow=4", "grow_without_end", runs);
    race(256, "one thread, huge pages", "grow-huge", "grow_without_end", runs);
    race(256, "one thread, after idling", "sleep=400 grow", "grow_without_end", runs);
    race(256, "a leak of 40 MiB/s", "take=190 leak=40", "leak_a_little", runs.div_ceil(4));
    in_a_crowd(|| race(256, "one thread, in a crowd", "grow", "grow_without_end", runs));

    println!("\n{:<44} {:>9}", "No danger", "reports");
    let scratch = harness::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a directory");
    File::create(scratch.path().join("sparse")).and_then(|file| file.set_len(2560 << 20)).unwrap();
    for (name, steps) in [
        ("reading 10 times the limit", "take=100 read=sparse"),
        ("writing 10 times the limit", "take=100 write=2560"),
        ("holding 70% of the limit", "take=179 sleep=2000"),
    ] {
        let cgroup = cgroup(256);
        let mut run = cgroup.confine(glutton(steps));
        run.command.current_dir(scratch.path());
        // Standard error also counts the reports that were withdrawn.
        let reports = run.finish().stderr.matches("/reports/").count();
        println!("{:<44} {reports:>9}", format!("256 MiB, {name}"));
    }

    println!("\n{:<44} {:>9} {:>9}", "The watcher", "of a core", "wakes/s");
    let span = Duration::from_secs(runs.clamp(5, 20) as u64);
    costs(
        span,
        &[(1 << 20, "idle", ""), (256, "idle", ""), (256, "idle at 70%", "take=179 ")],
        "sleep",
    );
    costs(span, &[(256, "busy", ""), (256, "busy at 70%", "take=179 ")], "spin");
}

fn cgroup(mib: u64) -> Cgroup {
    Cgroup::new(mib).expect("a memory cgroup")
}

fn glutton(steps: &str) -> Run {
    Run::new(build::fixture("glutton")).args(steps.split(' '))
}

/// Runs `work` beside two busy threads for each processor.
fn in_a_crowd(work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(work));
        is_over.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

fn race(limit: u64, name: &str, steps: &str, function: &str, runs: usize) {
    let (mut named, mut in_full, mut least) = (0, 0, u64::MAX);
    for _ in 0..runs {
        let cgroup = cgroup(limit);
        let outcome = cgroup.confine(glutton(steps)).finish();
        cgroup.wait_until_empty();
        let Some(report) = shown(&outcome) else { continue };
        let frames = report["threads"][0]["frames"].as_array().expect("frames");
        let is_grower = |frame: &serde_json::Value| {
            frame["function"].as_str().is_some_and(|name| name.contains(function))
        };
        named += usize::from(frames.iter().any(is_grower));
        in_full += usize::from(outcome.reports().iter().all(|r| r.json["written_by"] != "handler"));
        let bytes = |field: &str| report["memory"]["limit"][field].as_u64().expect("a limit");
        least = least.min(bytes("bytes").saturating_sub(bytes("used")) >> 20);
    }
    let [named, in_full] = [named, in_full].map(|count| format!("{count}/{runs}"));
    println!("{:<44} {named:>9} {in_full:>9} {least:>10} MiB", format!("{limit} MiB, {name}"));
}

fn shown(outcome: &Outcome) -> Option<serde_json::Value> {
    let mut show = Command::new(env!("CARGO_BIN_EXE_lastgasp"));
    let output = show.args(["show", "--json"]).env("LASTGASP_DIR", outcome.report_dir()).output();
    serde_json::from_slice(&output.ok()?.stdout).ok()
}

/// Runs the cases side by side, and reads the scheduler's own account of each watcher.
fn costs(span: Duration, cases: &[(u64, &str, &str)], pastime: &str) {
    // By then the limits are read at their slowest rate, and the kernel has its threshold.
    const SETTLE: Duration = Duration::from_secs(17);
    let lifetime = (span + SETTLE + Duration::from_secs(2)).as_millis();
    let start = |&(limit, _, steps): &(u64, &str, &str)| {
        let cgroup = cgroup(limit);
        (cgroup.confine(glutton(&format!("{steps}{pastime}={lifetime}"))).start(), cgroup)
    };
    let children: Vec<_> = cases.iter().map(start).collect();
    let [before, after] = [SETTLE, span].map(|time| {
        std::thread::sleep(time);
        children.iter().map(|(running, _)| running.account_of_our_threads()).collect::<Vec<_>>()
    });
    for ((limit, name, _), (before, after)) in cases.iter().zip(before.iter().zip(after)) {
        let rate = |field: usize| (after[field] - before[field]) / span.as_secs_f64();
        let limit = if *limit < 1 << 20 { format!("{limit} MiB") } else { "1 TiB".to_owned() };
        println!("{:<44} {:>8.4}% {:>9.1}", format!("{limit}, {name}"), rate(0) / 1e7, rate(2));
    }
    children.into_iter().for_each(|(running, _cgroup)| drop(running.finish()));
}
