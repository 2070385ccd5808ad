//! ELF modules, as glibc and musl load them.

pub(crate) mod imports;
pub(crate) mod interpose;
pub(crate) mod loaded;
#[cfg(target_env = "gnu")]
pub(crate) mod unload;
