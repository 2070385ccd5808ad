//! Which modules are checked. Every library that is loaded after `init` is a guest too.

use std::ffi::OsStr;
use std::path::Path;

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

/// The executable is the host's, and so is the C library. So are the libraries that `lean` starts with,
/// since they hold all of Lean.
pub(super) fn is_guest(path: &OsStr, image: &ElfImage) -> bool {
    if modules::own().is_some_and(|own| own.base == image.base) {
        return imports::defined_in(image, c"initialize_lastgasp_plugin").is_none();
    }
    image.base != loaded::executable()
        && !is_named(path, ALLOCATORS)
        && !is_named(path, "ld-linux libpthread.so libdl.so linux-vdso")
        && !(modules::is_permanent(image.base) && loaded::exported(c"lean_main").is_some())
}
