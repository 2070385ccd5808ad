//! The reporter's own heap.
//!
//! In a copy of the crashed process, `malloc` may be corrupt or locked for good. In a fresh one, the
//! BEAM's `enif_alloc`, which Rustler can make the global allocator, has never been started. So the
//! reporter points its module's imports of both at this. It has one thread, so there is no lock.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use crate::handler::guard::OwnMemory;
use crate::handler::notes::read_value;
use crate::handler::os;
use crate::loader::interpose;
use crate::process::{Address, Memory};

/// Blocks of this size and above are mappings of their own, given back when freed.
const LARGE: usize = 64 << 10;
const CHUNK: usize = 1 << 20;

/// Freed blocks by [class](class_of), each holding the address of the next.
static FREE: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
/// What small blocks are cut from, once the arena is used up.
static SMALL: Region = Region::new();
/// Huge pages, where memory is plentiful. Large blocks come from here too, and are then never reused.
static ARENA: Region = Region::new();

struct Region {
    start: AtomicUsize,
    next: AtomicUsize,
    end: AtomicUsize,
}

impl Region {
    const fn new() -> Self {
        Self { start: AtomicUsize::new(0), next: AtomicUsize::new(0), end: AtomicUsize::new(0) }
    }

    /// A step may be abandoned anywhere in this, so the region is empty until it is whole.
    fn set(&self, start: usize, size: usize) {
        self.end.store(0, SeqCst);
        self.start.store(start, SeqCst);
        self.next.store(start, SeqCst);
        self.end.store(start + size, SeqCst);
    }

    fn take(&self, size: usize) -> Option<usize> {
        let block = self.next.load(Relaxed);
        (self.end.load(Relaxed).saturating_sub(block) >= size).then(|| {
            self.next.store(block + size, Relaxed);
            block
        })
    }

    fn holds(&self, block: usize) -> bool {
        (self.start.load(Relaxed)..self.end.load(Relaxed)).contains(&block)
    }
}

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

/// Page faults are a quarter of the reporter's time, and one huge page spares it 512 of them.
#[cfg(backend = "linux")]
pub(super) fn use_huge_pages() {
    const HUGE_PAGE: usize = 2 << 20;
    const SIZE: usize = 32 << 20;
    let Ok(start) = os::map_pages(SIZE + HUGE_PAGE) else { return };
    let start = start.next_multiple_of(HUGE_PAGE);
    // SAFETY: it is only advice, about pages that were just mapped.
    if unsafe { os::syscall!(SYS_madvise, start, SIZE, libc::MADV_HUGEPAGE) }.is_ok() {
        ARENA.set(start, SIZE);
    }
}

/// After a child that shared this heap was killed, perhaps while it was changing a list.
#[cfg(backend = "linux")]
pub(super) fn forget_freed() {
    FREE.iter().for_each(|list| list.store(0, Relaxed));
}

/// Small blocks come in four sizes for each power of two.
fn class_of(size: usize) -> &'static AtomicUsize {
    let power = size.ilog2() as usize;
    &FREE[power * 4 + (size >> (power - 2) & 3)]
}

fn seal(allocation: usize) -> u32 {
    (allocation >> 4) as u32 ^ 0x6761_7370
}

/// A block that `may_stay_untouched` is kept out of the arena, where any use of a page costs all of it.
fn allocate(size: usize, align: usize, may_stay_untouched: bool) -> Option<usize> {
    let needed = size.checked_add(align.max(size_of::<Header>()))?.max(32);
    let size = needed.checked_next_multiple_of((1 << (needed.ilog2() - 2)).clamp(16, LARGE))?;
    let block = match size < LARGE {
        true => small_block(size)?,
        false if may_stay_untouched => os::map_pages(size).ok()?,
        false => ARENA.take(size).or_else(|| os::map_pages(size).ok())?,
    };
    let allocation = (block + size_of::<Header>()).next_multiple_of(align);
    let header = Header { size, offset: (allocation - block) as u32, seal: seal(allocation) };
    // SAFETY: the block has room for the header below the aligned allocation.
    unsafe { (allocation as *mut Header).sub(1).write(header) };
    Some(allocation)
}

fn small_block(size: usize) -> Option<usize> {
    let list = class_of(size);
    if let block @ 1.. = list.load(Relaxed) {
        // SAFETY: `free` stored the next block's address here.
        list.store(unsafe { (block as *const usize).read() }, Relaxed);
        return Some(block);
    }
    ARENA.take(size).or_else(|| SMALL.take(size)).or_else(|| {
        SMALL.set(os::map_pages(CHUNK).ok()?, CHUNK);
        SMALL.take(size)
    })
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
    allocate(size, 16, false).map_or(null_mut(), |allocation| allocation as *mut c_void)
}

extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    let total = count.saturating_mul(size);
    let allocation = allocate(total, 16, total >= CHUNK).map_or(null_mut(), |it| it as *mut c_void);
    if !allocation.is_null() && total < LARGE {
        // SAFETY: it has `total` bytes. A large one has never been used, and so is zero already.
        unsafe { allocation.write_bytes(0, total) };
    }
    allocation
}

unsafe extern "C" fn posix_memalign(result: *mut usize, align: usize, size: usize) -> i32 {
    let Some(allocation) = allocate(size, align.max(16), false) else { return libc::ENOMEM };
    // SAFETY: the caller passes somewhere to put it.
    unsafe { result.write(allocation) };
    0
}

unsafe extern "C" fn free(allocation: *mut c_void) {
    // SAFETY: the caller passes null or an allocation, whose block is ours to reuse.
    unsafe {
        let Some(Header { size, offset, .. }) = header(allocation) else { return };
        let block = allocation as usize - offset as usize;
        if size < LARGE {
            (block as *mut usize).write_volatile(class_of(size).load(Relaxed));
            class_of(size).store(block, Release);
        } else if !ARENA.holds(block) {
            os::unmap_pages(block, size);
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
        // The arena's last block grows in place, as the text of a long report does.
        if let Some(room) = room.filter(|&room| room >= LARGE && size < 1 << 30)
            && ARENA.holds(old as usize)
            && old as usize + room == ARENA.next.load(Relaxed)
            && let more = (size - room).next_multiple_of(LARGE)
            && ARENA.take(more).is_some()
        {
            (*old.cast::<Header>().sub(1)).size += more;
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
