//! What a handler keeps in memory while nothing happens.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::setup::Handler;
use crate::trial;

/// Long enough for a handler's periodic work to have run.
const SETTLED: Duration = Duration::from_millis(2500);

/// Over the process and its helpers, in KiB.
pub struct Footprint {
    /// What is no copy of a file, and so cannot be shared or dropped.
    pub private: f64,
    pub processes: f64,
}

pub fn footprint(handler: Handler) -> Footprint {
    let (mut running, _) = trial::start(handler, handler.run_program([5, 0, 0]));
    std::thread::sleep(SETTLED);
    let sizes = sizes_in_group(running.child.id());
    drop(running.child.stdin.take());
    // Not by `finish` alone, which minds that minidumper stops the process.
    trial::wait_for_exit(running.child.id());
    running.finish();
    Footprint { private: sizes.iter().sum(), processes: sizes.len() as f64 }
}

/// The private size of each process.
fn sizes_in_group(group: u32) -> Vec<f64> {
    let sizes = |dir: PathBuf| {
        let stat = fs::read_to_string(dir.join("stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(2).filter(|id| *id == group.to_string())?;
        let text = fs::read_to_string(dir.join("smaps_rollup")).ok()?;
        text.split_once("\nAnonymous:")?.1.split_whitespace().next()?.parse().ok()
    };
    fs::read_dir("/proc").expect("/proc").flatten().filter_map(|it| sizes(it.path())).collect()
}
