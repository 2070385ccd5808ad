//! The instructions that Rust cannot spell. Each architecture has the same items.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub(crate) use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::*;

/// What [`call_recoverably`] runs.
pub(crate) type Task = unsafe extern "C" fn(*mut std::ffi::c_void);
