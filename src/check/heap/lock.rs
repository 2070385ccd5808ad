//! A lock for a few instructions, which survives `fork`.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::handler::os;

static PROCESS: AtomicU32 = AtomicU32::new(1);

/// At `init`, and in the child of a `fork`.
pub(super) fn note_process() {
    PROCESS.store(os::process_id(), Relaxed);
}

/// It holds the id of its holder's process. A child takes over one that a thread of its parent held, and
/// resets the value, which may be half changed. `pthread_atfork` could not do that: another handler may
/// allocate while ours holds the locks. All zeros is an unlocked one.
#[derive(Default)]
#[repr(C)]
pub(super) struct Lock<T> {
    holder: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// A value that can be put right after a change was cut short.
pub(super) trait Recover {
    fn recover(&mut self) {}
}

impl<T: Recover> Lock<T> {
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        if !self.acquire() {
            self.wait();
        }
        self.run(work)
    }

    #[inline]
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.acquire().then(|| self.run(work))
    }

    /// Without the lock: for a value that only the caller may change, and for a signal handler.
    #[inline]
    pub fn peek(&self) -> T
    where
        T: Copy,
    {
        self.peek_at(|value| *value)
    }

    #[inline]
    pub fn peek_at<R>(&self, pick: impl FnOnce(&T) -> R) -> R {
        std::sync::atomic::compiler_fence(Acquire);
        // SAFETY: the values are integers and enums of one byte, so a mix of two of them is one too.
        pick(unsafe { &*self.value.get() })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.value.get()
    }

    #[inline]
    fn acquire(&self) -> bool {
        self.holder.compare_exchange(0, PROCESS.load(Relaxed), Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn run<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: this thread holds the lock.
        let result = work(unsafe { &mut *self.value.get() });
        self.holder.store(0, Release);
        result
    }

    #[cold]
    fn wait(&self) {
        const SPINS: usize = 200;
        loop {
            for _ in 0..SPINS {
                if self.holder.load(Relaxed) == 0 && self.acquire() {
                    return;
                }
                std::hint::spin_loop();
            }
            note_process();
            let (own, holder) = (PROCESS.load(Relaxed), self.holder.load(Relaxed));
            if holder != own && self.holder.compare_exchange(holder, own, Acquire, Relaxed).is_ok()
            {
                if holder != 0 {
                    // SAFETY: this thread holds the lock.
                    unsafe { (*self.value.get()).recover() };
                }
                return;
            }
            os::sleep(Duration::from_micros(20));
        }
    }
}
