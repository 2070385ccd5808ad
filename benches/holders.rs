//! How often the head names the true holder of a leaking Erlang node, and what a crowd of processes costs.
//!
//! `cargo bench --bench holders -- [RUNS] [WAY] [leaks]`. The targets are stated for 100 runs.
//! `leaks` leaves the crowd out. The summary of each miss goes to standard error.

use std::time::Duration;

use harness::Cgroup;
use harness::beam::{Beam, printed};
use harness::leaks::{self, FAST, LIMIT, SLOW, WAYS};

const CROWD: u32 = 100_000;
const SNAPSHOTS: usize = 5;

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let runs: usize = arguments.iter().find_map(|argument| argument.parse().ok()).unwrap_or(20);
    let is_any = !WAYS.iter().any(|(way, _)| has(way));
    let ways: Vec<_> = WAYS.into_iter().filter(|(way, _)| is_any || has(way)).collect();
    let beams = Beam::all();
    let cases: Vec<_> =
        ways.iter().flat_map(|&way| [(way, "fast", FAST), (way, "slow", SLOW)]).collect();

    println!("{:<24} {:>6} {:>8} {:>9} {:>10}", "Leak", "runs", "right", "innocent", "no report");
    let mut totals = [0; 4];
    for (index, &(way, name, pace)) in cases.iter().enumerate() {
        let mut counts = [0; 4];
        for round in 0..(runs + cases.len() - 1 - index) / cases.len() {
            let (beam, cgroup) = (&beams[(index + round) % beams.len()], Cgroup::new(LIMIT));
            let verdict = leaks::judge(beam, &cgroup.expect("a memory cgroup"), way, pace);
            if verdict.blames_innocent || !verdict.is_right {
                let start: Vec<_> = verdict.summary.lines().take(40).collect();
                eprintln!("{}, {name}, {}:\n{}", way.0, beam.erl.display(), start.join("\n"));
            }
            let marks =
                [true, verdict.is_right, verdict.blames_innocent, verdict.summary.is_empty()];
            for ((count, total), mark) in counts.iter_mut().zip(&mut totals).zip(marks) {
                (*count, *total) = (*count + usize::from(mark), *total + usize::from(mark));
            }
        }
        row(&format!("{}, {name}", way.0), counts);
    }
    row("All", totals);

    if !has("leaks") {
        println!("\n{:<44} {:>10} {:>10}", "A whole snapshot, median", "no crowd", CROWD);
        for beam in Beam::oldest_and_newest() {
            let [few, many] = [0, CROWD].map(|count| snapshot_time(&beam, count));
            println!("{:<44} {few:>10.0?} {many:>10.0?}", beam.root().display());
        }
    }
    let [runs, right, innocent, unreported] = totals;
    assert!(right * 100 >= runs * 95 && innocent + unreported == 0, "a target was missed");
}

fn row(name: &str, [runs, right, innocent, unreported]: [usize; 4]) {
    println!("{name:<24} {runs:>6} {right:>8} {innocent:>9} {unreported:>10}");
}

fn snapshot_time(beam: &Beam, processes: u32) -> Duration {
    let time = r#"io:format("took ~b~n", [element(1, timer:tc(crashy, on_dirty_io, [snapshot]))])"#;
    let script = format!("leaks:crowd({processes}), [{time} || _ <- lists:seq(1, {SNAPSHOTS})]");
    let outcome = leaks::with_module(beam.eval(&format!("crashy:ping(), {script}"))).finish();
    let report = outcome.reports().pop().expect("a report");
    assert!(
        processes == 0 || report.summary.contains("started as leaks:init/1"),
        "no crowd was seen"
    );
    let mut times: Vec<u64> = printed(&outcome, "took ").iter().flat_map(|it| it.parse()).collect();
    times.sort_unstable();
    Duration::from_micros(times[SNAPSHOTS / 2])
}
