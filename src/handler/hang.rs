//! What the search for hangs shares with the reporter, and with each new thread.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use super::{machine, os};
use crate::base::call::Call;

/// How many calls one report of a hang can name.
pub(crate) const MOST_SUSPECTS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Suspect {
    pub thread: u32,
    pub call: Call,
    /// If not, it is younger, and only waits beside one that is.
    pub is_overdue: bool,
}

/// Whether threads enter themselves in [`THREADS`]. Lean keeps no list of its own that can be found.
pub(crate) static LISTS_THREADS: AtomicBool = AtomicBool::new(false);
/// Each thread's id and thread pointer. The id is 0 in a free entry, and the watcher frees them.
static THREADS: [(AtomicU32, AtomicU64); 1024] =
    [const { (AtomicU32::new(0), AtomicU64::new(0)) }; 1024];
static MOST_USED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn list_this_thread() {
    if !LISTS_THREADS.load(SeqCst) {
        return;
    }
    let own = os::thread_id() as u32;
    let claim = |id: &AtomicU32| id.compare_exchange(0, own, SeqCst, SeqCst).is_ok();
    if let Some((count, (_, pointer))) = (1..).zip(&THREADS).find(|(_, (id, _))| claim(id)) {
        pointer.store(machine::thread_pointer().0, SeqCst);
        MOST_USED.fetch_max(count, SeqCst);
    }
}

pub(crate) fn listed_threads() -> &'static [(AtomicU32, AtomicU64)] {
    THREADS.get(..MOST_USED.load(SeqCst)).unwrap_or_default()
}
