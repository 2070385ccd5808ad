//! What a cgroup holds that the kernel cannot take back, from its `memory.stat`.

use crate::handler::kernel_files::{field, sum};

/// In bytes, with the meanings of [`Reading`](super::Reading).
pub(super) struct Usage {
    pub held: u64,
    pub swapped: u64,
    pub anonymous: u64,
    pub kernel: u64,
    pub files: u64,
    pub lazy: u64,
}

impl Usage {
    pub fn of_version_2(stat: &[u8], charged: u64, swapped: u64) -> Option<Self> {
        let (listed, files) = (sum(stat, &["active_file", "inactive_file"]), sum(stat, &["shmem"]));
        let lazy = lazily_freed(listed, field(stat, "file"), files);
        let held = charged.saturating_sub(listed).saturating_sub(sum(stat, &["slab_reclaimable"]));
        let anonymous = field(stat, "anon")?.saturating_sub(lazy);
        let kernel = held.saturating_sub(anonymous).saturating_sub(files);
        Some(Self { held, swapped, anonymous, kernel, files, lazy })
    }

    /// The charge includes cached directory entries, which no line sets apart. So this adds up what
    /// cannot be reclaimed instead of subtracting what can.
    pub fn of_version_1(stat: &[u8], kernel: u64) -> Option<Self> {
        let listed = sum(stat, &["total_active_file", "total_inactive_file"]);
        let files = sum(stat, &["total_shmem"]);
        let lazy = lazily_freed(listed, field(stat, "total_cache"), files);
        let anonymous = field(stat, "total_rss")?.saturating_sub(lazy);
        let kept = sum(stat, &["total_active_anon", "total_inactive_anon", "total_unevictable"]);
        let held = kept.max(anonymous.saturating_add(files)).saturating_add(kernel);
        Some(Self { held, swapped: sum(stat, &["total_swap"]), anonymous, kernel, files, lazy })
    }
}

/// Such pages are on the lists of file pages, though they belong to no file.
fn lazily_freed(listed: u64, cache: Option<u64>, shared: u64) -> u64 {
    cache.map_or(0, |cache| listed.saturating_sub(cache.saturating_sub(shared)))
}

/// The part of a version 1 cgroup's kernel memory that is no cache. No file gives it, so it is the
/// growth that the machine's caches did not share.
#[derive(Default)]
pub(super) struct Pinned {
    bytes: u64,
    /// The cgroup's kernel memory and the machine's caches, when last seen.
    last: Option<(u64, u64)>,
}

impl Pinned {
    pub fn update(&mut self, kernel: u64, caches: u64) -> u64 {
        let (kernel_before, caches_before) =
            self.last.replace((kernel, caches)).unwrap_or((kernel, caches));
        let grown = kernel
            .saturating_sub(kernel_before)
            .saturating_sub(caches.saturating_sub(caches_before));
        let estimate =
            self.bytes.saturating_add(grown).saturating_sub(kernel_before.saturating_sub(kernel));
        self.bytes = estimate.max(kernel.saturating_sub(caches));
        self.bytes
    }
}
