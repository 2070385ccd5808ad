//! Whether the kernel has killed for memory since a report was written.

use crate::report::KillCounter;

/// The nearest of a report's counters that is still there, and whether it has risen.
pub(crate) fn kills_since<'a>(
    instance: Option<&str>,
    counters: &'a [KillCounter],
) -> Option<(&'a KillCounter, bool)> {
    counters.iter().find_map(|counter| Some((counter, has_risen(instance?, counter)?)))
}

/// `None` after a reboot, or in a new cgroup of the same name.
#[cfg(backend = "linux")]
fn has_risen(instance: &str, then: &KillCounter) -> Option<bool> {
    use crate::handler::kernel_files::FixedPath;

    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    instance.strip_prefix(boot.trim())?;
    // The path comes from a file that anyone may have written.
    let is_counter = ["/memory.events", "/memory.oom_control", "/proc/vmstat"]
        .iter()
        .any(|it| then.file.ends_with(it));
    (is_counter && std::fs::metadata(&then.file).ok()?.is_file()).then_some(())?;
    let now = crate::handler::limits::kill_counter(&FixedPath::new(&then.file))?;
    (now.inode == then.inode).then_some(now.kills > then.kills)
}

#[cfg(not(backend = "linux"))]
fn has_risen(_: &str, _: &KillCounter) -> Option<bool> {
    None
}
