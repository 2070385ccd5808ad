//! What `LASTGASP_HANG` costs: the processor time of lastgasp's threads, and a NIF call.
//!
//! `cargo bench --bench hangs`. The baseline is the same host without the setting, at the same time.

use std::fs;
use std::time::Duration;

use harness::beam::{Beam, stuck_module};
use harness::{Run, build, hosts};

const LIMITS: [&str; 3] = ["off", "30s", "1s"];
/// By then the host has started, and its schedulers have been found.
const SETTLE: Duration = Duration::from_secs(8);
const SPAN: Duration = Duration::from_secs(20);
const RUNS: usize = 11;

fn main() {
    println!("{:<52}{:>9}{:>9}{:>9}", "LASTGASP_HANG", LIMITS[0], LIMITS[1], LIMITS[2]);
    let beam = Beam::otp(29).or_else(Beam::system).expect("a BEAM");
    let calls = "[spawn(fun Loop() -> stuck:On(5), Loop() end) || On <- [normal, dirty_cpu, dirty_io], _ <- lists:seq(1, N)]";
    for (name, schedulers, busy) in [("idle", 2, 0), ("all in NIF calls", 2, 2), ("idle", 64, 0)] {
        let script = format!("N = {busy}, {calls}, timer:sleep(infinity)");
        let counts = format!("{schedulers}:{schedulers}");
        let flags = ["+S", &counts, "+SDcpu", &counts, "-pa"];
        let name = format!("BEAM, {} schedulers, {name}", 2 * schedulers + 2);
        share_of_a_core(&name, || beam.eval(&script).args(flags).arg(stuck_module()));
    }
    if let Some(lean) = hosts::installed("lean", "lean") {
        share_of_a_core("Lean, short declarations", || {
            let run = Run::new(&lean).arg("Long.lean");
            fs::write(run.scratch().join("Long.lean"), "#eval IO.sleep 400\n".repeat(100)).unwrap();
            run
        });
    }

    let script = "io:format(\"~f\", [scenes:nanoseconds_per_call(500000)])";
    let time = |limit| beam.eval(script).env("LASTGASP_HANG", limit).finish().stdout.parse();
    let rounds: Vec<[f64; 3]> = (0..RUNS).map(|_| LIMITS.map(|it| time(it).unwrap())).collect();
    print!("{:<52}", format!("A NIF call, median of {RUNS} VMs"));
    for column in 0..LIMITS.len() {
        let mut times: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        times.sort_by(f64::total_cmp);
        print!("{:>6.1} ns", times[RUNS / 2]);
    }
    println!();
}

/// The figures include the memory watcher, which is the same thread.
fn share_of_a_core(name: &str, host: impl Fn() -> Run) {
    let plugin = build::fixture("liblastgasp_plugin.so");
    let hosts = LIMITS.map(|it| host().env("LD_PRELOAD", &plugin).env("LASTGASP_HANG", it).start());
    let [before, after] = [SETTLE, SPAN].map(|time| {
        std::thread::sleep(time);
        hosts.each_ref().map(|host| host.account_of_our_threads()[0])
    });
    print!("{:<52}", format!("{name}, of a core"));
    for (before, after) in before.iter().zip(after) {
        print!("{:>8.4}%", (after - before) / SPAN.as_nanos() as f64 * 100.0);
    }
    println!();
}
