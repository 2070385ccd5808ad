//! jemalloc or mimalloc through its own interface, if its shared library is preloaded.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::sync::LazyLock;

/// The system's allocator where neither is.
pub struct Preloaded;

enum Interface {
    Jemalloc {
        allocate: unsafe extern "C" fn(usize, c_int) -> *mut u8,
        /// It takes the size, so a wrong layout would corrupt its heap.
        free: unsafe extern "C" fn(*mut u8, usize, c_int),
    },
    Mimalloc {
        allocate: unsafe extern "C" fn(usize, usize) -> *mut u8,
        free: unsafe extern "C" fn(*mut u8),
    },
    System,
}

static INTERFACE: LazyLock<Interface> = LazyLock::new(|| {
    let jemalloc = || Some((symbol(c"mallocx")?, symbol(c"sdallocx")?));
    let mimalloc = || Some((symbol(c"mi_malloc_aligned")?, symbol(c"mi_free")?));
    #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    // SAFETY: the types are those in jemalloc.h and mimalloc.h.
    unsafe {
        match (jemalloc(), mimalloc()) {
            (Some((allocate, free)), _) => {
                Interface::Jemalloc { allocate: transmute(allocate), free: transmute(free) }
            }
            (_, Some((allocate, free))) => {
                Interface::Mimalloc { allocate: transmute(allocate), free: transmute(free) }
            }
            _ => Interface::System,
        }
    }
});

fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null())
}

pub fn name() -> &'static str {
    match *INTERFACE {
        Interface::Jemalloc { .. } => "jemalloc",
        Interface::Mimalloc { .. } => "mimalloc",
        Interface::System => "system",
    }
}

/// `MALLOCX_ALIGN`.
fn flags(layout: Layout) -> c_int {
    layout.align().trailing_zeros() as c_int
}

// SAFETY: each interface is an allocator, and the choice among them never changes.
unsafe impl GlobalAlloc for Preloaded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a size above zero.
        unsafe {
            match *INTERFACE {
                Interface::Jemalloc { allocate, .. } => allocate(layout.size(), flags(layout)),
                Interface::Mimalloc { allocate, .. } => allocate(layout.size(), layout.align()),
                Interface::System => System.alloc(layout),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives a block from `alloc`, with its layout.
        unsafe {
            match *INTERFACE {
                Interface::Jemalloc { free, .. } => free(block, layout.size(), flags(layout)),
                Interface::Mimalloc { free, .. } => free(block),
                Interface::System => System.dealloc(block, layout),
            }
        }
    }
}
