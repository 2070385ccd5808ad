//! What `init` asks of Linux.

mod running_threads;

pub(crate) use running_threads::serve_running_threads;

use crate::handler::{os, signal_stacks};

/// Whether the program was started with another user's or group's rights. File capabilities do not count.
pub(crate) fn is_setuid() -> bool {
    let differ = |real, effective| os::auxiliary(real) != os::auxiliary(effective);
    differ(libc::AT_UID, libc::AT_EUID) || differ(libc::AT_GID, libc::AT_EGID)
}

/// Whether this process may make files in a directory.
pub(crate) fn check_writable(dir: &std::ffi::CStr) -> std::io::Result<()> {
    // SAFETY: the path is a C string.
    match unsafe { libc::eaccess(dir.as_ptr(), libc::W_OK | libc::X_OK) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Gives the calling thread an alternate stack. The stand-in for `pthread_create` serves later ones.
pub(crate) fn prepare_signal_stacks() {
    /// Linux 5.14, include/uapi/linux/auxvec.h.
    const AT_MINSIGSTKSZ: libc::c_ulong = 51;
    signal_stacks::prepare((os::auxiliary(AT_MINSIGSTKSZ).0 as usize).max(libc::SIGSTKSZ));
}

/// Has `hook` run in the child of each `fork`, even after our library is unloaded.
pub(crate) fn after_fork(hook: extern "C" fn()) {
    #[cfg(target_env = "gnu")]
    unsafe extern "C" {
        fn __register_atfork(
            before: usize,
            parent: usize,
            child: extern "C" fn(),
            library: usize,
        ) -> i32;
    }
    // SAFETY: our code stays in memory for good.
    unsafe {
        #[cfg(target_env = "gnu")]
        __register_atfork(0, 0, hook, 0);
        #[cfg(not(target_env = "gnu"))]
        libc::pthread_atfork(None, None, Some(hook));
    }
}
