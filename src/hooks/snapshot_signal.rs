//! A snapshot on request from outside: `kill -USR1 PID`.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

use super::live::{self, Request};
use crate::handler::{doorbell, os};
use crate::report::Kind;
use crate::sys::memory::spawn_watcher;
use crate::sys::{busiest_thread, loaded};

/// `chosen` is the setting: a signal, 0 for none, or `None` for the host's default.
pub(super) fn install(chosen: Option<i32>) -> std::io::Result<()> {
    let Some(signal) = chosen.or_else(default_signal).filter(|&signal| signal != 0) else {
        return Ok(());
    };
    spawn_watcher(c"lastgasp-signal", serve)?;
    doorbell::LISTENER.store(os::process_id(), SeqCst);
    // SAFETY: zeros are a valid action, and the handler is safe in any thread at any time.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = doorbell::ring as *const () as usize;
        action.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
    Ok(())
}

/// `lean` has no use for SIGUSR1, which would only kill it. The BEAM and most programs may have one.
fn default_signal() -> Option<i32> {
    loaded::exported(c"lean_main")?;
    // SAFETY: zeros are a valid action, and it outlives the call.
    let handler = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGUSR1, std::ptr::null(), &mut current);
        current.sa_sigaction
    };
    (handler == libc::SIG_DFL).then_some(libc::SIGUSR1)
}

extern "C" fn serve(_: *mut c_void) -> *mut c_void {
    let message = b"a signal asked for this; the marked thread is the busiest";
    loop {
        doorbell::wait();
        let thread = busiest_thread();
        if let Err(reason) =
            live::report(&Request { kind: Kind::Snapshot, message, thread, announce: true })
        {
            os::announce(
                libc::STDERR_FILENO,
                format!("lastgasp: no snapshot: {reason}\n").as_bytes(),
            );
        }
    }
}
