//! Gives back the pages that starting up made resident.
//!
//! The kernel maps a wide window of a file around each page that is touched. So `init`, which runs a
//! little code from all over our module once, would leave most of it counted against the host.

use std::fs::File;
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
    let page_size = loaded::page_size();
    let loads = image.segments(&Mapped, libc::PT_LOAD);
    for load in loads.filter(|load| load.p_flags & libc::PF_W == 0) {
        let start = image.start_of(&load);
        let end = (start + load.p_memsz).0 / page_size;
        for first in (start.0.div_ceil(page_size)..end).step_by(PAGES_AT_ONCE) {
            let entries = &mut [[0; 8]; PAGES_AT_ONCE][..PAGES_AT_ONCE.min((end - first) as usize)];
            pagemap.read_exact_at(entries.as_flattened_mut(), first * 8).ok()?;
            let mut next = Address(first * page_size);
            for run in entries.split(is_changed) {
                let size = run.len() as u64 * page_size;
                // SAFETY: these pages are read-only and the same as the file's, so nothing is lost.
                unsafe { libc::madvise(next.0 as *mut _, size as usize, libc::MADV_DONTNEED) };
                next = next + size + page_size;
            }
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
