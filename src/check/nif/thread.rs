//! What the checks of the NIF API keep for each thread.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::call::Call;
use super::lent::Ring;
use super::owned::Recent;
use super::vm::Vm;
use crate::handler::machine::thread_pointer;

pub(super) struct Thread {
    thread_pointer: u64,
    pub vm: &'static Vm,
    /// Only a thread that NIFs are called on has one.
    pub ring: Option<&'static Ring>,
    /// The innermost one.
    pub call: Call,
    pub owned: Recent,
    /// Whether it has made a term in an environment that we do not know, since its call began.
    pub has_met_stranger: bool,
}

/// Its place in the record that all the checks share.
#[derive(Default)]
pub(crate) struct PerThread(UnsafeCell<Option<Box<Thread>>>);

/// The schedulers' records, which are never freed, by a hash of the thread pointer. This is quicker than
/// the C library's keys. A scheduler whose place is taken goes without.
static SCHEDULERS: [AtomicPtr<Thread>; 1 << BITS] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; 1 << BITS];
const BITS: u32 = 12;

#[inline(always)]
fn place(thread_pointer: u64) -> &'static AtomicPtr<Thread> {
    &SCHEDULERS[(thread_pointer.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS)) as usize]
}

impl Thread {
    /// `None` where the checks are off. It is valid until the thread ends.
    #[inline]
    pub fn current() -> Option<*mut Self> {
        Self::of_scheduler().or_else(Self::look_up)
    }

    #[inline(always)]
    pub fn of_scheduler() -> Option<*mut Self> {
        let own = thread_pointer().0;
        // SAFETY: the record is never freed, and this field never changes.
        Some(place(own).load(Acquire))
            .filter(|&it| !it.is_null() && unsafe { (*it).thread_pointer } == own)
    }

    #[inline(never)]
    fn look_up() -> Option<*mut Self> {
        super::is_installed().then_some(())?;
        // SAFETY: only this thread reaches its record, and the borrow ends here.
        let own = unsafe { &mut *crate::check::thread::current()?.nif.0.get() };
        if own.is_none() {
            *own = Self::new();
        }
        own.as_mut().map(|thread| &raw mut **thread)
    }

    #[cold]
    #[inline(never)]
    fn new() -> Option<Box<Self>> {
        let (vm, (call, owned), thread_pointer) =
            (super::proved_vm()?, Default::default(), thread_pointer().0);
        Some(Box::new(Self {
            thread_pointer,
            vm,
            ring: None,
            call,
            owned,
            has_met_stranger: false,
        }))
    }

    /// For the first NIF call on a thread.
    #[cold]
    pub fn take_ring(&mut self) -> Option<&'static Ring> {
        // SAFETY: any thread may ask.
        if unsafe { (self.vm.api.thread_type)() } != 0 {
            place(self.thread_pointer)
                .compare_exchange(std::ptr::null_mut(), self, Release, Relaxed)
                .ok();
        }
        self.ring = Ring::take();
        self.ring
    }
}
