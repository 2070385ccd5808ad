//! What runs while the process is healthy: `init`, and the hooks that it leaves in place.

pub(crate) mod allocator;
#[cfg(backend)]
mod copies;
#[cfg(backend)]
mod install;
#[cfg(backend)]
pub(crate) mod live;
#[cfg(backend = "linux")]
mod memory_watch;
#[cfg(backend)]
mod panic;
#[cfg(backend = "linux")]
mod threads;
#[cfg(not(backend))]
mod unsupported;

#[cfg(all(backend, feature = "cli"))]
pub(crate) use install::report_dir;
#[cfg(not(backend))]
pub(crate) use unsupported::{install, snapshot};
#[cfg(backend)]
pub(crate) use {copies::snapshot, install::install};
