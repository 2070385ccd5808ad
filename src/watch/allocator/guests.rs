//! `LASTGASP_HEAP_PROFILE`: counts what guest libraries allocate, through wrappers that pass every call on.
//!
//! `malloc` and `enif_alloc` have a profile each, since a report weighs them against different totals.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::count::{self, Ledger, Source};
use super::sampler::is_candidate;
use super::trace;
use crate::check::allocators::{Wrappers, plain_wrappers};
use crate::check::redirect::row;
use crate::check::stacks;
use crate::check::stop::note;
use crate::handler::modules::ElfImage;
use crate::handler::notes::NOTES;

/// In the order of the notes' `guest_profiles`.
static LEDGERS: [AtomicPtr<Ledger>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];

struct Guests<const LEDGER: usize>;
type Malloc = Guests<0>;
type New = Malloc;
type NewArray = Malloc;
type Enif = Guests<1>;

impl<const LEDGER: usize> Source for Guests<LEDGER> {
    #[inline(always)]
    fn ledger() -> &'static Ledger {
        // SAFETY: it is set for good before any wrapper is in place.
        unsafe { &*LEDGERS[LEDGER].load(Relaxed) }
    }

    fn callers(own_frame: usize, frames: &[AtomicU64]) -> usize {
        let above = stacks::callers().skip_while(|&(_, sp)| sp <= own_frame as u64);
        // The first is the wrapper.
        trace::store(above.skip(1).map(|(pc, _)| pc), frames)
    }
}

/// Counts a new block, and returns it.
#[inline(always)]
fn allocated<S: Source>(block: usize, size: usize) -> usize {
    #[cold]
    #[inline(never)]
    fn candidate<S: Source>(block: usize, size: usize) {
        if block != 0 {
            // The real `new[]` calls `new`, whose wrapper has counted the block already.
            S::ledger().forget(block);
            count::count::<S>(block as *mut u8, size);
        }
    }
    if is_candidate(block, size) {
        candidate::<S>(block, size);
    }
    block
}

/// The size is not known here, so only the index can tell that a block has no sample.
#[inline(always)]
fn free<S: Source>(block: usize, b: usize, c: usize, real: Free) {
    #[cold]
    #[inline(never)]
    extern "C-unwind" fn free_sampled<S: Source>(block: usize, b: usize, c: usize, real: Free) {
        S::ledger().forget(block);
        // SAFETY: they are the caller's own arguments.
        unsafe { real(block, b, c) }
    }
    match S::ledger().index.may_hold(block) {
        true => free_sampled::<S>(block, b, c, real),
        // SAFETY: as above.
        false => unsafe { real(block, b, c) },
    }
}

type Free = crate::handler::host_fn!((usize, usize, usize));

/// Forgets the old block. The giver of the same name, if the caller is a guest, counts the new one.
#[inline(always)]
fn resize<S: Source>(block: usize, is_emptied: bool, real: impl FnOnce() -> usize) -> usize {
    let ledger = S::ledger();
    if !ledger.index.may_hold(block) {
        return real();
    }
    // Then null does not mean that the block is still there.
    if is_emptied {
        ledger.forget(block);
    }
    ledger.resize(block, || real() as *mut u8) as usize
}

macro_rules! frees {
    ($name:literal, $source:ident, $function:literal) => {
        row!(Everyone, $name, |real, block: usize, b: usize, c: usize| {
            free::<$source>(block, b, c, real)
        })
    };
}

macro_rules! reallocates {
    ($name:literal) => {
        reallocates!($name, Malloc)
    };
    ($name:literal, $source:ident) => {
        row!(Everyone, $name, |real, block: usize, size: usize, c: usize| -> usize {
            resize::<$source>(block, size == 0, || real(block, size, c))
        })
    };
}

macro_rules! allocates {
    ($name:literal, $source:ident, |$a:ident, $b:ident| $size:expr $(, $alignment:expr)?) => {
        row!(Guests, $name, |real, $a: usize, $b: usize, c: usize| -> usize {
            allocated::<$source>(real($a, $b, c), $size)
        })
    };
}

macro_rules! duplicates {
    ($name:literal) => {
        row!(Guests, $name, |real, text: usize, most: usize| -> usize {
            match real(text, most) {
                0 => 0,
                copy => allocated::<Malloc>(copy, libc::strlen(copy as *const c_char) + 1),
            }
        })
    };
}

/// Makes the tables, and returns the wrappers that fill them.
pub(crate) fn prepare() -> Option<Wrappers> {
    // SAFETY: a ledger holds nothing but atomic integers.
    let Some(ledgers) = (unsafe { stacks::zeros::<Ledger>(LEDGERS.len()) }) else {
        note("the heap profile of guests: there was no memory for its tables");
        return None;
    };
    for ((ledger, ours), noted) in ledgers.iter().zip(&LEDGERS).zip(&NOTES.header.guest_profiles) {
        ledger.profile.stamp();
        ours.store(std::ptr::from_ref(ledger).cast_mut(), Release);
        noted.store(std::ptr::from_ref(&ledger.profile).addr(), Release);
    }
    stacks::ON_UNLOAD.set(mark_unloaded).ok();
    Some(wrappers())
}

fn mark_unloaded(loaded: &[ElfImage]) {
    for Ledger { profile, .. } in [Malloc::ledger(), Enif::ledger()] {
        for sample in profile.samples.iter().take(profile.used.load(Relaxed) as usize) {
            stacks::mark_unloaded(&sample.frames, loaded);
        }
    }
}

fn wrappers() -> Wrappers {
    let mut all = plain_wrappers!();
    all.malloc.takers.extend([
        reallocates!(c"rallocx"),
        row!(Everyone, c"reallocarray", |real, block: usize, count: usize, size: usize| -> usize {
            resize::<Malloc>(block, count == 0 || size == 0, || real(block, count, size))
        }),
    ]);
    all.malloc.givers.extend([
        allocates!(c"calloc", Malloc, |count, size| count.wrapping_mul(size)),
        allocates!(c"realloc", Malloc, |block, size| size),
        duplicates!(c"strdup"),
        duplicates!(c"strndup"),
        row!(Guests, c"reallocarray", |real, block: usize, count: usize, size: usize| -> usize {
            allocated::<Malloc>(real(block, count, size), count.wrapping_mul(size))
        }),
        row!(Guests, c"posix_memalign", |real,
                                         to: *mut usize,
                                         align: usize,
                                         size: usize|
         -> c_int {
            let error = real(to, align, size);
            if error == 0 {
                allocated::<Malloc>(to.read(), size);
            }
            error
        }),
    ]);
    all.enif.takers.push(reallocates!(c"enif_realloc", Enif));
    all.enif.takers.push(reallocates!(c"driver_realloc", Enif));
    all.enif.givers.push(allocates!(c"enif_realloc", Enif, |block, size| size));
    all
}
