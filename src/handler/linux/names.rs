//! System calls on the names in a directory, made directly.

use std::ffi::CStr;

use super::os::{File, Outcome, syscall};

pub(crate) fn make_dir(parent: i32, name: &CStr, mode: u32) -> Outcome {
    syscall!(SYS_mkdirat, parent, name.as_ptr(), mode)
}

pub(crate) fn set_mode(parent: i32, name: &CStr, mode: u32) -> Outcome {
    syscall!(SYS_fchmodat, parent, name.as_ptr(), mode)
}

pub(crate) fn set_file_mode(file: &File, mode: u32) -> Outcome {
    syscall!(SYS_fchmod, file.0, mode)
}

pub(crate) fn rename(from: &File, old: &CStr, to: &File, new: &CStr) -> Outcome {
    syscall!(SYS_renameat2, from.0, old.as_ptr(), to.0, new.as_ptr(), 0)
}

/// Swaps two names at one instant, where the file system can.
pub(crate) fn exchange(dir: &File, one: &CStr, other: &CStr) -> Outcome {
    /// Linux 3.15, include/uapi/linux/fs.h.
    const RENAME_EXCHANGE: u32 = 2;
    syscall!(SYS_renameat2, dir.0, one.as_ptr(), dir.0, other.as_ptr(), RENAME_EXCHANGE)
}

pub(crate) fn unlink(dir: &File, name: &CStr, flags: i32) -> Outcome {
    syscall!(SYS_unlinkat, dir.0, name.as_ptr(), flags)
}

/// Visits each name in a directory.
pub(crate) fn each_entry(dir: &File, mut visit: impl FnMut(&[u8])) {
    let mut buffer = [0u8; 4096];
    while let Ok(len @ 1..) = syscall!(SYS_getdents64, dir.0, buffer.as_mut_ptr(), buffer.len()) {
        // A `linux_dirent64` has its length at 16 and its name at 19.
        super::os::each_name(buffer.get(..len).unwrap_or_default(), (16, 19), &mut visit);
    }
}
