//! A global allocator that knows who holds the memory.
//!
//! Nothing here takes a lock, allocates or uses thread-local storage, so it works at any point in a
//! thread's life, and a crash or a `fork` can leave nothing held.

#[cfg(backend)]
mod count;
#[cfg(checks)]
pub(crate) mod guests;
#[cfg(backend)]
mod pace;
#[cfg(backend)]
mod sampler;
#[cfg(backend)]
pub(crate) mod table;
#[cfg(backend)]
pub(crate) mod trace;

use std::alloc::{GlobalAlloc, Layout, System};

/// A global allocator that adds a heap profile to every report, and the size of the allocation that
/// failed to a report of running out of memory.
///
/// It hands every request to the allocator it wraps, unchanged, and keeps the stacks of a sample of
/// the live ones. On a platform without a back end it only hands them on.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: lastgasp::Allocator = lastgasp::Allocator::system();
/// # fn main() { assert_eq!(vec![7u8; 1 << 20].len(), 1 << 20); }
/// ```
#[derive(Debug, Default)]
pub struct Allocator<A = System>(A);

impl Allocator {
    /// Wraps the system's allocator, which is Rust's default.
    pub const fn system() -> Self {
        Self(System)
    }
}

impl<A: GlobalAlloc> Allocator<A> {
    /// Wraps another allocator, such as jemalloc, mimalloc or `rustler::EnifAllocator`.
    ///
    /// ```
    /// # use std::alloc::System as MiMalloc;
    /// #[global_allocator]
    /// static ALLOCATOR: lastgasp::Allocator<MiMalloc> = lastgasp::Allocator::wrap(MiMalloc);
    /// # fn main() { assert_eq!(vec![7u8; 1 << 20].len(), 1 << 20); }
    /// ```
    pub const fn wrap(allocator: A) -> Self {
        Self(allocator)
    }
}

// SAFETY: each call goes to the wrapped allocator once, with the same arguments, and its result comes
// back unchanged. `count` neither touches the blocks nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Allocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that the wrapped allocator needs.
        count::allocated(unsafe { self.0.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        count::allocated(unsafe { self.0.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        count::free(block, layout, |block, layout| unsafe { self.0.dealloc(block, layout) });
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        let resize = move || unsafe { self.0.realloc(block, layout, new_size) };
        count::allocated(count::resize(block, layout.size(), resize), new_size)
    }
}

/// Without a back end no report could show a profile.
#[cfg(not(backend))]
mod count {
    use std::alloc::Layout;

    pub fn allocated(block: *mut u8, _size: usize) -> *mut u8 {
        block
    }

    pub fn free(block: *mut u8, layout: Layout, free: impl FnOnce(*mut u8, Layout)) {
        free(block, layout);
    }

    pub fn resize(_block: *mut u8, _size: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
        resize()
    }
}
