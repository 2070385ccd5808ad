//! Time and memory, on Debian's builds of two real NIFs.

use harness::Run;
use harness::beam::Beam;

use crate::bugs::{checked, vm};

const RUNS: usize = 11;
/// Each VM times this many batches, and gives its median one.
const BATCHES: usize = 21;

/// Microseconds for a round, and the peak resident size in MiB.
fn measure(run: Run) -> [f64; 2] {
    let outcome = run.finish();
    let mut numbers = outcome.stdout.split(' ').map(|word| word.parse().expect(&outcome.stderr));
    [numbers.next().unwrap(), numbers.next().unwrap() / 1024.0]
}

fn workload(beam: &Beam, name: &str, rounds: usize) -> Run {
    let program = format!(
        "Work = heap_scenes:work({name}), \
         Batch = fun() -> element(1, timer:tc(fun() -> [begin Work(), ok end || _ <- lists:seq(1, {rounds})] end)) end, \
         Times = lists:sort([Batch() || _ <- lists:seq(1, {BATCHES})]), \
         {{ok, Status}} = file:read_file(\"/proc/self/status\"), \
         {{match, [Peak]}} = re:run(Status, \"VmHWM:[^0-9]*([0-9]+)\", [{{capture, [1], list}}]), \
         io:format(\"~f ~s\", [lists:nth({BATCHES} div 2 + 1, Times) / {rounds}, Peak])"
    );
    vm(beam, &program)
}

pub fn print(beam: &Beam) {
    println!(
        "| NIF | Checks | A round, µs | Against off | Peak memory, MiB |\n|---|---|--:|--:|--:|"
    );
    for name in ["fast_xml", "jiffy"] {
        // The modes take turns, so that all meet the same noise.
        let modes = ["off", "sample", "on"];
        let run = |mode| measure(checked(workload(beam, name, 200), mode));
        let runs: Vec<_> = (0..RUNS).map(|_| modes.map(run)).collect();
        let pick = |mode: usize, figure: usize, rank: usize| {
            let mut all: Vec<_> = runs.iter().map(|run| run[mode][figure]).collect();
            all.sort_by(f64::total_cmp);
            all[rank]
        };
        // Noise only adds time, so the fastest VM counts.
        let ours = [0, 1, 2].map(|mode| (modes[mode], [pick(mode, 0, 0), pick(mode, 1, RUNS / 2)]));
        let valgrind = measure(workload(&crate::under_valgrind(beam), name, 10));
        for (mode, [time, memory]) in ours.into_iter().chain([("valgrind", valgrind)]) {
            println!("| {name} | {mode} | {time:.1} | {:.3} | {memory:.1} |", time / pick(0, 0, 0));
        }
    }
}
