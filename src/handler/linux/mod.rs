//! The handler's Linux half.

pub(crate) mod adopt;
pub(crate) mod blocked;
pub(crate) mod child;
pub(crate) mod hold;
pub(crate) mod kernel_files;
pub(crate) mod launch;
pub(crate) mod limits;
#[cfg_attr(target_arch = "x86_64", path = "machine_x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "machine_aarch64.rs")]
pub(crate) mod machine;
pub(crate) mod masks;
pub(crate) mod modules;
pub(crate) mod os;
pub(crate) mod own_file;
pub(crate) mod own_threads;
pub(crate) mod program;
mod room;
pub(crate) mod seccomp;
pub(crate) mod signals;
pub(crate) mod stuck;
pub(crate) mod tables;
pub(crate) mod tracing;
pub(crate) mod valgrind;

pub(crate) use launch::Launcher;
pub(crate) use own_threads::with_hosts_descriptors;
