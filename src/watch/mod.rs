//! What runs while the process is healthy: the allocator, the panic hook, the memory watcher, snapshots.

pub(crate) mod allocator;
#[cfg(backend = "linux")]
pub(crate) mod hangs;
#[cfg(backend)]
pub(crate) mod live;
#[cfg(backend = "linux")]
pub(crate) mod memory;
#[cfg(backend)]
pub(crate) mod panic;
#[cfg(backend = "linux")]
pub(crate) mod threads;
