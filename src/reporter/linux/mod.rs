//! How the reporter starts on Linux, and reads a process through ptrace and `/proc`.

#[cfg(feature = "cli")]
mod attach;
pub(super) mod busiest;
pub(super) mod holders;
#[cfg(feature = "cli")]
pub(crate) mod landmarks;
mod maps;
pub(crate) mod memory;
pub(super) mod pressure;
mod remote;
pub(super) mod shortcut;
mod start;
mod target;
mod threads;

#[cfg(feature = "cli")]
pub(crate) use attach::attach;
pub(crate) use start::launcher;
pub(crate) use target::Target;
pub(crate) use threads::{Stopped, id_in_namespace};

use crate::watch::memory::own;

/// Tells a running process from any other that had or will have its id.
pub(crate) fn process_instance(pid: u32) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    own::instance_from(&stat).map(|instance| instance.to_string())
}
