//! The NIF of the module `second`. Its entry is built by hand, as Rustler's has no `upgrade`.

use std::ffi::{c_int, c_void};
use std::hint::black_box;

use rustler::sys::{ErlNifEntry, ErlNifEnv, ErlNifFunc, ErlNifTerm};

/// All that Rustler's `allocator` feature does. Cargo would turn the feature on for the example too.
#[global_allocator]
static ALLOCATOR: rustler::EnifAllocator = rustler::EnifAllocator;

type Private = *mut *mut c_void;

#[unsafe(no_mangle)]
extern "C" fn nif_init() -> &'static ErlNifEntry {
    let crash = ErlNifFunc { name: c"crash".as_ptr(), arity: 1, function: crash, flags: 0 };
    let mut entry = ErlNifEntry::new(c"second", Box::leak(Box::new([crash])), load);
    entry.upgrade = Some(upgrade);
    Box::leak(Box::new(entry))
}

extern "C" fn load(_: *mut ErlNifEnv, _: Private, _: ErlNifTerm) -> c_int {
    let failed = lastgasp::init().is_err();
    lastgasp::annotate("second", "loaded");
    failed.into()
}

extern "C" fn upgrade(env: *mut ErlNifEnv, new: Private, _: Private, info: ErlNifTerm) -> c_int {
    let failed = load(env, new, info);
    lastgasp::annotate("upgraded", "yes");
    failed
}

extern "C" fn crash(_: *mut ErlNifEnv, _: c_int, _: *const ErlNifTerm) -> ErlNifTerm {
    // SAFETY: none; the pointer is null.
    unsafe { *black_box(std::ptr::null::<ErlNifTerm>()) }
}
