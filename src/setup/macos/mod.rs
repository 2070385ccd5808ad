//! macOS 12 and later. It has been compiled and linked, and never run: see docs/platforms.md.

mod running_threads;

use std::ffi::CStr;
use std::io;

pub(crate) use running_threads::{prepare_signal_stacks, serve_running_threads};

/// Whether this process may make files in a directory.
pub(crate) fn check_writable(dir: &CStr) -> io::Result<()> {
    let rights = libc::W_OK | libc::X_OK;
    // SAFETY: the path is a C string.
    match unsafe { libc::faccessat(libc::AT_FDCWD, dir.as_ptr(), rights, libc::AT_EACCESS) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether the program was started with another user's or group's rights.
pub(crate) fn is_setuid() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::issetugid() != 0 }
}

/// Has `hook` run in the child of each `fork`.
pub(crate) fn after_fork(hook: extern "C" fn()) {
    // SAFETY: our library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(hook)) };
}
