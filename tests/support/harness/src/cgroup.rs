//! A child cgroup with a memory limit, so that no test can exhaust the machine.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::{Run, hosts};

/// Removed when dropped, once its processes have ended.
pub struct Cgroup {
    dir: PathBuf,
    unified: bool,
}

impl Cgroup {
    /// A cgroup of `mib` MiB and no swap, below our own. Skips the test where none can be made.
    ///
    /// Version 2 gives no limits to the children of a cgroup that has processes, so there
    /// `LASTGASP_TEST_CGROUP` must name a delegated directory that has none.
    pub fn new(mib: u64) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = own.lines().find_map(|line| line.split_once(":memory:"));
        let own = own.map(|(_, name)| format!("/sys/fs/cgroup/memory{name}").into());
        let parent = std::env::var_os("LASTGASP_TEST_CGROUP").or(own);
        let made = parent.and_then(|parent| Self::below(Path::new(&parent)));
        let limited = made.filter(|cgroup| cgroup.limit(mib, 0).is_some());
        limited.or_else(|| hosts::skip("cannot make a memory cgroup; see LASTGASP_TEST_CGROUP"))
    }

    /// A cgroup inside this one, with no limit of its own.
    pub fn child(&self) -> Self {
        Self::below(&self.dir).expect("a nested cgroup")
    }

    fn below(parent: &Path) -> Option<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let dir = parent.join(format!("lastgasp-{}-{number}", std::process::id()));
        fs::create_dir(&dir).ok()?;
        Some(Self { unified: dir.join("cgroup.controllers").exists(), dir })
    }

    /// Sets the limits on memory and on swap, in MiB.
    pub fn limit(&self, memory: u64, swap: u64) -> Option<()> {
        let set = |file, mib: u64| fs::write(self.dir.join(file), (mib << 20).to_string()).ok();
        let files = match self.unified {
            true => [("memory.max", memory), ("memory.swap.max", swap)],
            false => {
                [("memory.limit_in_bytes", memory), ("memory.memsw.limit_in_bytes", memory + swap)]
            }
        };
        set(files[0].0, files[0].1)?;
        // A kernel that keeps no account of swap has no such file.
        set(files[1].0, files[1].1);
        Some(())
    }

    /// The last part of its path.
    pub fn name(&self) -> &str {
        self.dir.file_name().and_then(|name| name.to_str()).expect("a name of our making")
    }

    /// How many processes the kernel has killed in it.
    pub fn kills(&self) -> u64 {
        let file = if self.unified { "memory.events" } else { "memory.oom_control" };
        let text = fs::read_to_string(self.dir.join(file)).expect("the cgroup's events");
        let count = text.lines().find_map(|line| line.strip_prefix("oom_kill "));
        count.and_then(|count| count.parse().ok()).expect("a count of kills")
    }

    /// Makes `run` start inside this cgroup.
    pub fn confine(&self, mut run: Run) -> Run {
        let members = File::create(self.dir.join("cgroup.procs")).expect("the list of members");
        // SAFETY: the closure makes one system call.
        unsafe { run.command.pre_exec(move || (&members).write_all(b"0")) };
        run
    }

    /// Waits for every process in it to end, such as a reporter that outlived its subject.
    pub fn wait_until_empty(&self) {
        let started = Instant::now();
        while fs::read(self.dir.join("cgroup.procs")).is_ok_and(|members| !members.is_empty())
            && started.elapsed() < Duration::from_secs(15)
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.wait_until_empty();
        fs::remove_dir(&self.dir).ok();
    }
}
