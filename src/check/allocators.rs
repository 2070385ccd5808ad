//! Which functions allocate and free, and the order in which they are wrapped. The heap checks and the
//! heap profile each bring wrappers of their own.

use std::ffi::{CStr, OsStr};

use super::guests::{ALLOCATORS, is_guest, is_left_alone, is_named};
use super::redirect::{self, Row};
use super::stop::note;
use crate::handler::modules::ElfImage;
use crate::loader::loaded;

/// Only guests' calls reach a giver of blocks. Anyone may be handed a block, so all calls reach a taker.
pub(crate) struct Table {
    pub takers: Vec<Row>,
    pub givers: Vec<Row>,
}

pub(crate) struct Wrappers {
    pub malloc: Table,
    pub new: Table,
    pub enif: Table,
}

/// The functions that one of the caller's macros `frees!`, `reallocates!` and `allocates!` can wrap.
/// An alignment of 0 is the usual one.
macro_rules! plain_wrappers {
    () => {
        $crate::check::allocators::Wrappers {
            // The C library's, and those of the allocators that replace it.
            malloc: $crate::check::allocators::Table {
                takers: vec![
                    frees!(c"free", Malloc, "free"),
                    frees!(c"__libc_free", Malloc, "free"),
                    frees!(c"free_sized", Malloc, "free"),
                    frees!(c"free_aligned_sized", Malloc, "free"),
                    frees!(c"dallocx", Malloc, "free"),
                    frees!(c"sdallocx", Malloc, "free"),
                    frees!(c"mi_free", Malloc, "free"),
                    frees!(c"tc_free", Malloc, "free"),
                    reallocates!(c"realloc"),
                    reallocates!(c"__libc_realloc"),
                    reallocates!(c"mi_realloc"),
                    reallocates!(c"tc_realloc"),
                ],
                givers: vec![
                    allocates!(c"malloc", Malloc, |size, unused| size, 0),
                    allocates!(
                        c"aligned_alloc",
                        Malloc,
                        |alignment, size| size,
                        if alignment.is_power_of_two() { alignment } else { usize::MAX }
                    ),
                    allocates!(c"memalign", Malloc, |alignment, size| size, alignment),
                    allocates!(c"valloc", Malloc, |size, unused| size, $crate::handler::os::page_size() as usize),
                ],
            },
            // Plain, sized, aligned and `nothrow`.
            new: $crate::check::allocators::Table {
                takers: vec![
                    frees!(c"_ZdlPv", New, "delete"),
                    frees!(c"_ZdlPvm", New, "delete"),
                    frees!(c"_ZdlPvRKSt9nothrow_t", New, "delete"),
                    frees!(c"_ZdlPvSt11align_val_t", New, "delete"),
                    frees!(c"_ZdlPvmSt11align_val_t", New, "delete"),
                    frees!(c"_ZdlPvSt11align_val_tRKSt9nothrow_t", New, "delete"),
                    frees!(c"_ZdaPv", NewArray, "delete[]"),
                    frees!(c"_ZdaPvm", NewArray, "delete[]"),
                    frees!(c"_ZdaPvRKSt9nothrow_t", NewArray, "delete[]"),
                    frees!(c"_ZdaPvSt11align_val_t", NewArray, "delete[]"),
                    frees!(c"_ZdaPvmSt11align_val_t", NewArray, "delete[]"),
                    frees!(c"_ZdaPvSt11align_val_tRKSt9nothrow_t", NewArray, "delete[]"),
                ],
                givers: vec![
                    allocates!(c"_Znwm", New, |size, unused| size, 0),
                    allocates!(c"_ZnwmRKSt9nothrow_t", New, |size, unused| size, 0),
                    allocates!(c"_ZnwmSt11align_val_t", New, |size, alignment| size, alignment),
                    allocates!(c"_ZnwmSt11align_val_tRKSt9nothrow_t", New, |size, alignment| size, alignment),
                    allocates!(c"_Znam", NewArray, |size, unused| size, 0),
                    allocates!(c"_ZnamRKSt9nothrow_t", NewArray, |size, unused| size, 0),
                    allocates!(c"_ZnamSt11align_val_t", NewArray, |size, alignment| size, alignment),
                    allocates!(
                        c"_ZnamSt11align_val_tRKSt9nothrow_t",
                        NewArray,
                        |size, alignment| size,
                        alignment
                    ),
                ],
            },
            // The drivers' functions use the same allocator in the VM, so they take these blocks too.
            enif: $crate::check::allocators::Table {
                takers: vec![
                    frees!(c"enif_free", Enif, "enif_free"),
                    frees!(c"driver_free", Enif, "driver_free"),
                ],
                givers: vec![allocates!(c"enif_alloc", Enif, |size, unused| size, 0)],
            },
        }
    };
}
pub(crate) use plain_wrappers;

/// A call reaches the last of `layers` first.
pub(super) fn wrap(mut layers: Vec<Wrappers>) {
    // A program with an allocator of its own would free blocks by calls that no table sees.
    let has_malloc = comes_from(c"malloc", ALLOCATORS) && comes_from(c"free", ALLOCATORS);
    for layer in &mut layers {
        layer.malloc.takers.retain(|row| comes_from(row.name, ALLOCATORS));
    }
    if !(has_malloc && take_over(layers.iter().map(|it| &it.malloc), gets_malloc)) {
        note("checks or a profile of malloc and new: this program's allocator cannot be wrapped");
    } else if has_new() {
        take_over(layers.iter().map(|it| &it.new), gets_blocks);
    }
    take_over(layers.iter().map(|it| &it.enif), gets_blocks);
}

/// Otherwise `new` is seen as the `malloc` that it calls.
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
fn take_over<'a>(
    tables: impl Iterator<Item = &'a Table> + Clone,
    to: fn(&OsStr, &ElfImage) -> bool,
) -> bool {
    let is_wrapped =
        |row: &Row| redirect::definition(row.name).is_none_or(|it| it.1 == row.wrapper);
    let is_ready = tables.clone().all(|Table { takers, .. }| {
        redirect::apply(takers);
        redirect::repoint_callers(takers);
        takers.iter().all(is_wrapped)
    });
    if is_ready {
        tables.for_each(|table| redirect::apply_to(&table.givers, to));
    }
    is_ready
}
