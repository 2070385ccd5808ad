//! Writes a report shortly before the kernel's OOM killer strikes, since its signal cannot be caught.
//!
//! One thread does it all, and never allocates.

mod alarm;
mod alert;
mod gauge;
mod grower;
mod history;
mod pace;
mod watcher;

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use self::watcher::Watcher;
use crate::Error;
use crate::handler::incident::PLAN;
use crate::handler::{os, pressure};
use crate::sys::memory;

/// The process that has a watcher. A forked child has none until it calls `init` itself.
static WATCHED: AtomicU32 = AtomicU32::new(0);

/// Starts the watcher, if this copy of lastgasp writes the reports. The thread finds the limits itself.
pub(super) fn start() -> Result<(), Error> {
    let process = os::process_id();
    let Some(plan) = PLAN.get().filter(|_| WATCHED.swap(process, SeqCst) != process) else {
        return Ok(());
    };
    if memory::is_overcommit_strict() {
        pressure::reserve_commit();
    }
    let has_ceiling = plan.settings.memory_limit.is_some();
    if !plan.settings.watch_memory && !has_ceiling {
        return Ok(());
    }
    match memory::spawn_watcher(c"lastgasp-memory", watch) {
        // Crash reports are worth having without it, but a ceiling that was asked for must hold.
        Err(source) if has_ceiling => {
            WATCHED.store(0, SeqCst);
            Err(Error::System { action: "start the thread that enforces the memory limit", source })
        }
        _ => Ok(()),
    }
}

extern "C" fn watch(_: *mut c_void) -> *mut c_void {
    if let Some(plan) = PLAN.get() {
        Watcher::new(&plan.settings).run();
    }
    std::ptr::null_mut()
}
