//! lastgasp against its peers, on the same crashing programs in one run. See docs/benchmarks.md.
//!
//! `cargo bench --bench peers -- [PART...]`

mod figures;
mod rest;
mod setup;
mod trial;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use figures::{Figure, Rounds, Table, Targets};
use harness::{Outcome, Run, build};
use setup::Handler::{self, Core, Datadog, Lastgasp, Minidumper};
use trial::{Subject, Trial, figure};

const SMALL: Subject = Subject::Program([5, 0, 0]);
const HANDLERS: [Handler; 4] = [Lastgasp, Minidumper, Datadog, Core];

type Part = fn(&mut Targets);
const PARTS: [(&str, Part); 9] = [
    ("small", small),
    ("beam", beam),
    ("resident", resident),
    ("scale", scale),
    ("rest", at_rest),
    ("healthy", healthy),
    ("notes", notes),
    ("size", size),
    ("build", cold_build),
];

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = asked.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("no part is called {unknown}; the parts are {}", names.join(", "));
        std::process::exit(2);
    }
    setup::build_all();
    println!("Medians, with quartiles in brackets.");
    let mut targets = Targets::default();
    for (name, part) in PARTS {
        if asked.is_empty() || asked.iter().any(|word| word == name) {
            part(&mut targets);
        }
    }
    targets.print();
}

fn crashes(count: usize, subject: Subject) -> Rounds<Trial> {
    Rounds::take(count, &Handler::ALL, |handler| trial::crash(handler, subject))
}

/// Prints the times, and returns lastgasp's share of the fastest peer's time to a stack.
fn print_times(title: &str, trials: &Rounds<Trial>) -> f64 {
    let stack = |handler| trials.figure(handler, |trial| trial.stack);
    let table = Table::start(title, &Handler::ALL);
    let with_handler = |name, cell: &dyn Fn(Handler) -> String| {
        table.row(
            name,
            |handler| if handler == Handler::None { String::new() } else { cell(handler) },
        );
    };
    table.row("Fault to exit, ms", |handler| trials.figure(handler, |trial| trial.exit));
    with_handler("Fault to symbolized stack, ms", &|handler| stack(handler).to_string());
    with_handler("The same, in times lastgasp's", &|handler| {
        format!("{:.1}", stack(handler).median / stack(Lastgasp).median)
    });
    with_handler("With symbol files made beforehand, ms", &|handler| match handler {
        Minidumper => trials.figure(handler, |trial| trial.stack_if_prepared).to_string(),
        _ => String::new(),
    });
    let peers = [Minidumper, Datadog, Core].map(|peer| stack(peer).median);
    stack(Lastgasp).median / peers.into_iter().fold(f64::INFINITY, f64::min)
}

fn small(targets: &mut Targets) {
    let trials = crashes(21, SMALL);
    let share = print_times("Small process", &trials);
    targets.check("Small process: time to a stack, over the fastest peer's", share, 0.5);
}

fn at_rest(targets: &mut Targets) {
    let runs = Rounds::take(5, &Handler::LINKED, rest::footprint);
    let table = Table::start("Small process at rest", &HANDLERS[..3]);
    let resident = |handler| runs.added(handler, |run| run.resident);
    let processes = |handler| runs.added(handler, |run| run.processes);
    table.row("Resident KiB added, helpers included", resident);
    table
        .row("Of that, not clean pages of files", |handler| runs.added(handler, |run| run.private));
    table.row("Processes added", processes);
    targets.check(
        "At rest: resident KiB added to a small process",
        resident(Lastgasp).median,
        1024.0,
    );
    targets.check("At rest: processes added", processes(Lastgasp).median, 0.0);
}

fn beam(targets: &mut Targets) {
    let trials = crashes(9, Subject::Beam);
    print_times("BEAM", &trials);
    let added = trials.added(Lastgasp, |trial| trial.exit);
    targets.check("BEAM: ms added from fault to exit", added.median, 30.0);
}

fn resident(targets: &mut Targets) {
    let table = Table::start("Added to the death of a process, ms", &HANDLERS);
    let (growth, _) =
        print_growth(&table, [("Small", [5, 0, 0]), ("4 GiB resident", [5, 0, 4096])]);
    targets.check("Time added at 4 GiB resident, over that in a small process", growth, 1.2);
}

fn scale(targets: &mut Targets) {
    let table = Table::start("Added to the death of a process, ms", &HANDLERS);
    for step @ [(few, _), (many, _)] in [
        [("50 threads", [50, 0, 0]), ("500 threads", [500, 0, 0])],
        [("100 modules", [5, 100, 0]), ("1,000 modules", [5, 1000, 0])],
    ] {
        let (growth, [before, after]) = print_growth(&table, step);
        targets.check(&format!("{many} over {few}: time added"), growth, 10.0);
        let what = format!("{many} over {few}: peak memory ({after} and {before} KiB)");
        targets.check(&what, after / before, 10.0);
    }
}

/// Crashes two programs in turn and prints the time added to each. Returns lastgasp's ratio and its peaks.
fn print_growth(table: &Table, programs: [(&str, [usize; 3]); 2]) -> (f64, [f64; 2]) {
    let pairs = Rounds::take(9, &Handler::ALL, |handler| {
        programs.map(|(_, sizes)| trial::crash(handler, Subject::Program(sizes)))
    });
    let added = |which: usize, handler| pairs.added(handler, |pair| pair[which].death);
    for (which, (name, _)) in programs.into_iter().enumerate() {
        table.row(name, |handler| added(which, handler));
    }
    let ratio = |handler| added(1, handler).median / added(0, handler).median;
    table.row("Ratio", |handler| format!("{:.1}", ratio(handler)));
    (ratio(Lastgasp), [0, 1].map(|which| pairs.figure(Lastgasp, |pair| pair[which].peak).median))
}

fn healthy(targets: &mut Targets) {
    let runs = Rounds::take(7, &Handler::LINKED, |handler| handler.run_beam("live").finish());
    let of = |handler, name| runs.figure(handler, |outcome: &Outcome| figure(outcome, name));
    let table = Table::start("A healthy BEAM", &Handler::LINKED);
    table.row("Installing the handler, ms", |handler| of(handler, "init"));
    table.row("Resident KiB that the NIF adds", |handler| of(handler, "resident"));
    table.row("An empty NIF call, ns", |handler| of(handler, "call"));
    table.row("Longest pause, ms (lastgasp takes a snapshot)", |handler| of(handler, "pause"));

    let added = |name| of(Lastgasp, name).above(of(Handler::None, name)).median;
    targets.check("`init` in a running BEAM, ms", of(Lastgasp, "init").median, 1.0);
    targets.check("At rest: resident KiB added to a BEAM", added("resident"), 1024.0);
    targets.check("At rest: ns added to a NIF call (zero, within the noise)", added("call"), 1.0);
    targets.check("Pause of a BEAM for `snapshot`, ms", of(Lastgasp, "pause").median, 10.0);
}

fn notes(targets: &mut Targets) {
    let runs: Vec<_> =
        (0..11).map(|_| Run::new(Lastgasp.program()).arg("notes").finish()).collect();
    let of = |name: &str| Figure::of(runs.iter().map(|outcome| figure(outcome, name)));
    let table = Table::start("One call, ns", &[Lastgasp]);
    for name in ["breadcrumb", "annotate"] {
        table.row(&format!("`{name}`"), |_| of(name));
        targets.check(&format!("`{name}`, ns"), of(name).median, 50.0);
        targets.check(
            &format!("`{name}`, allocations"),
            of(&format!("allocations_in_{name}")).median,
            0.0,
        );
    }
}

fn size(targets: &mut Targets) {
    let scratch = harness::tempdir().expect("a directory");
    let stripped_size = |library: PathBuf| {
        let stripped = scratch.path().join("stripped");
        build::succeed(Command::new("strip").arg(library).arg("-o").arg(&stripped));
        stripped.metadata().expect("a file").len() as f64 / 1e6
    };
    let megabytes = |handler: Handler| stripped_size(handler.nif());
    let crates = |handler: Handler| {
        let tree =
            build::succeed(handler.cargo("tree").args(["--edges=normal,build", "--prefix=none"]));
        tree.lines().map(|line| line.trim_end_matches(" (*)")).collect::<BTreeSet<_>>().len() - 1
    };
    let table = Table::start("A Rustler NIF", &Handler::LINKED);
    table.row("Stripped release build, MB", |handler| format!("{:.2}", megabytes(handler)));
    table.row("Crates that it depends on", crates);
    targets.check(
        "MB added to a stripped release NIF",
        megabytes(Lastgasp) - megabytes(Handler::None),
        1.5,
    );
    let [without, with] = [Handler::None, Lastgasp].map(|it| stripped_size(it.build_small_nif()));
    targets.check("The same, with the profile for size", with - without, 1.5);
}

fn cold_build(_: &mut Targets) {
    Table::start("A Rustler NIF", &Handler::LINKED).row(
        "Cold release build, s (one run)",
        |handler| {
            let scratch = harness::tempdir().expect("a directory");
            let mut cargo = handler.cargo("build");
            cargo.args(["--release", "--lib", "--target-dir"]).arg(scratch.path());
            format!(
                "{:.0}",
                trial::timed(cargo.env("CARGO_BUILD_BUILD_DIR", scratch.path())).0 / 1e3
            )
        },
    );
}
