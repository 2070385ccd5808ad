//! What differs between operating systems, outside signal handlers. Each has the same items.

#[cfg(backend = "linux")]
mod linux;
#[cfg(backend = "macos")]
mod macos;
mod private_heap;
mod steps;
mod terminal;
pub(crate) mod vm_stdio;

#[cfg(backend = "linux")]
pub(crate) use linux::*;
#[cfg(backend = "macos")]
pub(crate) use macos::*;
