//! Which modules are checked. Every library that is loaded after `init` is a guest too.

use std::ffi::OsStr;
use std::path::Path;

use once_cell::sync::OnceCell;

use super::stop::note;
use crate::base::Address;
use crate::handler::modules::{self, ElfImage};
use crate::loader::{imports, loaded};

/// How the names of the libraries that provide a whole process's `malloc` begin.
pub(super) const ALLOCATORS: &str =
    "libc.so libc.musl ld-musl libjemalloc libtcmalloc libmimalloc libsnmalloc";

/// Whether a module's file is called one of `names`, with any ending.
pub(super) fn is_named(path: &OsStr, names: &str) -> bool {
    let name = Path::new(path).file_name().unwrap_or_default().as_encoded_bytes();
    names.split(' ').any(|start| name.starts_with(start.as_bytes()))
}

/// The libraries that ran before `init`, and may have put the address of the real `free` where we cannot
/// find it. It would crash on a block of ours, so they are given none.
static LEFT_ALONE: OnceCell<Vec<Address>> = OnceCell::new();

pub(super) fn prepare() {
    let frees = [c"free", c"realloc", c"enif_free", c"enif_realloc"];
    let mut found = Vec::new();
    if !loaded::is_before_constructors() {
        loaded::each(|path, image| {
            // Our own has only just been loaded, and its variables and frames are put right.
            if is_guest(path, image) && !is_own(image) && imports::takes_address(image, &frees) {
                found.push(image.base);
            }
        });
    }
    if !found.is_empty() {
        note(
            "checks or a profile of libraries that were loaded before init and may keep a pointer to free: preload the plugin",
        );
    }
    LEFT_ALONE.set(found).ok();
}

pub(super) fn is_left_alone(image: &ElfImage) -> bool {
    LEFT_ALONE.get().is_some_and(|all| all.contains(&image.base))
}

fn is_own(image: &ElfImage) -> bool {
    modules::own().is_some_and(|own| own.base == image.base)
}

/// The executable is the host's, and so is the C library. So are the libraries that `lean` starts with,
/// since they hold all of Lean.
pub(super) fn is_guest(path: &OsStr, image: &ElfImage) -> bool {
    if is_own(image) {
        return imports::defined_in(image, c"initialize_lastgasp_plugin").is_none();
    }
    let is_host = image.base == loaded::executable()
        || is_named(path, ALLOCATORS)
        || is_named(path, "ld-linux libpthread.so libdl.so linux-vdso")
        || (modules::is_permanent(image.base) && loaded::exported(c"lean_main").is_some());
    !is_host
}
