//! The time and the allocations of `breadcrumb` and `annotate`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

const CALLS: u32 = 1_000_000;

struct Counting(AtomicU64);

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicU64::new(0));

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.0.store(self.0.load(Relaxed) + 1, Relaxed);
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

pub fn measure() {
    for key in ["node", "release", "region", "shard"] {
        lastgasp::annotate(key, "set earlier");
    }
    time("breadcrumb", || lastgasp::breadcrumb(black_box("opening the index of tenant acme")));
    time("annotate", || lastgasp::annotate(black_box("tenant"), black_box("acme")));
}

fn time(name: &str, call: impl Fn()) {
    let (start, before) = (Instant::now(), ALLOCATIONS.0.load(Relaxed));
    (0..CALLS).for_each(|_| call());
    let (elapsed, allocations) = (start.elapsed(), ALLOCATIONS.0.load(Relaxed) - before);
    println!("{name} {}", elapsed.as_nanos() as f64 / f64::from(CALLS));
    println!("allocations_in_{name} {allocations}");
}
