//! Everything that runs inside a signal handler: no heap, no lock, no panic.
//!
//! The lints below refuse the ways to panic, and `tests/no_harm.rs` watches a real crash for
//! allocations and system calls. Healthy code may call in here; nothing in here calls out, except
//! for the plain data types of `process`, `config` and `report`.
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
pub(crate) mod notes;
pub(crate) mod text;
pub(crate) mod time;

#[cfg(backend)]
mod chain;
#[cfg(backend)]
pub(crate) mod context;
#[cfg(backend)]
pub(crate) mod cpu;
#[cfg(any(backend = "macos", all(backend, test)))]
pub(crate) mod darwin;
#[cfg(backend)]
pub(crate) mod directory;
#[cfg(backend)]
pub(crate) mod dispositions;
#[cfg(backend)]
mod failure;
#[cfg(backend)]
pub(crate) mod guard;
#[cfg(backend)]
pub(crate) mod incident;
#[cfg(backend)]
pub(crate) mod last_words;
#[cfg(backend = "linux")]
mod linux;
#[cfg(backend = "macos")]
mod macos;
#[cfg(backend)]
mod posix;
#[cfg(backend)]
pub(crate) mod pressure;
#[cfg(backend)]
pub(crate) mod privacy;
#[cfg(backend)]
mod reading;
#[cfg(backend)]
pub(crate) mod signal_stacks;
#[cfg(backend)]
mod sketch;
#[cfg(backend)]
mod small_dump;
#[cfg(backend)]
pub(crate) mod stage0;
#[cfg(backend)]
pub(crate) mod vm_stderr;
#[cfg(backend)]
pub(crate) mod walk;

#[cfg(backend)]
pub(crate) use failure::Failure;
#[cfg(backend = "linux")]
pub(crate) use linux::*;
#[cfg(backend = "macos")]
pub(crate) use macos::*;

/// The type of a host's function that may unwind through us, as `pthread_exit` does. Under
/// `panic = "abort"`, a call to a `C-unwind` function would turn that into an abort.
#[cfg(all(backend, panic = "unwind"))]
macro_rules! host_fn {
    ($($signature:tt)*) => { unsafe extern "C-unwind" fn $($signature)* };
}
#[cfg(all(backend, not(panic = "unwind")))]
macro_rules! host_fn {
    ($($signature:tt)*) => { unsafe extern "C" fn $($signature)* };
}
#[cfg(backend)]
pub(crate) use host_fn;
