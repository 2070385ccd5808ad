//! The modules of this process while it is healthy, and their import tables. Each system has the same items.

#[cfg(backend = "linux")]
mod linux;
#[cfg(backend = "macos")]
mod macos;

#[cfg(backend = "linux")]
pub(crate) use linux::*;
#[cfg(backend = "macos")]
pub(crate) use macos::*;
