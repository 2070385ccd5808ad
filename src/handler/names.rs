//! System calls on the names in a directory.

use core::ffi::CStr;

use super::os::{File, Outcome, either};

pub(crate) fn make_dir(parent: i32, name: &CStr, mode: libc::mode_t) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { either!(SYS_mkdirat, mkdirat, parent, name.as_ptr(), mode) }
}

pub(crate) fn set_mode(parent: i32, name: &CStr, mode: libc::mode_t) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { either!(SYS_fchmodat, fchmodat, parent, name.as_ptr(), mode, 0) }
}

pub(crate) fn set_file_mode(file: &File, mode: libc::mode_t) -> Outcome {
    // SAFETY: it takes no pointer.
    unsafe { either!(SYS_fchmod, fchmod, file.0, mode) }
}

pub(crate) fn rename(from: i32, old: &CStr, to: i32, new: &CStr) -> Outcome {
    // SAFETY: the names are C strings.
    unsafe { either!(SYS_renameat2, renameat, from, old.as_ptr(), to, new.as_ptr()) }
}

/// Swaps two names at one instant, where the file system can.
pub(crate) fn exchange(dir: i32, one: &CStr, other_dir: i32, other: &CStr) -> Outcome {
    /// Linux 3.15's `RENAME_EXCHANGE`, and macOS's `RENAME_SWAP`.
    const SWAP: u32 = 2;
    // SAFETY: the names are C strings.
    unsafe {
        either!(SYS_renameat2, renameatx_np, dir, one.as_ptr(), other_dir, other.as_ptr(), SWAP)
    }
}

pub(crate) fn unlink(dir: i32, name: &CStr, flags: i32) -> Outcome {
    // SAFETY: the name is a C string.
    unsafe { either!(SYS_unlinkat, unlinkat, dir, name.as_ptr(), flags) }
}

/// Visits each name in a directory. `readdir` would allocate.
pub(crate) fn each_entry(dir: &File, mut visit: impl FnMut(&[u8])) {
    each_entry_by_reference(dir, &mut visit);
}

#[inline(never)]
fn each_entry_by_reference(dir: &File, visit: &mut dyn FnMut(&[u8])) {
    const LENGTH_AT: usize = core::mem::offset_of!(libc::dirent, d_reclen);
    const NAME_AT: usize = core::mem::offset_of!(libc::dirent, d_name);
    let mut buffer = [0u8; 4096];
    while let Ok(len @ 1..) = super::os::read_entries(dir, &mut buffer) {
        let mut entries = buffer.get(..len).unwrap_or_default();
        while let (Some(&[low, high, ..]), Some(name)) =
            (entries.get(LENGTH_AT..), entries.get(NAME_AT..))
        {
            visit(CStr::from_bytes_until_nul(name).unwrap_or_default().to_bytes());
            let length = usize::from(u16::from_le_bytes([low, high]));
            entries = entries.get(length.max(NAME_AT)..).unwrap_or_default();
        }
    }
}
