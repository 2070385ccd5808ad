//! lastgasp against its peers, on the same crashing programs in one run. See docs/benchmarks.md.
//!
//! `cargo bench --bench peers -- [PART...]`

mod crowd;
mod figures;
mod rest;
mod setup;
mod trial;

use std::collections::BTreeSet;
use std::process::Command;

use figures::{Figure, Rounds, Table, Targets};
use harness::{Outcome, Run, build};
use setup::Handler::{self, Core, Datadog, Lastgasp, Minidumper};
use trial::{Subject, Trial, figure};

const SMALL: Subject = Subject::Program([5, 0, 0]);
const HANDLERS: [Handler; 4] = [Lastgasp, Minidumper, Datadog, Core];

type Part = fn(&mut Targets);
const PARTS: [(&str, Part); 10] = [
    ("small", small),
    ("beam", beam),
    ("resident", resident),
    ("scale", scale),
    ("crowd", crowd::measure),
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

/// No target depends on the two slow peers, so they get fewer turns.
fn turns(usual: usize, slow: usize) -> impl Fn(Handler) -> usize {
    move |handler| if matches!(handler, Datadog | Core) { slow } else { usual }
}

/// Crashes the subject under each handler, and prints the times.
fn crashes(title: &str, subject: Subject) -> Rounds<Trial> {
    let crash = |handler| trial::crash(handler, subject);
    let trials = Rounds::take_each(turns(15, 3), &Handler::ALL, crash);
    let table = Table::start(title, &Handler::ALL);
    table.row("Fault to exit, ms", |handler| trials.figure(handler, |trial| trial.exit));
    table.row("Fault to symbolized stack, ms", |handler| match handler {
        Handler::None => String::new(),
        _ => trials.figure(handler, |trial| trial.stack).to_string(),
    });
    table.row("With symbol files made beforehand, ms", |handler| match handler {
        Minidumper => trials.figure(handler, |trial| trial.stack_if_prepared).to_string(),
        _ => String::new(),
    });
    trials
}

fn over_minidumper(figure: impl Fn(Handler) -> Figure) -> f64 {
    figure(Lastgasp).median / figure(Minidumper).median
}

fn small(targets: &mut Targets) {
    let trials = crashes("Small process", SMALL);
    let ratio = over_minidumper(|handler| trials.figure(handler, |trial| trial.exit));
    targets.check("Small process, fault to exit, over minidumper's", ratio, 3.0);
}

fn beam(targets: &mut Targets) {
    let trials = crashes("BEAM", Subject::Beam);
    let ratio = |time: fn(&Trial) -> f64| over_minidumper(|handler| trials.figure(handler, time));
    targets.check("BEAM, fault to exit, over minidumper's", ratio(|trial| trial.exit), 1.5);
    targets.check(
        "BEAM, to a symbolized stack, over minidumper's with symbol files made beforehand",
        ratio(|trial| trial.stack_if_prepared),
        0.4,
    );
}

fn resident(_: &mut Targets) {
    let table = Table::start("Added to the death of a process, ms", &HANDLERS);
    print_added(&table, "Small", [5, 0, 0], turns(5, 3));
    print_added(&table, "4 GiB resident", [5, 0, 4096], turns(3, 1));
}

fn scale(targets: &mut Targets) {
    let table = Table::start("Added to the death of a process, ms", &HANDLERS);
    print_added(&table, "50 threads", [50, 0, 0], turns(5, 1));
    let ratio = print_added(&table, "500 threads", [500, 0, 0], turns(11, 1));
    targets.check("Time added with 500 threads, over minidumper's", ratio, 1.25);
    print_added(&table, "100 modules", [5, 100, 0], turns(5, 1));
    print_added(&table, "1,000 modules", [5, 1000, 0], turns(5, 1));
}

/// Prints the time that each handler adds to a program of these sizes, and returns ours over minidumper's.
fn print_added(
    table: &Table,
    name: &str,
    sizes: [usize; 3],
    turns: impl Fn(Handler) -> usize,
) -> f64 {
    let crash = |handler| trial::crash(handler, Subject::Program(sizes));
    let trials = Rounds::take_each(turns, &Handler::ALL, crash);
    let added = |handler| trials.added(handler, |trial| trial.death);
    let peak = trials.figure(Lastgasp, |trial| trial.peak).median / 1024.0;
    table.row(&format!("{name} (lastgasp's peak: {peak:.0} MiB)"), added);
    over_minidumper(added)
}

fn at_rest(_: &mut Targets) {
    let runs = Rounds::take(3, &Handler::LINKED, rest::footprint);
    let table = Table::start("Small process at rest", &HANDLERS[..3]);
    table.row("Private KiB added, helpers included", |it| runs.added(it, |run| run.private));
    table.row("Processes added", |it| runs.added(it, |run| run.processes));
}

fn healthy(targets: &mut Targets) {
    let take = |count, function| {
        Rounds::take(count, &Handler::LINKED, |handler| handler.run_beam(function).finish())
    };
    let (starts, lives) = (take(21, "start"), take(5, "live"));
    let init = |handler| starts.figure(handler, |outcome: &Outcome| figure(outcome, "init"));
    let of = |handler, name| lives.figure(handler, |outcome: &Outcome| figure(outcome, name));
    let table = Table::start("A healthy BEAM", &Handler::LINKED);
    table.row("Installing the handler, ms", init);
    // A new BEAM is still giving memory back, so only the difference means anything.
    let dirty = |handler| of(handler, "dirty").above(of(Handler::None, "dirty"));
    table.row("Private dirty KiB added", dirty);
    table.row("An empty NIF call, ns", |handler| of(handler, "call"));
    table.row("Longest pause, ms (lastgasp takes a snapshot)", |handler| of(handler, "pause"));

    targets.check("`init` in a running BEAM, over minidumper's", over_minidumper(init), 1.0);
    targets.check("Private dirty KiB at rest, in a BEAM", dirty(Lastgasp).median, 256.0);
}

fn notes(_: &mut Targets) {
    let runs: Vec<_> =
        (0..11).map(|_| Run::new(Lastgasp.program()).arg("notes").finish()).collect();
    let of = |name: &str| Figure::of(runs.iter().map(|outcome| figure(outcome, name)));
    let table = Table::start("One call", &[Lastgasp]);
    for name in ["breadcrumb", "annotate"] {
        table.row(&format!("`{name}`, ns"), |_| of(name));
        table.row(&format!("`{name}`, allocations"), |_| of(&format!("allocations_in_{name}")));
    }
}

fn size(targets: &mut Targets) {
    let scratch = harness::tempdir().expect("a directory");
    let megabytes = |handler: Handler| {
        let stripped = scratch.path().join("stripped");
        build::succeed(Command::new("strip").arg(handler.nif()).arg("-o").arg(&stripped));
        stripped.metadata().expect("a file").len() as f64 / 1e6
    };
    let crates = |handler: Handler| {
        let tree =
            build::succeed(handler.cargo("tree").args(["--edges=normal,build", "--prefix=none"]));
        tree.lines().map(|line| line.trim_end_matches(" (*)")).collect::<BTreeSet<_>>().len() - 1
    };
    let table = Table::start("A Rustler NIF", &Handler::LINKED);
    table.row("Stripped release build, MB", |handler| format!("{:.2}", megabytes(handler)));
    table.row("Crates that it depends on", crates);
    let added = megabytes(Lastgasp) - megabytes(Handler::None);
    targets.check("MB added to a stripped release NIF", added, 1.2);
}

/// libdd-crashtracker is left out: it alone would take as long as all the rest.
fn cold_build(targets: &mut Targets) {
    let handlers = [Handler::None, Lastgasp, Minidumper];
    let builds = Rounds::take(1, &handlers, |handler| {
        let scratch = harness::tempdir().expect("a directory");
        let mut cargo = handler.cargo("build");
        cargo.args(["--release", "--lib", "--target-dir"]).arg(scratch.path());
        trial::timed(cargo.env("CARGO_BUILD_BUILD_DIR", scratch.path())).0 / 1e3
    });
    let seconds = |handler| builds.figure(handler, |&seconds| seconds);
    Table::start("A Rustler NIF", &handlers).row("Cold release build, s (one run)", seconds);
    targets.check("Cold release build of a NIF, over minidumper's", over_minidumper(seconds), 1.25);
}
