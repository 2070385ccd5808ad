//! Which thread a snapshot from outside is most likely about.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::proc_files::{other_threads, stat_field, thread_name};

const WATCHED_FOR: Duration = Duration::from_millis(20);

/// Of the host's threads, the running one that works hardest; if none runs, the one that has worked most.
pub(crate) fn busiest_thread() -> Option<u64> {
    let dir = |id: u64| PathBuf::from(format!("/proc/self/task/{id}"));
    let mut threads = other_threads();
    threads.retain(|&id| !thread_name(&dir(id)).is_some_and(|name| name.starts_with("lastgasp-")));
    let before: Vec<_> = threads.iter().map(|&id| cpu_time(id)).collect();
    std::thread::sleep(WATCHED_FOR);
    let activity = |&(id, before): &(u64, Duration)| {
        let stat = fs::read(dir(id).join("stat")).unwrap_or_default();
        let (is_running, total) = (stat_field(&stat, 3) == Some("R"), cpu_time(id));
        (is_running.then(|| total.saturating_sub(before)), total)
    };
    threads.into_iter().zip(before).max_by_key(activity).map(|(id, _)| id)
}

fn cpu_time(thread: u64) -> Duration {
    // `MAKE_THREAD_CPUCLOCK(thread, CPUCLOCK_SCHED)`: Linux 6.1, include/linux/posix-timers.h.
    let clock = !(thread as i32) << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call, which leaves it zero if the thread has ended.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
