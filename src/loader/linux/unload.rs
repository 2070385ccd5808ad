//! Lets the loader unload our library, while the copy that owns the handlers stays in memory.
//!
//! Handlers, stand-ins and threads point into that copy, and none can be taken back safely. But a library
//! that is pinned keeps its name, so the loader would give it again in place of a rebuilt one. So glibc
//! unloads it in every way but one: as it does, we empty the range that it is about to unmap. musl
//! unloads nothing, and goes by a file's inode.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use libc::{PF_W, PF_X, PT_LOAD};

use crate::base::{Address, Memory};
use crate::handler::incident::PLAN;
use crate::handler::mapped::Mapped;
use crate::handler::modules::{self, ElfImage};
use crate::handler::notes::NOTES;
use crate::handler::own_file::SAVED_DATA;
use crate::handler::{os, provisional, signals};

/// `l_map_start` and `l_map_end`, in the loader's record of our library.
///
/// Its alignment starts the module's zeroed data on a page of its own. So all that our threads change is
/// outside the pages that [`detach_from_file`] copies.
static MAPPED_RANGE: PageAligned = PageAligned(AtomicPtr::new(null_mut()));

#[repr(align(4096))]
struct PageAligned(AtomicPtr<[AtomicU64; 2]>);

/// Says whether this copy is sure to stay in memory. If not, it must be pinned.
pub(super) fn prepare(executable: Address) -> bool {
    /// glibc's `link_map` is longer, from 2.17 to 2.41.
    const WORDS: u64 = 136;
    let (Some(image), executable) = (modules::own(), ElfImage::at(&Mapped, executable)) else {
        return false;
    };
    let is_ours = |entry: &modules::LinkMap| entry.bias.0 == image.bias;
    if modules::permanent(executable.as_ref()).any(|entry| is_ours(&entry)) {
        return true;
    }
    // The list holds still meanwhile.
    let entry = super::loaded::find_map(|_, _| {
        modules::link_maps(&Mapped, executable.as_ref()).find(is_ours)
    });
    // The fields are private, so they are found by their values.
    let end = image.base.0 + image.size;
    let is_range = |&at: &Address| {
        Mapped.read_address(at) == Some(image.base)
            && Mapped.read_u64(at + 8).is_some_and(|it| it.wrapping_sub(end) < os::page_size())
    };
    let range = entry.and_then(|it| (1..WORDS).map(|word| it.address + 8 * word).find(is_range));
    MAPPED_RANGE.0.store(range.map_or(null_mut(), |range| range.0 as *mut _), SeqCst);
    range.is_some()
}

/// Runs as the last of our module's destructors.
pub(crate) fn stay_in_memory() {
    // SAFETY: the loader frees its record only after the destructors.
    let Some([start, end]) = (unsafe { MAPPED_RANGE.0.load(SeqCst).as_ref() }) else { return };
    // An exit handler may be closing the library, with more of them to come.
    end.store(start.load(SeqCst), SeqCst);
    signals::IS_UNLOADED.store(true, SeqCst);
    if provisional::is_exiting() {
        return;
    }
    NOTES.forget_library();
    if let Some(image) = modules::own() {
        save_data(&image);
        detach_from_file(&image);
    }
}

/// The reporter needs the module's data as it was before it ran.
fn save_data(image: &ElfImage) -> Option<()> {
    let data = || image.segments(&Mapped, PT_LOAD).filter(|load| load.p_flags & PF_W != 0);
    let end = data().map(|load| (load.p_offset + load.p_filesz) as usize).max()?;
    PLAN.get()?.launcher.own_file.with_contents(|file, size| {
        let saved = os::map_pages(end).ok().filter(|_| end <= size)?;
        for load in data() {
            let [from, to] = [file, saved].map(|start| start + load.p_offset as usize);
            // SAFETY: both mappings reach to `end`.
            unsafe { (to as *mut u8).copy_from(from as *const u8, load.p_filesz as usize) };
        }
        SAVED_DATA.store(saved, SeqCst);
        Some(())
    })?
}

/// An unloaded library's file may be written over, which would change its pages in memory too.
fn detach_from_file(image: &ElfImage) {
    for load in image.segments(&Mapped, PT_LOAD) {
        let start = os::page_of(image.start_of(&load).0);
        let end = (image.start_of(&load).0 + load.p_filesz).next_multiple_of(os::page_size());
        let size = (end - start) as usize;
        let right = |flag, right| if load.p_flags & flag == 0 { 0 } else { right };
        let rights = libc::PROT_READ | right(PF_W, libc::PROT_WRITE) | right(PF_X, libc::PROT_EXEC);
        let Ok(copy) = os::map_pages(size) else { continue };
        // SAFETY: the copy has the same bytes and rights, and takes the pages' place in one step.
        unsafe {
            let (pages, flags) =
                (copy as *mut libc::c_void, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            pages.copy_from(start as *const _, size);
            if libc::mprotect(pages, size, rights) != 0
                || libc::mremap(pages, size, size, flags, start) == libc::MAP_FAILED
            {
                os::unmap_pages(copy, size);
            }
        }
    }
}
