//! How the reporter starts on Linux, and reads a process through ptrace and `/proc`.

pub(super) mod busiest;
mod maps;
pub(crate) mod memory;
pub(super) mod pressure;
mod remote;
mod start;
mod target;
mod threads;

use std::path::Path;

pub(crate) use start::launcher;
pub(crate) use target::Target;
pub(crate) use threads::{Stopped, id_in_namespace};

use crate::watch::memory::own;

/// Tells a running process from any other that had or will have its id.
#[cfg(feature = "cli")]
pub(crate) fn process_instance(pid: u32) -> Option<String> {
    instance_at(Path::new(&format!("/proc/{pid}")))
}

fn instance_at(proc_dir: &Path) -> Option<String> {
    own::instance_from(&std::fs::read(proc_dir.join("stat")).ok()?)
        .map(|instance| instance.to_string())
}
