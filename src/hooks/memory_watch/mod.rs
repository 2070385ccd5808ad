//! Writes a report shortly before the kernel's OOM killer strikes, since its signal cannot be caught.
//!
//! One thread does it all, and never allocates.

mod alarm;
mod alert;
mod gauge;
mod grower;
mod history;
mod host;
mod pace;
mod watcher;

pub(super) use watcher::Watcher;
