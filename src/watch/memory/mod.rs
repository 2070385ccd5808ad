//! Writes a report shortly before the kernel's OOM killer strikes, since its signal cannot be caught.
//!
//! One thread does it all, and never allocates: a thread's first `malloc` costs a 64 MiB arena, and a
//! thread that we hold still may own the allocator's lock.

mod census;
mod danger;
mod gauge;
mod grower;
mod history;
mod host;
mod message;
mod neighbours;
pub(crate) mod own;
mod pace;
mod pressure_report;
mod threshold;
mod watcher;

pub(super) use watcher::Watcher;
