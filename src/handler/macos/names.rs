//! System calls on the names in a directory.

use core::ffi::CStr;

use super::os::{File, Outcome, call};

pub(crate) fn make_dir(parent: i32, name: &CStr, mode: u16) -> Outcome {
    call!(mkdirat(parent, name.as_ptr(), mode))
}

pub(crate) fn set_mode(parent: i32, name: &CStr, mode: u16) -> Outcome {
    call!(fchmodat(parent, name.as_ptr(), mode, 0))
}

pub(crate) fn set_file_mode(file: &File, mode: u16) -> Outcome {
    call!(fchmod(file.0, mode))
}

pub(crate) fn rename(from: i32, old: &CStr, to: i32, new: &CStr) -> Outcome {
    call!(renameat(from, old.as_ptr(), to, new.as_ptr()))
}

/// Swaps two names at one instant, where the file system can.
pub(crate) fn exchange(dir: &File, one: &CStr, other: &CStr) -> Outcome {
    call!(renameatx_np(dir.0, one.as_ptr(), dir.0, other.as_ptr(), libc::RENAME_SWAP))
}

pub(crate) fn unlink(dir: i32, name: &CStr, flags: i32) -> Outcome {
    call!(unlinkat(dir, name.as_ptr(), flags))
}

/// Visits each name in a directory. `readdir` would allocate.
pub(crate) fn each_entry(dir: &File, mut visit: impl FnMut(&[u8])) {
    unsafe extern "C" {
        fn __getdirentries64(fd: i32, buffer: *mut u8, size: usize, position: *mut i64) -> isize;
    }
    const LENGTH_AT: usize = core::mem::offset_of!(libc::dirent, d_reclen);
    const NAME_AT: usize = core::mem::offset_of!(libc::dirent, d_name);
    let mut buffer = [0u8; 4096];
    // SAFETY: the buffer is as long as stated.
    while let len @ 1.. = unsafe { __getdirentries64(dir.0, buffer.as_mut_ptr(), 4096, &mut 0) } {
        let entries = buffer.get(..len as usize).unwrap_or_default();
        super::os::each_name(entries, (LENGTH_AT, NAME_AT), &mut visit);
    }
}
