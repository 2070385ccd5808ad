//! This process's memory, while it is healthy.

use crate::base::{Address, Memory};

/// Memory that the caller knows to be mapped: the headers of loaded modules, what they point at, and
/// its own stack.
pub(crate) struct Mapped;

impl Memory for Mapped {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        // SAFETY: only the loader's own structures and the thread's stack are read through this type.
        unsafe { core::ptr::copy(address.0 as *const u8, buffer.as_mut_ptr(), buffer.len()) };
        buffer.len()
    }
}
