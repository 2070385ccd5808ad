//! System calls on the names in a directory, made directly.

use core::ffi::CStr;

use super::kernel_files::{FixedPath, number};
use super::os::{File, Outcome, syscall};

pub(crate) fn make_dir(parent: i32, name: &CStr, mode: u32) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { syscall!(SYS_mkdirat, parent, name.as_ptr(), mode) }
}

pub(crate) fn set_mode(parent: i32, name: &CStr, mode: u32) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { syscall!(SYS_fchmodat, parent, name.as_ptr(), mode) }
}

pub(crate) fn set_file_mode(file: &File, mode: u32) -> Outcome {
    // SAFETY: it takes no pointer.
    unsafe { syscall!(SYS_fchmod, file.0, mode) }
}

pub(crate) fn rename(from: i32, old: &CStr, to: i32, new: &CStr) -> Outcome {
    // SAFETY: the names are C strings.
    unsafe { syscall!(SYS_renameat2, from, old.as_ptr(), to, new.as_ptr(), 0) }
}

/// Swaps two names at one instant, where the file system can.
pub(crate) fn exchange(dir: &File, one: &CStr, other: &CStr) -> Outcome {
    /// Linux 3.15, include/uapi/linux/fs.h.
    const RENAME_EXCHANGE: u32 = 2;
    // SAFETY: the names are C strings.
    unsafe { syscall!(SYS_renameat2, dir.0, one.as_ptr(), dir.0, other.as_ptr(), RENAME_EXCHANGE) }
}

pub(crate) fn unlink(dir: i32, name: &CStr, flags: i32) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { syscall!(SYS_unlinkat, dir, name.as_ptr(), flags) }
}

/// Visits each name in a directory.
pub(crate) fn each_entry(dir: &File, mut visit: impl FnMut(&[u8])) {
    let mut buffer = [0u8; 4096];
    // SAFETY: the buffer is as long as stated.
    while let Ok(len @ 1..) = unsafe { syscall!(SYS_getdents64, dir.0, buffer.as_mut_ptr(), 4096) }
    {
        // A `linux_dirent64` has its length at 16 and its name at 19.
        super::os::each_name(buffer.get(..len).unwrap_or_default(), (16, 19), &mut visit);
    }
}

/// Does what `close_range` does, where a seccomp filter might kill for that. It needs `/proc`.
pub(crate) fn close_descriptors_from(first: i32) -> Option<()> {
    // This one makes room for the next, should the table be full.
    drop(File(first));
    let open = FixedPath::new("/proc/thread-self/fd").open(libc::O_DIRECTORY)?;
    each_entry(&open, |name| {
        drop(number(name).map(|fd| fd as i32).filter(|&fd| fd > first && fd != open.0).map(File));
    });
    Some(())
}
