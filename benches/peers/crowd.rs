//! A crash into a directory that holds many reports already.

use std::fs;
use std::path::Path;

use crate::figures::{Figure, Table, Targets};
use crate::setup::Handler::Lastgasp;
use crate::trial;

const REPORTS: usize = 5000;
/// Enough crashes for lastgasp to have read every report, a few at a time.
const SETTLING: usize = 100;

pub fn measure(targets: &mut Targets) {
    let scratch = harness::tempdir().expect("a directory");
    let [empty, over, full] = ["empty", "over", "full"].map(|name| scratch.path().join(name));
    crash_into(&empty, &[]);
    let sample = fs::read_dir(&empty).expect("a directory").flatten().next().expect("a report");
    [&over, &full].into_iter().for_each(|dir| fill(dir, &sample.path()));
    let count = REPORTS.to_string();
    let raised = [("LASTGASP_MAX_REPORTS", &*count), ("LASTGASP_MAX_TOTAL_SIZE", "4G")];
    (0..SETTLING).for_each(|_| _ = crash_into(&full, &raised));

    let round = |_| {
        fs::remove_dir_all(&empty).expect("a directory");
        fs::create_dir(&empty).expect("a directory");
        [crash_into(&empty, &[]), crash_into(&over, &[]), crash_into(&full, &raised)]
    };
    let rounds: Vec<_> = (0..21).map(round).collect();
    let [empty, over, full] = [0, 1, 2].map(|which| Figure::of(rounds.iter().map(|it| it[which])));
    let table = Table::start("Fault to exit, ms", &[Lastgasp]);
    table.row("An empty directory", |_| empty);
    table.row("5,000 reports, far over the default limits", |_| over);
    table.row("5,000 reports, at limits raised to hold them", |_| full);
    let ratio = over.median.max(full.median) / empty.median;
    targets.check(
        "A crash into a directory of 5,000 reports, over one into an empty one",
        ratio,
        2.0,
    );
}

/// The milliseconds from the fault to the exit.
fn crash_into(dir: &Path, settings: &[(&str, &str)]) -> f64 {
    let run = Lastgasp.run_program([5, 0, 0]).env("LASTGASP_DIR", dir);
    let run = settings.iter().fold(run, |run, (name, value)| run.env(name, value));
    trial::follow(Lastgasp, run, &Lastgasp.program()).exit
}

/// With copies of one real report, as a crash loop leaves.
fn fill(dir: &Path, sample: &Path) {
    for number in 0..REPORTS {
        let report = dir.join(format!("20200101T000000.{number:06}Z-1"));
        fs::create_dir_all(&report).expect("a directory");
        for name in ["crash.dmp", "summary.txt", "report.json"] {
            fs::copy(sample.join(name), report.join(name)).expect("a copy");
        }
    }
    // Old reports are on the disk, and are slower to delete from there.
    harness::build::succeed(std::process::Command::new("sync").arg("--file-system").arg(dir));
}
