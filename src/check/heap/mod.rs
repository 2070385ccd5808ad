//! Heap errors: overflow, underflow, use after free, and double or mismatched frees.
//!
//! Guests are given blocks from an arena of our own. A *guarded* block has pages to itself, between pages
//! that fault, and faults too once it is freed. A *packed* block lies among others, and only the patterns
//! around and in it show a stray write, afterwards.

mod allocator;
mod arena;
mod audit;
mod binaries;
mod block;
mod errors;
mod lock;
mod policy;
mod resources;
mod wrappers;

use std::cell::Cell;

use super::allocators::Wrappers;
use super::redirect::{self, Real};
use super::stop::note;
use super::thread::Thread;
use crate::base::Check;
use crate::handler::incident::EXPLAIN_FAULT;

/// What the heap checks keep for each thread.
#[derive(Default)]
pub(super) struct PerThread {
    is_inside: Cell<bool>,
    patience: Cell<u32>,
    recent: audit::Recent,
    call: binaries::Call,
}

impl PerThread {
    /// `None` in a signal handler that interrupted such work, which may hold a lock.
    #[inline]
    fn exclusively<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        if self.is_inside.replace(true) {
            return None;
        }
        let result = work();
        self.is_inside.set(false);
        Some(result)
    }

    #[inline]
    fn remember(&self, slot: arena::Slot) {
        self.recent.add(slot);
    }
}

pub(super) fn prepare(mode: Check) -> Option<Wrappers> {
    if arena::reserve(mode).and_then(|()| policy::prepare(mode)).is_none() {
        note("heap checks: there was no address space for them");
        return None;
    }
    lock::note_process();
    EXPLAIN_FAULT.set(errors::explain_fault);
    let remember = |real: &Real, name| real.set(redirect::definition(name).map_or(0, |it| it.1));
    remember(&wrappers::MALLOC, c"malloc");
    remember(&wrappers::MALLOCX, c"mallocx");
    remember(&wrappers::ENIF_ALLOC, c"enif_alloc");

    Some(wrappers::all())
}

/// What only `on` checks. It comes after the allocators' wrappers.
pub(super) fn install_rest() {
    unsafe extern "C" {
        fn __cxa_atexit(hook: extern "C" fn(usize, i32), argument: usize, library: usize) -> i32;
    }
    [binaries::rows(), resources::rows()].iter().flatten().for_each(|rows| redirect::apply(rows));
    // SAFETY: our code stays in memory for good.
    unsafe { __cxa_atexit(audit::at_exit, 0, 0) };
}

pub(super) fn after_fork() {
    lock::note_process();
}

/// The wrapper of a NIF calls this first, with the environment that the NIF is given.
#[inline]
pub(super) fn call_begins(thread: &Thread, env: usize) {
    thread.heap.recent.clear();
    thread.heap.call.begin(env);
}

/// And this as soon as the NIF has returned, while its environment is still valid.
#[inline]
pub(super) fn call_returns(thread: &'static Thread) {
    thread.heap.call.end(thread);
    thread.heap.exclusively(|| thread.heap.recent.at_return());
}

/// The VM's own object for a resource as a NIF sees it, which is where the VM's header is. `None` once
/// its destructor has run.
pub(super) fn vm_resource(resource: usize) -> Option<usize> {
    match allocator::block_around(resource) {
        Some(ours) => (ours.block.state == block::State::Live).then_some(ours.block.link),
        None => Some(resource),
    }
}
