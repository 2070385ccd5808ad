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
use std::ffi::{CStr, OsStr};

use super::guests::{ALLOCATORS, is_guest, is_left_alone, is_named};
use super::redirect::{self, Real, Row};
use super::stop::note;
use super::thread::Thread;
use crate::base::Check;
use crate::handler::incident::EXPLAIN_FAULT;
use crate::handler::modules::ElfImage;
use crate::loader::loaded;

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

pub(super) fn install(mode: Check) {
    unsafe extern "C" {
        fn __cxa_atexit(hook: extern "C" fn(usize, i32), argument: usize, library: usize) -> i32;
    }
    if arena::reserve(mode).and_then(|()| policy::prepare(mode)).is_none() {
        return note("heap checks: there was no address space for them");
    }
    lock::note_process();
    EXPLAIN_FAULT.set(errors::explain_fault);
    let remember = |real: &Real, name| real.set(redirect::definition(name).map_or(0, |it| it.1));
    remember(&wrappers::MALLOC, c"malloc");
    remember(&wrappers::MALLOCX, c"mallocx");
    remember(&wrappers::ENIF_ALLOC, c"enif_alloc");

    // A program with an allocator of its own would free our blocks by calls that no table sees.
    let has_malloc = comes_from(c"malloc", ALLOCATORS) && comes_from(c"free", ALLOCATORS);
    let mut takers = wrappers::malloc_takers();
    takers.retain(|row| comes_from(row.name, ALLOCATORS));
    if !(has_malloc && take_over(&takers, &wrappers::malloc_givers(), gets_malloc)) {
        note("checks of malloc and new: this program's allocator cannot be wrapped");
    } else if has_new() {
        take_over(&wrappers::deletes(), &wrappers::news(), gets_blocks);
    }
    take_over(&wrappers::enif_takers(), &wrappers::enif_givers(), gets_blocks);
    if mode == Check::On {
        [binaries::rows(), resources::rows()]
            .iter()
            .flatten()
            .for_each(|rows| redirect::apply(rows));
        // SAFETY: our code stays in memory for good.
        unsafe { __cxa_atexit(audit::at_exit, 0, 0) };
    }
}

/// Otherwise `new` is checked as the `malloc` that it calls.
fn has_new() -> bool {
    let libraries = ["libstdc++ libc++", ALLOCATORS];
    libraries.iter().any(|names| comes_from(c"_Znwm", names) && comes_from(c"_ZdlPv", names))
}

fn gets_blocks(path: &OsStr, image: &ElfImage) -> bool {
    is_guest(path, image) && !is_left_alone(image)
}

/// Where guests' `new` is wrapped, the real one's `malloc` serves the host.
fn gets_malloc(path: &OsStr, image: &ElfImage) -> bool {
    gets_blocks(path, image) && !(is_named(path, "libstdc++ libc++") && has_new())
}

fn comes_from(name: &CStr, libraries: &str) -> bool {
    redirect::definition(name).is_some_and(|(definer, _)| {
        loaded::find_map(|path, image| {
            (image.base == definer.base).then(|| is_named(path, libraries))
        }) == Some(true)
    })
}

/// No block is handed out until all that could be given one is wrapped. Says whether that worked.
fn take_over(takers: &[Row], givers: &[Row], to: fn(&OsStr, &ElfImage) -> bool) -> bool {
    redirect::apply(takers);
    let is_wrapped =
        |row: &Row| redirect::definition(row.name).is_none_or(|it| it.1 == row.wrapper);
    let is_ready = takers.iter().all(is_wrapped);
    if is_ready {
        redirect::repoint_callers(takers);
        redirect::apply_to(givers, to);
    }
    is_ready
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
