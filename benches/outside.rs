//! `lastgasp attach` and `lastgasp show CORE`, each beside gdb's `thread apply all bt`.
//!
//! `cargo bench --features cli --bench outside`. The core takes 4 GiB of memory, and of disk.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use harness::beam::Beam;
use harness::{Run, hosts};

const RUNS: usize = 7;

fn main() {
    let dir = harness::tempdir().expect("a directory");
    let lastgasp = |command: &str| {
        let mut lastgasp = Command::new(env!("CARGO_BIN_EXE_lastgasp"));
        lastgasp.arg(command).env("LASTGASP_DIR", dir.path());
        lastgasp
    };
    println!("{:36}{:>12}{:>12}{:>12}{:>12}", "medians of 7", "ms", "MiB", "pause, ms", "longest");
    for beam in Beam::oldest_and_newest() {
        let name = beam.emulator().iter().nth_back(2).expect("erts-N").display().to_string();
        for schedulers in ["2", "32"] {
            let run = beam.eval("scenes:stalls()").args(["+S", schedulers, "+SDcpu", schedulers]);
            attach(&format!("{name}, +S {schedulers}"), run, lastgasp("attach"));
        }
    }
    let beam = Beam::system().expect("the system's OTP");
    let crash = "Held = binary:copy(<<1:8192>>, 4 bsl 20), crashy:die(null_write, normal), Held";
    let outcome = harness::with_cores(beam.eval(crash).env("LASTGASP_DISABLE", "1")).finish();
    let Some(core) = outcome.core() else { return };
    let size = fs::metadata(&core).expect("a core").len() as f64 / f64::from(1 << 30);
    let (mut ours, mut theirs) = (lastgasp("show"), gdb(&beam.emulator()));
    let text = harness::build::succeed(lastgasp("show").arg(&core));
    assert!(text.contains("[Erlang]"), "{text}");
    for (who, command) in [("show", ours.arg(&core)), ("gdb", theirs.arg(&core))] {
        let samples: Vec<_> = (0..RUNS).map(|_| measure(command)).collect();
        let [time, memory] = [0, 1].map(|index| median(samples.iter().map(|it| it[index])));
        println!("{:36}{time:12.0}{memory:12.0}", format!("a BEAM's core of {size:.1} GiB: {who}"));
    }
}

/// The pause is the longest time for which a spinning Erlang process stood still.
fn attach(name: &str, run: Run, mut ours: Command) {
    let vm = run.deadline(Duration::from_secs(600)).start();
    vm.wait_for_output("ready");
    let pid = vm.child.id().to_string();
    let mut theirs = gdb(Path::new(&format!("--pid={pid}")));
    let mut nothing = Command::new("sleep");
    let output = || fs::read_to_string(vm.scratch().join("stdout")).expect("its output");
    for (who, command) in
        [("idle", nothing.arg("0.05")), ("attach", ours.arg(&pid)), ("gdb", &mut theirs)]
    {
        let sample = |_| {
            let before = output().len();
            let [time, memory] = measure(command);
            std::thread::sleep(Duration::from_millis(100));
            let stalls = output().split_off(before);
            let stalls = stalls.lines().filter_map(|line| line.parse::<f64>().ok());
            [time, memory, stalls.fold(0.0, f64::max) / 1000.0]
        };
        let samples: Vec<_> = (0..RUNS).map(sample).collect();
        let [time, memory, pause] = [0, 1, 2].map(|at| median(samples.iter().map(|it| it[at])));
        let longest = samples.iter().map(|it| it[2]).fold(0.0, f64::max);
        println!(
            "{:36}{time:12.0}{memory:12.0}{pause:12.1}{longest:12.1}",
            format!("{name}: {who}")
        );
    }
}

fn gdb(target: &Path) -> Command {
    let mut gdb = Command::new(hosts::tool("gdb").expect("gdb"));
    gdb.args(["-batch", "-nx", "-ex", "thread apply all bt"]).arg(target);
    gdb
}

/// Milliseconds, and the peak of resident memory in MiB.
fn measure(command: &mut Command) -> [f64; 2] {
    let started = Instant::now();
    command.env_remove("DEBUGINFOD_URLS").stdout(Stdio::null()).stderr(Stdio::null());
    let (pid, mut status) = (command.spawn().map(|child| child.id()).expect("a program") as i32, 0);
    // SAFETY: zeros are a valid `rusage`, and both results outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid, &mut status, 0, &mut usage);
        usage
    };
    assert_eq!(status, 0, "{command:?}");
    [started.elapsed().as_secs_f64() * 1000.0, usage.ru_maxrss as f64 / 1024.0]
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
