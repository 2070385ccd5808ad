//! Gives back the pages that starting up made resident.
//!
//! The kernel maps a wide window of a file around each page that is touched. So `init`, which runs a
//! little code from all over our module once, would leave most of it counted against the host.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::loaded::{self, Mapped};
use crate::process::Address;

/// A larger module is mostly the user's, and is left alone.
const LARGEST_MODULE: u64 = 16 << 20;
const PAGES_AT_ONCE: usize = 512;

/// Unmaps our module's unchanged pages. They stay in the page cache, and come back when touched.
/// It allocates nothing.
pub(crate) fn shrink() -> Option<()> {
    let image = loaded::own_image().filter(|image| image.size <= LARGEST_MODULE)?;
    let pagemap = File::open("/proc/self/pagemap").ok()?;
    let loads = image.segments(&Mapped, libc::PT_LOAD);
    loads.filter(|load| load.p_flags & libc::PF_W == 0).try_for_each(|load| {
        let start = image.start_of(&load);
        // SAFETY: a segment is a private mapping of the module's file, and this one is read-only.
        unsafe { unmap_unchanged(start..start + load.p_memsz, &pagemap) }
    })
}

/// # Safety
/// `range` is a private mapping of a file that nothing is writing to.
unsafe fn unmap_unchanged(range: Range<Address>, pagemap: &File) -> Option<()> {
    let page_size = loaded::page_size();
    let end = range.end.0 / page_size;
    for first in (range.start.0.div_ceil(page_size)..end).step_by(PAGES_AT_ONCE) {
        let entries = &mut [[0; 8]; PAGES_AT_ONCE][..PAGES_AT_ONCE.min((end - first) as usize)];
        pagemap.read_exact_at(entries.as_flattened_mut(), first * 8).ok()?;
        let mut next = first * page_size;
        for run in entries.split(is_changed) {
            let size = run.len() as u64 * page_size;
            // SAFETY: these pages are the same as the file's, so nothing is lost.
            unsafe { libc::madvise(next as *mut _, size as usize, libc::MADV_DONTNEED) };
            next += size + page_size;
        }
    }
    Some(())
}

/// Whether the process has its own copy of a page, as under a breakpoint (proc_pid_pagemap(5)).
fn is_changed(entry: &[u8; 8]) -> bool {
    let [is_file, is_swapped, is_present] =
        [61, 62, 63].map(|bit| u64::from_ne_bytes(*entry) >> bit & 1 == 1);
    (is_present || is_swapped) && !is_file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clean_pages_go_and_a_patched_one_stays() {
        let (dir, page) = (harness::tempdir().unwrap(), loaded::page_size() as usize);
        let path = dir.path().join("code");
        std::fs::write(&path, vec![1; 4 * page]).unwrap();
        // SAFETY: the file is this test's own.
        let mut code =
            unsafe { memmap2::MmapOptions::new().map_copy(&File::open(path).unwrap()) }.unwrap();
        assert!(code.iter().all(|&byte| byte == 1));
        code[page] = 0xcc;

        let (start, pagemap) =
            (Address::of(code.as_ptr()), File::open("/proc/self/pagemap").unwrap());
        // SAFETY: it was mapped above, and the write is over.
        unsafe { unmap_unchanged(start..start + code.len() as u64, &pagemap) }.unwrap();
        let mut entries = [[0; 8]; 4];
        pagemap.read_exact_at(entries.as_flattened_mut(), start.0 / page as u64 * 8).unwrap();
        assert_eq!(entries.map(|entry| u64::from_ne_bytes(entry) >> 63), [0, 1, 0, 0]);
        assert_eq!((code[0], code[page]), (1, 0xcc));
    }
}
