//! Reports of a death that may not come. Each is deleted if the process turns out to live.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::incident::PLAN;
use super::notes::NOTES;
use super::{directory, os, owner, turn};
use crate::base::time::Utc;

/// Written ahead of the OOM killer.
pub(crate) static PRESSURE: Provisional = Provisional::new();
/// Of a fault whose handler has not returned.
pub(crate) static STUCK_HANDLER: Provisional = Provisional::new();

/// The process whose watcher is writing a report.
static WRITING: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Provisional {
    /// The time of the report that stands, or 0. With the process's id it names the report.
    time: AtomicU64,
    /// Whether the reporter wrote it.
    is_full: AtomicBool,
}

impl Provisional {
    const fn new() -> Self {
        Self { time: AtomicU64::new(0), is_full: AtomicBool::new(false) }
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(SeqCst)
    }

    pub(super) fn set_full(&self) {
        self.is_full.store(true, SeqCst);
    }

    /// Runs `write`, unless the process is exiting. The report whose time it returns replaces the last.
    pub fn replace(&self, write: impl FnOnce() -> Option<Utc>) {
        WRITING.store(os::process_id(), SeqCst);
        if !is_exiting()
            && let Some(time) = write()
        {
            let earlier = self.time.swap(time.0, SeqCst);
            if earlier != time.0 {
                delete(earlier);
            }
        }
        WRITING.store(0, SeqCst);
    }

    pub fn stands(&self) -> bool {
        self.time.load(SeqCst) != 0
    }

    /// Gives the name of a report that stands to the final one, so that its path still leads there.
    pub fn hand_over(&self) -> Option<Utc> {
        owner::is_this_process().then(|| Utc(self.time.swap(0, SeqCst))).filter(|time| time.0 != 0)
    }

    /// Deletes the report, if there is one.
    pub fn withdraw(&self) {
        if self.stands() && owner::is_this_process() {
            self.is_full.store(false, SeqCst);
            delete(self.time.swap(0, SeqCst));
        }
    }
}

fn delete(time: u64) {
    if let Some(plan) = PLAN.get().filter(|_| time != 0) {
        directory::withdraw(plan, &Utc(time).report_id(os::process_id()));
    }
}

/// In a forked child, whose parent's reports these are.
pub(super) fn forget() {
    for report in [&PRESSURE, &STUCK_HANDLER] {
        report.time.store(0, SeqCst);
        report.is_full.store(false, SeqCst);
    }
}

pub(super) fn withdraw_all() {
    PRESSURE.withdraw();
    STUCK_HANDLER.withdraw();
}

/// The process is ending by itself, so what a report foretold will not come.
pub(super) fn withdraw_at_exit() {
    let process = os::process_id();
    NOTES.header.exiting.store(process.into(), SeqCst);
    if let Some(plan) = PLAN.get() {
        turn::wait_for(turn::longest_report(plan), || WRITING.load(SeqCst) != process);
    }
    withdraw_all();
}

pub(crate) fn is_exiting() -> bool {
    NOTES.header.exiting.load(SeqCst) == u64::from(os::process_id())
}
