//! The modules of this process while it is healthy, and their import tables. Each system has the same items.

#[cfg_attr(backend = "linux", path = "linux/mod.rs")]
#[cfg_attr(backend = "macos", path = "macos/mod.rs")]
mod system;

pub(crate) use system::*;
