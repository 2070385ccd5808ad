//! What the memory watcher tells the reporter, and the taking back of a report that proved needless.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::incident::PLAN;
use super::text::Text;
use super::time::Utc;
use super::{directory, os, stage0};
use crate::process::{Address, Registers};

/// The reporter takes 2 to 10 MiB. With less headroom than this, only the raw record is written.
pub(crate) const ROOM_FOR_REPORTER: u64 = 12 << 20;

/// The most threads that are held at once.
pub(crate) const SEATS: usize = 64;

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
    /// What the process and the reporter together can still take.
    pub headroom: u64,
    /// Each thread that waits in our signal handler, and its signal context. Unused entries are 0.
    pub held: [(u32, Address); SEATS],
    /// For the raw record: as many of the growing thread's registers as can be had without ptrace.
    pub registers: Registers,
    pub thread_name: Text<17>,
    pub instance: Text<64>,
}

/// The time of the report that stands, or 0. With the process's id it names the report, so a forked
/// child never finds its parent's.
static STANDING: AtomicU64 = AtomicU64::new(0);
/// The process whose watcher is writing a report, and the one that has begun to exit.
static WRITING: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicU32 = AtomicU32::new(0);
/// The start of [`BALLAST_SIZE`] bytes that count against the commit limit, or 0.
static BALLAST: AtomicUsize = AtomicUsize::new(0);
const BALLAST_SIZE: usize = 32 << 20;

/// Runs `write`, unless the process is exiting. The report whose time it returns replaces the last.
pub(crate) fn replace(write: impl FnOnce() -> Option<Utc>) {
    WRITING.store(os::process_id(), SeqCst);
    if EXITING.load(SeqCst) != os::process_id()
        && let Some(time) = write()
    {
        withdraw();
        STANDING.store(time.0, SeqCst);
    }
    WRITING.store(0, SeqCst);
}

/// Deletes the standing report, if there is one.
pub(crate) fn withdraw() {
    if let (time @ 1.., Some(plan)) = (STANDING.swap(0, SeqCst), PLAN.get()) {
        directory::withdraw(plan, &Utc(time).report_id(os::process_id()));
    }
}

/// The process is ending by itself, so the kill that a report foretold will not come.
pub(crate) fn withdraw_at_exit() {
    let process = os::process_id();
    EXITING.store(process, SeqCst);
    if let Some(plan) = PLAN.get() {
        stage0::wait_for(plan, || WRITING.load(SeqCst) != process);
    }
    withdraw();
}

/// Under strict overcommit a new process needs memory that a dying one may have used up.
pub(crate) fn reserve_commit() {
    if BALLAST.load(SeqCst) == 0 {
        BALLAST.store(os::map_pages(BALLAST_SIZE).unwrap_or(0), SeqCst);
    }
}

/// Hands what [`reserve_commit`] took to the reporter.
pub(super) fn release_commit() {
    if let start @ 1.. = BALLAST.swap(0, SeqCst) {
        os::unmap_pages(start, BALLAST_SIZE);
    }
}
