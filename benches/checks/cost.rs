//! CPU time and memory, on Debian's builds of two real NIFs.

use std::path::Path;

use harness::Run;
use harness::beam::Beam;

use crate::bugs::{checked, compile, profiled, with_nif};

const RUNS: usize = 17;
/// Each VM times this many batches, and gives its median one.
const BATCHES: usize = 9;

type Setting = (&'static str, fn(Run) -> Run);

const SETTINGS: [Setting; 5] = [
    ("off", |run| checked(run, "off")),
    ("`sample`", |run| checked(run, "sample")),
    ("heap profile", profiled),
    ("off again, to show the noise", |run| checked(run, "off")),
    ("`on`", |run| checked(run, "on")),
];

/// Microseconds for a round, and the peak resident size in MiB.
fn measure(run: Run) -> [f64; 2] {
    let outcome = run.finish();
    let mut numbers = outcome.stdout.split(' ').map(|word| word.parse().expect(&outcome.stderr));
    [numbers.next().unwrap(), numbers.next().unwrap() / 1024.0]
}

fn workload(beam: &Beam, clock: &Path, name: &str, rounds: usize) -> Run {
    let program = format!(
        "Times = lists:sort(heap_scenes:time({name}, {BATCHES}, {rounds})), \
         {{ok, Status}} = file:read_file(\"/proc/self/status\"), \
         {{match, [Peak]}} = re:run(Status, \"VmHWM:[^0-9]*([0-9]+)\", [{{capture, [1], list}}]), \
         io:format(\"~f ~s\", [lists:nth({BATCHES} div 2 + 1, Times), Peak])"
    );
    with_nif(beam, clock, &program)
}

pub fn print(beam: &Beam) {
    let clock = compile("clock.cpp", "clock.so", &[]);
    println!("| NIF | Setting | A round, µs | Against off | Peak memory, MiB |");
    println!("|---|---|--:|--:|--:|");
    for name in ["fast_xml", "jiffy"] {
        // The settings take turns, so that all meet the same noise.
        let run = |(_, set): Setting| measure(set(workload(beam, &clock, name, 100)));
        let runs: Vec<_> = (0..RUNS).map(|_| SETTINGS.map(run)).collect();
        let pick = |setting: usize, figure: usize, rank: usize| {
            let mut all: Vec<_> = runs.iter().map(|run| run[setting][figure]).collect();
            all.sort_by(f64::total_cmp);
            all[rank]
        };
        // Noise only adds time, so the fastest VM counts.
        let row = |index: usize| (SETTINGS[index].0, [pick(index, 0, 0), pick(index, 1, RUNS / 2)]);
        let valgrind = measure(workload(&crate::under_valgrind(beam), &clock, name, 10));
        for (setting, [time, memory]) in
            (0..SETTINGS.len()).map(row).chain([("valgrind", valgrind)])
        {
            let ratio = time / pick(0, 0, 0);
            println!("| {name} | {setting} | {time:.1} | {ratio:.3} | {memory:.1} |");
        }
    }
}
