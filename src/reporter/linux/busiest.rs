//! Which thread a snapshot from outside is most likely about.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::Target;
use super::threads::thread_name;
use crate::handler::kernel_files::{number, stat_field};

const WATCHED_FOR: Duration = Duration::from_millis(20);

/// Of the host's threads, the running one that works hardest; if none runs, the one that has worked most.
pub(crate) fn busiest_thread(target: &Target) -> Option<u64> {
    let mut threads = target.tasks.as_ref()?.list();
    threads.retain(|(_, dir)| !thread_name(dir).is_some_and(|name| name.starts_with("lastgasp-")));
    let before: Vec<_> = threads.iter().map(|(_, dir)| activity(dir).1).collect();
    std::thread::sleep(WATCHED_FOR);
    let rank = |((_, dir), before): &((u64, std::path::PathBuf), u64)| {
        let (is_running, total) = activity(dir);
        (is_running.then(|| total.saturating_sub(*before)), total)
    };
    threads.into_iter().zip(before).max_by_key(rank).map(|((id, _), _)| id)
}

/// Whether it is running, and its processor time: in nanoseconds, or in ticks where the kernel keeps none.
fn activity(dir: &Path) -> (bool, u64) {
    let [stat, exact] =
        ["stat", "schedstat"].map(|name| fs::read(dir.join(name)).unwrap_or_default());
    let ticks =
        [14, 15].into_iter().filter_map(|field| stat_field(&stat, field)?.parse::<u64>().ok());
    (stat_field(&stat, 3) == Some("R"), number(&exact).unwrap_or_else(|| ticks.sum()))
}
