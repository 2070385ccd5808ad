//! What the checks of the NIF API keep for each thread.

use std::cell::UnsafeCell;

use super::call::Call;
use super::lent::Ring;
use super::owned::Recent;
use super::vm::Vm;

pub(super) struct Thread {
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

impl Thread {
    /// `None` where the checks are off. It is valid until the thread ends.
    #[inline]
    pub fn current() -> Option<*mut Self> {
        // SAFETY: only this thread reaches its record, and the borrow ends here.
        let place = unsafe { &mut *crate::check::thread::current()?.nif.0.get() };
        if place.is_none() {
            *place = Self::new();
        }
        place.as_mut().map(|thread| &raw mut **thread)
    }

    #[cold]
    fn new() -> Option<Box<Self>> {
        let (vm, (call, owned)) = (super::proved_vm()?, Default::default());
        Some(Box::new(Self { vm, ring: None, call, owned, has_met_stranger: false }))
    }
}
