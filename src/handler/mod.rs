//! Everything that runs inside a signal handler: no heap, no lock, no panic.
//!
//! The lints below refuse the ways to panic, `tests/support/no_std.rs` builds this folder with no
//! `std` and no heap to call, and `tests/no_harm.rs` watches a real crash for system calls.
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::string_slice,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

pub(crate) mod cause;
pub(crate) mod chain;
pub(crate) mod cpu;
#[cfg(any(backend = "macos", test))]
pub(crate) mod darwin;
pub(crate) mod directory;
pub(crate) mod dispositions;
pub(crate) mod failure;
pub(crate) mod guard;
#[cfg_attr(backend = "macos", allow(dead_code))]
pub(crate) mod hang;
pub(crate) mod incident;
pub(crate) mod last_words;
pub(crate) mod mach_codes;
pub(crate) mod mapped;
pub(crate) mod minidump;
pub(crate) mod names;
pub(crate) mod notes;
mod offers;
pub(crate) mod owner;
mod posix;
pub(crate) mod pressure;
pub(crate) mod privacy;
pub(crate) mod provisional;
mod raw_record;
mod secrets;
pub(crate) mod signal_stacks;
pub(crate) mod small_dump;
pub(crate) mod stand_ins;
pub(crate) mod standard_error;
#[cfg_attr(backend = "linux", path = "linux/mod.rs")]
#[cfg_attr(backend = "macos", path = "macos/mod.rs")]
mod system;
pub(crate) mod turn;
pub(crate) mod vm_stderr;
pub(crate) mod walk;
pub(crate) mod workspace;

pub(crate) use failure::Failure;
pub(crate) use system::*;

/// The type of a host's function that may unwind through us, as `pthread_exit` does. Under
/// `panic = "abort"`, a call to a `C-unwind` function would turn that into an abort.
#[cfg(panic = "unwind")]
macro_rules! host_fn {
    ($($signature:tt)*) => { unsafe extern "C-unwind" fn $($signature)* };
}
#[cfg(not(panic = "unwind"))]
macro_rules! host_fn {
    ($($signature:tt)*) => { unsafe extern "C" fn $($signature)* };
}
pub(crate) use host_fn;
