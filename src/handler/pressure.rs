//! What the memory watcher tells the reporter.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use super::os;
use crate::base::text::Text;
use crate::base::time::Utc;
use crate::base::{Address, Registers};

/// The most threads that are held at once.
pub(crate) const MOST_HELD: usize = 16;

pub(crate) const GROWTH_SAMPLES: usize = 24;

/// A process that is near a limit.
#[derive(Clone, Copy)]
pub(crate) struct Pressure {
    pub limit_name: Text<300>,
    pub limit: u64,
    pub used: u64,
    /// Bytes, by the report's name for each kind.
    pub resident: [Option<(Text<12>, u64)>; 4],
    /// Oldest first: milliseconds before the report, and bytes.
    pub growth: [Option<(u64, u64)>; GROWTH_SAMPLES],
    /// Bytes of late: the growing thread's page faults, the others', and the growth.
    pub recent_faults: [u64; 3],
    /// The time of the full report that this one replaces, which the holders' growth is counted from.
    pub earlier_report: Option<Utc>,
    /// The threads that are stopped already. The reporter cannot trace these.
    pub held: [Option<HeldThread>; MOST_HELD],
    /// For the raw record: what is known of the growing thread's registers.
    pub registers: Registers,
    pub thread_name: Text<17>,
    pub instance: Text<64>,
    /// Of the process's cgroup, and of the machine.
    pub kill_counters: [Option<Kills>; 2],
    pub share: Share,
    /// What the kernel itself holds under the limit, and what files in memory do.
    pub kernel: u64,
    pub files: u64,
}

/// The kernel's count of the processes that it has killed for memory.
#[derive(Clone, Copy)]
pub(crate) struct Kills {
    pub file: Text<400>,
    pub inode: u64,
    pub kills: u64,
}

/// This process and the others under one limit, in bytes. Growth is over the last stretch towards it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    pub own: u64,
    pub own_grown: u64,
    pub others: u64,
    pub others_grown: u64,
    /// Of the kernel's memory, and of files in memory.
    pub unowned_grown: u64,
    /// How many of the others are in view.
    pub count: usize,
    /// The one that grew most or, where that is not known, the largest.
    pub neighbour: Option<Neighbour>,
    /// The growth is another's, and not this process's.
    pub is_outgrown: bool,
}

impl Share {
    /// Then the others are writing reports too.
    pub fn is_one_of_many(&self) -> bool {
        self.count >= 8 && self.own < self.others / 8
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Neighbour {
    pub id: u32,
    pub name: Text<17>,
    pub bytes: u64,
    pub grown: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct HeldThread {
    pub id: u32,
    pub registers: Registers,
    pub pointer: Address,
}

/// The start of [`BALLAST_SIZE`] bytes that count against the commit limit, or 0.
static BALLAST: AtomicUsize = AtomicUsize::new(0);
const BALLAST_SIZE: usize = 32 << 20;

/// Under strict overcommit a new process needs memory that a dying one may have used up.
pub(crate) fn reserve_commit() {
    if BALLAST.load(SeqCst) == 0 {
        BALLAST.store(os::map_pages(BALLAST_SIZE).unwrap_or(0), SeqCst);
    }
}

/// Hands what [`reserve_commit`] took to the reporter.
pub(super) fn release_commit() {
    if let start @ 1.. = BALLAST.swap(0, SeqCst) {
        // SAFETY: nothing is ever kept there.
        unsafe { os::unmap_pages(start, BALLAST_SIZE) };
    }
}
