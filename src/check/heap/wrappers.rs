//! The wrappers of `malloc`, `new`, `enif_alloc` and their relatives.
//!
//! Only guests are given our blocks, but anyone may be handed one. So all that takes a block is wrapped
//! for everyone, the C library included, and passes on whatever is not ours.

use std::ffi::{c_char, c_int};

use super::allocator::{ALIGNMENT, Caller, live_block};
use super::arena::{self, owns};
use super::block::{Family, State, fill};
use super::{errors, policy};
use crate::check::allocators::{Wrappers, plain_wrappers};
use crate::check::redirect::{Real, Row, row};

/// For a block that we cannot serve, when it must move.
pub(super) static MALLOC: Real = Real::new();
pub(super) static ENIF_ALLOC: Real = Real::new();
pub(super) static MALLOCX: Real = Real::new();

#[inline(always)]
fn allocate(size: usize, alignment: usize, family: Family) -> Option<usize> {
    Some(Caller::if_checked()?.allocate(size, alignment.max(ALIGNMENT), family)?.start)
}

#[inline(always)]
fn free(address: usize, family: Family, function: &str) {
    if let Some(caller) = Caller::here() {
        free_as(&caller, address, family, function);
    }
}

#[inline(never)]
fn free_as(caller: &Caller, address: usize, family: Family, function: &str) {
    caller.free(address, function, State::Freed, |placed| {
        errors::require_family(placed, family, function, caller.origin);
    });
}

#[inline(always)]
fn resize(address: usize, size: usize, family: Family, function: &str, real: &Real) -> usize {
    let Some(caller) = Caller::here() else { return 0 };
    let old = live_block(address, function);
    errors::require_family(&old, family, function, caller.origin);
    // SAFETY: it is `malloc` or `enif_alloc`.
    let real =
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize) -> usize>(real.get()) };
    // SAFETY: any size will do.
    caller.resize(old, size, || unsafe { real(size) })
}

/// A function that frees its first argument. Up to two more are passed on.
macro_rules! frees {
    ($name:literal, $family:ident, $function:literal) => {
        row!(Everyone, $name, |real, address: usize, second: usize, third: usize| {
            if owns(address) {
                free(address, Family::$family, $function)
            } else {
                real(address, second, third)
            }
        })
    };
}

/// A function that allocates. `$size` and `$alignment` are made from its first two arguments.
macro_rules! allocates {
    ($name:literal, $family:ident, |$first:ident, $second:ident| $size:expr, $alignment:expr) => {
        row!(Guests, $name, |real, $first: usize, $second: usize, third: usize| -> usize {
            // It is jumped to, so the other calls save no register, and stacks have no frame more.
            #[cfg_attr(debug_assertions, inline(always))]
            #[cfg_attr(not(debug_assertions), inline(never))]
            unsafe extern "C-unwind" fn candidate(
                $first: usize,
                $second: usize,
                third: usize,
        real: crate::handler::host_fn!((usize, usize, usize) -> usize),
            ) -> usize {
                let alignment = usize::max($alignment, ALIGNMENT);
                match Caller::if_admitted()
                    .and_then(|it| it.allocate($size, alignment, Family::$family))
                {
                    Some(placed) => placed.start,
                    None => real($first, $second, third),
                }
            }
            match policy::is_candidate() {
                true => candidate($first, $second, third, real),
                false => real($first, $second, third),
            }
        })
    };
}

macro_rules! reallocates {
    ($name:literal) => {
        row!(Everyone, $name, |real, address: usize, size: usize| -> usize {
            match owns(address) {
                false => real(address, size),
                // glibc frees it, and musl does not.
                true if size == 0 && cfg!(target_env = "gnu") => {
                    free(address, Family::Malloc, "realloc");
                    0
                }
                true => resize(address, size, Family::Malloc, "realloc", &MALLOC),
            }
        })
    };
}

macro_rules! measures {
    ($name:literal) => {
        row!(Everyone, $name, |real, address: usize, b: usize, c: usize, d: usize| -> usize {
            if owns(address) {
                live_block(address, "malloc_usable_size").size()
            } else {
                real(address, b, c, d)
            }
        })
    };
}

pub(super) fn all() -> Wrappers {
    let mut all = plain_wrappers!();
    all.malloc.takers.extend(malloc_takers());
    all.malloc.givers.extend(malloc_givers());
    all.enif.takers.extend(enif_takers());
    all.enif.givers.extend(enif_givers());
    all
}

fn malloc_takers() -> Vec<Row> {
    vec![
        measures!(c"malloc_usable_size"),
        measures!(c"sallocx"),
        measures!(c"xallocx"),
        measures!(c"mi_usable_size"),
        measures!(c"tc_malloc_size"),
        row!(Everyone, c"reallocarray", |real,
                                         address: usize,
                                         count: usize,
                                         size: usize|
         -> usize {
            match count.checked_mul(size).filter(|_| owns(address)) {
                Some(size) => resize(address, size, Family::Malloc, "reallocarray", &MALLOC),
                None => real(address, count, size),
            }
        }),
        row!(Everyone, c"rallocx", |real, address: usize, size: usize, flags: c_int| -> usize {
            if !owns(address) {
                return real(address, size, flags);
            }
            let mallocx: unsafe extern "C" fn(usize, c_int) -> *mut u8 =
                std::mem::transmute(MALLOCX.get());
            let (old, new) = (live_block(address, "rallocx"), mallocx(size, flags));
            if !new.is_null() {
                new.copy_from(address as _, size.min(old.size()));
                free(address, Family::Malloc, "rallocx");
            }
            new as usize
        }),
    ]
}

fn malloc_givers() -> Vec<Row> {
    vec![
        row!(Guests, c"calloc", |real, count: usize, size: usize| -> usize {
            let total = count.saturating_mul(size);
            let Some(address) = allocate(total, ALIGNMENT, Family::Malloc) else {
                return real(count, size);
            };
            // A guarded block's pages are new, and stay untouched.
            if !arena::Slot::place_of(address).0.is_guarded() {
                fill(address..address + total, 0);
            }
            address
        }),
        row!(Guests, c"posix_memalign", |real,
                                         result: *mut usize,
                                         alignment: usize,
                                         size: usize|
         -> c_int {
            let is_valid = alignment.is_power_of_two() && alignment >= size_of::<usize>();
            match if is_valid { allocate(size, alignment, Family::Malloc) } else { None } {
                Some(address) => result.write(address),
                None => return real(result, alignment, size),
            }
            0
        }),
        row!(Guests, c"realloc", |real, address: usize, size: usize| -> usize {
            let new = if address == 0 { allocate(size, ALIGNMENT, Family::Malloc) } else { None };
            new.unwrap_or_else(|| real(address, size))
        }),
        row!(Guests, c"strdup", |real, text: *const c_char| -> usize {
            duplicate(text, usize::MAX).unwrap_or_else(|| real(text))
        }),
        row!(Guests, c"strndup", |real, text: *const c_char, most: usize| -> usize {
            duplicate(text, most).unwrap_or_else(|| real(text, most))
        }),
    ]
}

/// # Safety
/// That of `strndup`.
#[inline(always)]
unsafe fn duplicate(text: *const c_char, most: usize) -> Option<usize> {
    let caller = Caller::if_checked()?;
    // SAFETY: the caller vouches for the text, and the block has room for it and a NUL.
    unsafe {
        let len = libc::strnlen(text, most.min(isize::MAX as usize));
        let copy = caller.allocate(len + 1, ALIGNMENT, Family::Malloc)?.start as *mut c_char;
        copy.copy_from(text, len);
        copy.add(len).write(0);
        Some(copy as usize)
    }
}

fn enif_takers() -> Vec<Row> {
    macro_rules! reallocates {
        ($name:literal, $function:literal) => {
            row!(Everyone, $name, |real, address: usize, size: usize| -> usize {
                if owns(address) {
                    resize(address, size, Family::Enif, $function, &ENIF_ALLOC)
                } else {
                    real(address, size)
                }
            })
        };
    }
    vec![
        reallocates!(c"enif_realloc", "enif_realloc"),
        reallocates!(c"driver_realloc", "driver_realloc"),
    ]
}

fn enif_givers() -> Vec<Row> {
    vec![row!(Guests, c"enif_realloc", |real, address: usize, size: usize| -> usize {
        let new = if address == 0 { allocate(size, ALIGNMENT, Family::Enif) } else { None };
        new.unwrap_or_else(|| real(address, size))
    })]
}
