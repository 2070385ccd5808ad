//! A value that is set once and then read by signal handlers. No reader or writer ever waits.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::SeqCst;

const WRITING: u8 = 1;
const SET: u8 = 2;

/// All zeros is one that is not set. Unlike `once_cell`'s without `std`, it needs no heap.
pub(crate) struct Once<T> {
    state: AtomicU8,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: one thread writes the value, and others only read it after that.
unsafe impl<T: Copy + Sync> Sync for Once<T> {}

impl<T: Copy> Once<T> {
    pub const fn new() -> Self {
        Self { state: AtomicU8::new(0), value: UnsafeCell::new(MaybeUninit::zeroed()) }
    }

    /// Does nothing the second time.
    pub fn set(&self, value: T) {
        if self.state.compare_exchange(0, WRITING, SeqCst, SeqCst).is_ok() {
            // SAFETY: this thread is the only writer, and nobody reads yet.
            unsafe { (*self.value.get()).write(value) };
            self.state.store(SET, SeqCst);
        }
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: it was written, and never changes.
        (self.state.load(SeqCst) == SET).then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }
}
