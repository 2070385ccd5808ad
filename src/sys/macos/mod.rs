//! macOS 12 and later. It has been compiled and linked, and never run: see docs/platforms.md.

mod alt_stacks;
pub(crate) mod interpose;
pub(crate) mod loaded;
pub(crate) mod reporter;
mod target;

use std::ffi::CStr;
use std::io;

pub(crate) use alt_stacks::{prepare_signal_stacks, serve_running_threads};
pub(crate) use target::{Stopped, Target};

/// Whether this process may make files in a directory.
pub(crate) fn check_writable(dir: &CStr) -> io::Result<()> {
    let rights = libc::W_OK | libc::X_OK;
    // SAFETY: the path is a C string.
    match unsafe { libc::faccessat(libc::AT_FDCWD, dir.as_ptr(), rights, libc::AT_EACCESS) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Tells a running process from any other that had or will have its id.
pub(crate) fn process_instance(pid: u32) -> Option<String> {
    let info = process_info(pid).filter(|info| info.pbi_status != libc::SZOMB)?;
    Some(format!("{}.{:06}", info.pbi_start_tvsec, info.pbi_start_tvusec))
}

fn process_info(pid: u32) -> Option<libc::proc_bsdinfo> {
    let size = size_of::<libc::proc_bsdinfo>() as i32;
    // SAFETY: the struct is integers only, and is as long as stated.
    unsafe {
        let mut info: libc::proc_bsdinfo = std::mem::zeroed();
        let place = (&raw mut info).cast();
        (libc::proc_pidinfo(pid as i32, libc::PROC_PIDTBSDINFO, 0, place, size) == size)
            .then_some(info)
    }
}

/// The bytes of a value of the kernel's.
fn sysctl(name: &CStr) -> Option<Vec<u8>> {
    let mut value = vec![0; 256];
    let mut len = value.len();
    // SAFETY: the buffer is as long as stated, and nothing is set.
    let result = unsafe {
        let place = value.as_mut_ptr().cast();
        libc::sysctlbyname(name.as_ptr(), place, &mut len, std::ptr::null_mut(), 0)
    };
    value.truncate(len);
    (result == 0).then_some(value)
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
