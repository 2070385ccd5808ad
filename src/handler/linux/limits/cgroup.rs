//! The memory cgroup of a process, and those of its ancestors that have a limit.
//!
//! File names and meanings are from Documentation/admin-guide/cgroup-v2.rst and
//! cgroup-v1/memory.rst, Linux 6.1.

use super::Reading;
use super::usage::{Pinned, Usage};
use crate::handler::kernel_files::{Buffer, FixedPath, OpenFile, field, number, words};

/// How many limited cgroups are followed, from the process's own upwards.
pub(super) const LEVELS: usize = 4;
/// Version 1 writes "no limit" as a number just below 2^63.
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    V1,
    V2,
}

/// What `/proc/<pid>/cgroup` says.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Membership {
    version: Version,
    name: FixedPath,
}

impl Membership {
    /// Where both versions are mounted, version 1 has the controller if it is listed at all.
    pub fn of(process: &FixedPath) -> Option<Self> {
        let mut unified = None;
        let legacy = process.with("/cgroup").find_line(|line| {
            let mut parts = line.splitn(3, |&byte| byte == b':');
            let (controllers, name) = (parts.nth(1)?, parts.next()?);
            let member = |version| Self { version, name: FixedPath::new(without_slash(name)) };
            if controllers.is_empty() {
                unified = Some(member(Version::V2));
            }
            lists_memory(controllers).then(|| member(Version::V1))
        });
        legacy.or(unified)
    }

    /// The cgroup's directory by one line of `mountinfo`, and the length of its mount point.
    fn directory(&self, root: &FixedPath, mount: &[u8]) -> Option<(FixedPath, usize)> {
        let mut fields = words(mount).skip(3);
        let (mounted, mount_point) = (fields.next()?, fields.next()?);
        let mut fields = fields.skip_while(|&field| field != b"-").skip(1);
        let (kind, options) = (fields.next()?, fields.last()?);
        let fits = match self.version {
            Version::V1 => kind == b"cgroup" && lists_memory(options),
            Version::V2 => kind == b"cgroup2",
        };
        // A container often has only its own part of the tree mounted.
        let mounted = fits.then(|| FixedPath::new("").with_unescaped(without_slash(mounted)))?;
        let below = self.name.as_bytes().strip_prefix(mounted.as_bytes())?;
        let inside = matches!(below, [] | [b'/', ..]) && !below.starts_with(b"/../");
        let top = root.with_unescaped(mount_point);
        let directory = top.with(below);
        (inside && directory.is_whole()).then(|| (directory, top.as_bytes().len()))
    }
}

fn without_slash(name: &[u8]) -> &[u8] {
    name.strip_suffix(b"/").unwrap_or(name)
}

fn lists_memory(list: &[u8]) -> bool {
    list.split(|&byte| byte == b',').any(|item| item == b"memory")
}

/// A cgroup and its visible ancestors.
pub(super) struct Cgroup {
    pub membership: Membership,
    directory: FixedPath,
    /// The length of the mount point within `directory`.
    top: usize,
    /// Innermost first.
    levels: [Level; LEVELS],
    /// The kernel kills rather than swaps when swappiness is zero.
    may_swap: bool,
}

/// One cgroup with a limit on memory, swap or both.
#[derive(Default)]
struct Level {
    /// The length of its path within [`Cgroup::directory`], or zero if this level is unused.
    length: usize,
    limit: Option<u64>,
    /// Of swap in version 2; of memory and swap together in version 1.
    swap_limit: Option<u64>,
    usage: OpenFile,
    swap_usage: OpenFile,
    stat: OpenFile,
    kernel_usage: OpenFile,
    pinned: Pinned,
}

impl Cgroup {
    pub fn find(root: &FixedPath, process: &FixedPath, membership: Membership) -> Option<Self> {
        let mounts = process.with("/mountinfo");
        let (directory, top) = mounts.find_line(|line| membership.directory(root, line))?;
        Some(Self { membership, directory, top, levels: Default::default(), may_swap: false })
    }

    #[inline(never)]
    fn file(directory: &FixedPath, length: usize, name: &str) -> FixedPath {
        FixedPath::new(directory.as_bytes().get(..length).unwrap_or_default()).with("/").with(name)
    }

    /// Reads the limits, which an operator may change at any time.
    pub fn refresh(&mut self, root: &FixedPath) {
        let swappiness = match self.membership.version {
            Version::V1 => self.directory.with("/memory.swappiness"),
            Version::V2 => root.with("/proc/sys/vm/swappiness"),
        };
        self.may_swap = swappiness.number() != Some(0);
        let (directory, top) = (self.directory, self.top);
        let path = directory.as_bytes();
        let lengths = (top..=path.len()).rev();
        let mut used = 0usize;
        for length in lengths.filter(|&at| matches!(path.get(at), None | Some(b'/'))) {
            let (limit, swap_limit) = self.limits_at(length);
            if let Some(level) = self.levels.get_mut(used)
                && (limit.is_some() || swap_limit.is_some())
            {
                if level.length != length {
                    *level = Level { length, ..Level::default() };
                }
                (level.limit, level.swap_limit) = (limit, swap_limit);
                used = used.wrapping_add(1);
            }
        }
        self.levels.iter_mut().skip(used).for_each(|level| *level = Level::default());
    }

    fn limits_at(&self, length: usize) -> (Option<u64>, Option<u64>) {
        let file = |name| Self::file(&self.directory, length, name);
        let real = |limit: Option<u64>| limit.filter(|&bytes| bytes < UNLIMITED);
        let is_root = || file("cgroup.sane_behavior").number().is_some();
        let (limit, swap_limit) = match self.membership.version {
            Version::V2 => (file("memory.max").number(), file("memory.swap.max").number()),
            // These two take in the ancestors that a container cannot see.
            Version::V1 if length == self.top && !is_root() => {
                let mut buffer: Buffer = [0; 4096];
                let stat = file("memory.stat").read(&mut buffer).unwrap_or_default();
                (field(stat, "hierarchical_memory_limit"), field(stat, "hierarchical_memsw_limit"))
            }
            Version::V1 => (
                file("memory.limit_in_bytes").number(),
                file("memory.memsw.limit_in_bytes").number(),
            ),
        };
        (real(limit), real(swap_limit))
    }

    /// What is charged to a level, page cache included. This is one quick read.
    pub fn charged(&mut self, index: usize) -> Option<u64> {
        let level = self.levels.get_mut(index).filter(|level| level.limit.is_some())?;
        let name = match self.membership.version {
            Version::V1 => "memory.usage_in_bytes",
            Version::V2 => "memory.current",
        };
        number(level.usage.read(|| Self::file(&self.directory, level.length, name), &mut [0; 32])?)
    }

    /// How much more this cgroup may put into swap, of the machine's `free` bytes.
    pub fn swap_room(&mut self, free: u64) -> u64 {
        let mut room = if self.may_swap { free } else { 0 };
        for level in &mut self.levels {
            if let (Version::V2, Some(limit), 1..) =
                (self.membership.version, level.swap_limit, room)
            {
                let path = || Self::file(&self.directory, level.length, "memory.swap.current");
                let used = level.swap_usage.read(path, &mut [0; 32]).and_then(number);
                room = room.min(limit.saturating_sub(used.unwrap_or(0)));
            }
        }
        room
    }

    /// How near a level is to a kill. What the kernel can reclaim is not counted as used.
    /// `caches` is the machine's reclaimable kernel memory.
    pub fn read(&mut self, index: usize, swap_room: u64, caches: Option<u64>) -> Option<Reading> {
        let charged = self.charged(index)?;
        let level = self.levels.get_mut(index)?;
        let limit = level.limit?;
        let file = |name| Self::file(&self.directory, level.length, name);
        let mut buffer: Buffer = [0; 4096];
        let stat = level.stat.read(|| file("memory.stat"), &mut buffer)?;
        let figure = |open: &mut OpenFile, name| number(open.read(|| file(name), &mut [0; 32])?);
        let (usage, swap_limit) = match self.membership.version {
            Version::V2 => {
                let swapped = figure(&mut level.swap_usage, "memory.swap.current").unwrap_or(0);
                (Usage::of_version_2(stat, charged, swapped)?, None)
            }
            Version::V1 => {
                let kernel = figure(&mut level.kernel_usage, "memory.kmem.usage_in_bytes");
                let pinned =
                    kernel.zip(caches).map_or(0, |(all, caches)| level.pinned.update(all, caches));
                (Usage::of_version_1(stat, pinned)?, level.swap_limit)
            }
        };
        let Usage { held, swapped, anonymous, kernel, files, lazy } = usage;
        let limit = limit.saturating_add(swapped).saturating_add(swap_room);
        let limit = limit.min(swap_limit.unwrap_or(u64::MAX));
        let headroom = limit.saturating_sub(held).saturating_sub(swapped);
        let anonymous = anonymous.saturating_add(swapped);
        Some(Reading { limit, headroom, anonymous, charged, kernel, files, lazy })
    }

    /// The file that counts kills in this cgroup, or in the nearest above it that has a limit.
    pub fn events(&self) -> FixedPath {
        match self.membership.version {
            Version::V1 => self.directory.with("/memory.oom_control"),
            Version::V2 => self.directory_of(0).with("/memory.events"),
        }
    }

    /// A level's name as `/proc/<pid>/cgroup` would give it.
    pub fn name(&self, index: usize) -> &[u8] {
        let name = self.membership.name.as_bytes();
        let below = self.directory.as_bytes().len().saturating_sub(self.length_of(index));
        name.get(..name.len().saturating_sub(below)).filter(|name| !name.is_empty()).unwrap_or(b"/")
    }

    pub fn is_ancestor(&self, index: usize) -> bool {
        self.length_of(index) < self.directory.as_bytes().len()
    }

    pub fn directory_of(&self, index: usize) -> FixedPath {
        FixedPath::new(self.directory.as_bytes().get(..self.length_of(index)).unwrap_or_default())
    }

    /// A level's directory, if the kernel can tell us when its charge passes a threshold.
    pub fn notifying_directory(&self, index: usize) -> Option<FixedPath> {
        (self.membership.version == Version::V1).then(|| self.directory_of(index))
    }

    fn length_of(&self, index: usize) -> usize {
        self.levels.get(index).map_or(0, |level| level.length)
    }
}
