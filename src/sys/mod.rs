//! What differs between operating systems, outside signal handlers. Each has the same items.

#[cfg(backend = "linux")]
mod linux;

#[cfg(backend = "linux")]
pub(crate) use linux::*;
