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
