//! The reporter's own heap.
//!
//! In a copy of the crashed process, `malloc` may be corrupt or locked for good. In a fresh one, the
//! BEAM's `enif_alloc`, which Rustler can make the global allocator, has never been started. So the
//! reporter points its module's imports of both at this. It has one thread, so there is no lock.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::handler::guard::OwnMemory;
use crate::handler::notes::read_value;
use crate::handler::os;
use crate::loader::interpose;
use crate::process::{Address, Memory};

/// Blocks of this size and above are mappings of their own, given back when freed.
const LARGE: usize = 64 << 10;
const CHUNK: usize = 1 << 20;

/// Freed blocks by the logarithm of their size, each holding the address of the next.
static FREE: [AtomicUsize; 17] = [const { AtomicUsize::new(0) }; 17];
static CHUNK_NEXT: AtomicUsize = AtomicUsize::new(0);
static CHUNK_END: AtomicUsize = AtomicUsize::new(0);

/// Sits just below each allocation.
#[repr(C)]
#[derive(Clone, Copy)]
struct Header {
    size: usize,
    /// From the start of the block to the allocation.
    offset: u32,
    /// Tells our allocations from those of the heap that we replaced.
    seal: u32,
}

pub(super) fn install() {
    interpose::rebind_own_imports(|name| {
        let replacement = match name.to_bytes() {
            b"malloc" | b"enif_alloc" => malloc as *const (),
            b"free" | b"enif_free" => free as _,
            b"calloc" => calloc as _,
            b"realloc" => realloc as _,
            b"posix_memalign" => posix_memalign as _,
            _ => return None,
        };
        Some(replacement as usize)
    });
}

fn seal(allocation: usize) -> u32 {
    (allocation >> 4) as u32 ^ 0x6761_7370
}

fn allocate(size: usize, align: usize) -> Option<usize> {
    let needed = size.checked_add(align.max(size_of::<Header>()))?;
    let size = if needed < LARGE {
        needed.next_power_of_two().max(32)
    } else {
        needed.checked_next_multiple_of(LARGE)?
    };
    let block = if size < LARGE { small_block(size)? } else { os::map_pages(size).ok()? };
    let allocation = (block + size_of::<Header>()).next_multiple_of(align);
    let header = Header { size, offset: (allocation - block) as u32, seal: seal(allocation) };
    // SAFETY: the block has room for the header below the aligned allocation.
    unsafe { (allocation as *mut Header).sub(1).write(header) };
    Some(allocation)
}

fn small_block(size: usize) -> Option<usize> {
    let list = &FREE[size.ilog2() as usize];
    if let block @ 1.. = list.load(Relaxed) {
        // SAFETY: `free` stored the next block's address here.
        list.store(unsafe { (block as *const usize).read() }, Relaxed);
        return Some(block);
    }
    if CHUNK_END.load(Relaxed) - CHUNK_NEXT.load(Relaxed) < size {
        CHUNK_NEXT.store(os::map_pages(CHUNK).ok()?, Relaxed);
        CHUNK_END.store(CHUNK_NEXT.load(Relaxed) + CHUNK, Relaxed);
    }
    Some(CHUNK_NEXT.fetch_add(size, Relaxed))
}

/// `None` for memory that is not ours.
unsafe fn header(allocation: *mut c_void) -> Option<Header> {
    /// No page is smaller.
    const PAGE: usize = 4096;
    let below = allocation.cast::<Header>().wrapping_sub(1);
    // SAFETY: a header is integers only. A heap that keeps none, as that of macOS, may have no page
    // below an allocation; anywhere else these bytes share its page.
    let header = unsafe {
        match allocation as usize % PAGE {
            _ if allocation.is_null() => return None,
            ..16 => read_value(&OwnMemory, Address::of(below))?,
            _ => below.read(),
        }
    };
    (header.seal == seal(allocation as usize)).then_some(header)
}

extern "C" fn malloc(size: usize) -> *mut c_void {
    allocate(size, 16).map_or(null_mut(), |allocation| allocation as *mut c_void)
}

extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    let total = count.saturating_mul(size);
    let allocation = malloc(total);
    if !allocation.is_null() && total < LARGE {
        // SAFETY: it has `total` bytes. A large one is a fresh mapping, and so already zero.
        unsafe { allocation.write_bytes(0, total) };
    }
    allocation
}

unsafe extern "C" fn posix_memalign(result: *mut usize, align: usize, size: usize) -> i32 {
    let Some(allocation) = allocate(size, align.max(16)) else { return libc::ENOMEM };
    // SAFETY: the caller passes somewhere to put it.
    unsafe { result.write(allocation) };
    0
}

unsafe extern "C" fn free(allocation: *mut c_void) {
    // SAFETY: the caller passes null or an allocation, whose block is ours to reuse.
    unsafe {
        let Some(Header { size, offset, .. }) = header(allocation) else { return };
        let block = allocation as usize - offset as usize;
        match size < LARGE {
            true => (block as *mut usize).write(FREE[size.ilog2() as usize].swap(block, Relaxed)),
            false => os::unmap_pages(block, size),
        }
    }
}

unsafe extern "C" fn realloc(old: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller passes null or an allocation, and `new` has room for what is copied.
    unsafe {
        let room = header(old).map(|header| header.size - header.offset as usize);
        if room.is_some_and(|room| size <= room) {
            return old;
        }
        let new = malloc(size);
        if !new.is_null() {
            match room {
                Some(room) => new.copy_from_nonoverlapping(old, room),
                None => {
                    OwnMemory.read_some(
                        Address::of(old),
                        std::slice::from_raw_parts_mut(new.cast(), size),
                    );
                }
            }
            free(old);
        }
        new
    }
}
