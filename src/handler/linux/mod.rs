//! The handler's Linux half.

pub(crate) mod adopt;
pub(crate) mod doorbell;
pub(crate) mod hold;
pub(crate) mod launch;
#[cfg_attr(target_arch = "x86_64", path = "machine_x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "machine_aarch64.rs")]
pub(crate) mod machine;
pub(crate) mod modules;
pub(crate) mod names;
pub(crate) mod os;
pub(crate) mod signals;
pub(crate) mod tables;

pub(crate) use launch::Launcher;
