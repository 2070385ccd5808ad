//! Heap errors: overflow, underflow, use after free, and double or mismatched frees.

use super::thread::Thread;

/// The wrapper of a NIF calls this first, with the environment that the NIF is given.
pub(super) fn call_begins(_thread: &Thread, _env: usize) {}

/// And this as soon as the NIF has returned, while its environment is still valid.
pub(super) fn call_returns(_thread: &Thread) {}
