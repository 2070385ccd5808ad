//! The limits at which the kernel kills: the machine's memory, and each cgroup's.

mod cgroup;
mod usage;

use self::cgroup::{Cgroup, LEVELS, Membership};
use super::kernel_files::{Buffer, FixedPath, OpenFile, field, sum};
use super::os::{self, File};
use crate::base::text::Text;
use crate::handler::pressure::Kills;

/// Scope 0 is the machine. The rest are cgroups, innermost first.
pub(crate) const SCOPES: usize = 1 + LEVELS;

/// One limit at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    /// With the swap that may be used.
    pub limit: u64,
    /// What can still be taken before the kill.
    pub headroom: u64,
    /// What all the processes under the limit hold, as against files in memory and the kernel.
    pub anonymous: u64,
    /// A cgroup's [charge](Limits::charged), else zero.
    pub charged: u64,
    /// What the kernel holds for the processes and cannot drop. It is counted for a cgroup only.
    pub kernel: u64,
    /// tmpfs and shared memory.
    pub files: u64,
    /// Pages given back by `MADV_FREE`, which are headroom, in a cgroup. One that was written to
    /// again stays among them until the kernel tries to take it.
    pub lazy: u64,
}

/// The limits over one process.
pub(crate) struct Limits {
    /// Empty, but for tests.
    root: FixedPath,
    process: FixedPath,
    cgroup: Option<Cgroup>,
    meminfo: OpenFile,
    has_swap: bool,
}

impl Limits {
    pub fn of_this_process() -> Self {
        Self::at(FixedPath::new(""), FixedPath::new("/proc/thread-self"))
    }

    pub fn at(root: FixedPath, process: FixedPath) -> Self {
        let mut limits =
            Self { root, process, cgroup: None, meminfo: OpenFile::default(), has_swap: false };
        limits.refresh();
        limits
    }

    /// Notices a changed limit, or a move to another cgroup. Returns whether the process moved.
    pub fn refresh(&mut self) -> bool {
        // With no descriptor free, what we knew is better than nothing.
        let Some(membership) = Membership::of(&self.process) else {
            return false;
        };
        let moved = self.cgroup.as_ref().is_none_or(|cgroup| cgroup.membership != membership);
        if moved {
            self.cgroup = Cgroup::find(&self.root, &self.process, membership);
        }
        let Some(cgroup) = &mut self.cgroup else {
            return false;
        };
        cgroup.refresh(&self.root);
        moved
    }

    /// Reads every limit.
    pub fn survey(&mut self) -> [Option<Reading>; SCOPES] {
        let mut buffer: Buffer = [0; 4096];
        let meminfo = self.meminfo.read(|| self.root.with("/proc/meminfo"), &mut buffer);
        let meminfo = meminfo.unwrap_or_default();
        let (swap, free_swap) = (sum(meminfo, &["SwapTotal"]), sum(meminfo, &["SwapFree"]));
        self.has_swap = swap > 0;
        let mut readings = [None; SCOPES];
        readings[0] = field(meminfo, "MemAvailable").map(|available| Reading {
            limit: sum(meminfo, &["MemTotal", "SwapTotal"]),
            headroom: available.saturating_add(free_swap),
            anonymous: sum(meminfo, &["AnonPages", "SwapTotal"])
                .saturating_sub(free_swap.min(swap)),
            files: sum(meminfo, &["Shmem"]),
            ..Reading::default()
        });
        if let Some(cgroup) = &mut self.cgroup {
            let swap_room = cgroup.swap_room(free_swap);
            for (level, reading) in readings.iter_mut().skip(1).enumerate() {
                *reading = cgroup.read(level, swap_room, field(meminfo, "SReclaimable"));
            }
        }
        readings
    }

    /// As of the last survey. Growth into swap shows in no charge and no resident size.
    pub fn has_swap(&self) -> bool {
        self.has_swap
    }

    /// What is charged to a cgroup, page cache included: far cheaper to learn than a [`Reading`].
    pub fn charged(&mut self, scope: usize) -> Option<u64> {
        self.cgroup.as_mut()?.charged(scope.checked_sub(1)?)
    }

    /// Whether a scope's [`Reading`] can be 2 s old. When a child's counters race with a reader of its
    /// parent's, the kernel stops adding them up until its own periodic flush (seen on Linux 7.3).
    pub fn may_lag(&self, scope: usize) -> bool {
        self.level(scope).is_some_and(|(cgroup, level)| cgroup.is_ancestor(level))
    }

    pub fn notifying_directory(&self, scope: usize) -> Option<FixedPath> {
        self.cgroup.as_ref()?.notifying_directory(scope.checked_sub(1)?)
    }

    /// `None` for the machine.
    pub fn directory(&self, scope: usize) -> Option<FixedPath> {
        self.level(scope).map(|(cgroup, level)| cgroup.directory_of(level))
    }

    /// Of the process's cgroup, and of the machine.
    pub fn kill_counters(&self) -> [Option<Kills>; 2] {
        let cgroup = self.cgroup.as_ref().map(Cgroup::events);
        [cgroup, Some(self.root.with("/proc/vmstat"))].map(|file| kill_counter(&file?))
    }

    /// A scope's name in reports.
    pub fn name(&self, scope: usize) -> Text<1024> {
        let Some((cgroup, level)) = self.level(scope) else {
            return Text::of(b"the machine's memory");
        };
        let mut name = Text::of(b"cgroup ");
        cgroup.name(level).utf8_chunks().for_each(|chunk| name.push(chunk.valid().as_bytes()));
        name
    }

    /// The scope with the least headroom.
    #[inline(never)]
    pub fn nearest(&mut self) -> Option<(usize, Reading)> {
        let readings = self.survey().into_iter().enumerate();
        let readings = readings.filter_map(|(scope, reading)| Some((scope, reading?)));
        readings.min_by_key(|(_, reading)| reading.headroom)
    }

    /// A file that every process under a limit can open.
    pub(super) fn open_shared_file(&self, scope: usize) -> Option<File> {
        let path = match self.level(scope) {
            Some((cgroup, level)) => cgroup.directory_of(level).with("/memory.stat"),
            None => self.root.with("/proc/meminfo"),
        };
        path.open(libc::O_RDONLY)
    }

    fn level(&self, scope: usize) -> Option<(&Cgroup, usize)> {
        self.cgroup.as_ref().zip(scope.checked_sub(1))
    }
}

pub(crate) fn kill_counter(file: &FixedPath) -> Option<Kills> {
    let kills = file.find_line(|line| field(line, "oom_kill"))?;
    let inode = os::status(libc::AT_FDCWD, file.as_c_str()).ok()?.st_ino;
    Some(Kills { file: Text::of(file.as_bytes()), inode, kills })
}

/// Whether the kernel refuses memory that it could not back, touched or not.
pub(crate) fn is_overcommit_strict() -> bool {
    FixedPath::new("/proc/sys/vm/overcommit_memory").number() == Some(2)
}
