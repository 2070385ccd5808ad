//! The NIF of the module `second`. Its entry is built by hand, as Rustler's has no `upgrade`.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::{Barrier, Mutex};

use rustler::sys::{ErlNifEntry, ErlNifEnv, ErlNifFunc, ErlNifTerm};

/// All that Rustler's `allocator` feature does. Cargo would turn the feature on for the example too.
#[global_allocator]
static ALLOCATOR: rustler::EnifAllocator = rustler::EnifAllocator;

type Private = *mut *mut c_void;

const DIRTY_IO: u32 = 2;

#[unsafe(no_mangle)]
extern "C" fn nif_init() -> &'static ErlNifEntry {
    let crash = ErlNifFunc { name: c"crash".as_ptr(), arity: 1, function: crash, flags: 0 };
    let lock = ErlNifFunc { name: c"lock".as_ptr(), function: lock, flags: DIRTY_IO, ..crash };
    let mut entry = ErlNifEntry::new(c"second", Box::leak(Box::new([crash, lock])), load);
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

/// Takes one of two locks, as the argument says, and the other once that is taken too.
extern "C" fn lock(_: *mut ErlNifEnv, _: c_int, arguments: *const ErlNifTerm) -> ErlNifTerm {
    static LOCKS: [Mutex<()>; 2] = [const { Mutex::new(()) }; 2];
    static BOTH: Barrier = Barrier::new(2);
    // SAFETY: there is one argument, and a term is a word.
    let (term, word) = unsafe { (*arguments, *arguments.cast::<usize>()) };
    // A small integer has a tag of four bits.
    let first = word >> 4 & 1;
    let _first = LOCKS[first].lock();
    BOTH.wait();
    let _second = LOCKS[1 - first].lock();
    term
}
