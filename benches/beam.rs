//! What lastgasp costs a BEAM: a healthy NIF call, and the time from a fault to the VM's end.
//!
//! `cargo bench --bench beam`. The baseline is the same NIF under `LASTGASP_DISABLE`.

use std::time::{SystemTime, UNIX_EPOCH};

use harness::Run;
use harness::beam::{Beam, erlang_frames, fact};

const RUNS: usize = 11;

fn main() {
    println!("{:8}{:28}{:>10}{:>10}", "", "median of 11 VMs", "disabled", "enabled");
    for beam in Beam::oldest_and_newest() {
        let report = beam.eval("crashy:die(null_write, normal)").finish().report();
        assert!(!erlang_frames(&report).is_empty());
        let name = format!("OTP {}", fact(&report, "otp").unwrap());

        let calls = "io:format(\"~f\", [scenes:nanoseconds_per_call(500000)])";
        compare(
            &name,
            "a NIF call, ns",
            || beam.eval(calls),
            |run| run.finish().stdout.parse().unwrap(),
        );
        let crash = "crashy:ping(), erlang:display(os:system_time(microsecond)), crashy:die(null_write, normal)";
        compare(&name, "fault to exit, ms", || beam.eval(crash), fault_to_exit);
    }
}

fn fault_to_exit(run: Run) -> f64 {
    let outcome = run.finish();
    let ended = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as f64;
    (ended - outcome.stdout.trim().parse::<f64>().unwrap()) / 1000.0
}

/// The two take turns, so that both meet the same noise.
fn compare(vm: &str, what: &str, run: impl Fn() -> Run, measure: impl Fn(Run) -> f64) {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..RUNS {
        for (samples, disabled) in samples.iter_mut().zip(["yes", "no"]) {
            samples.push(measure(run().env("LASTGASP_DISABLE", disabled)));
        }
    }
    let [disabled, enabled] = samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[RUNS / 2]
    });
    println!("{vm:8}{what:28}{disabled:10.1}{enabled:10.1}");
}
