//! The process whose handlers and reports these are.
//!
//! A child of `vfork` shares our memory but not the handlers, so it must change nothing here.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use super::{offers, os, provisional, turn};

static OWNER: AtomicU32 = AtomicU32::new(0);

/// At `init`, and in the child of a `fork`, where whatever another thread had begun is void.
pub(crate) extern "C" fn claim() {
    OWNER.store(os::process_id(), SeqCst);
    turn::forget();
    offers::forget();
    provisional::forget();
}

#[inline(never)]
pub(crate) fn is_this_process() -> bool {
    OWNER.load(SeqCst) == os::process_id()
}
