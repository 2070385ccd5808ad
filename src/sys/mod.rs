//! What differs between operating systems, outside signal handlers. Each has the same items.

#[cfg(backend = "linux")]
mod linux;
mod private_heap;
mod steps;
mod thread_start;

#[cfg(backend = "linux")]
pub(crate) use linux::*;
