//! The reads of [`Memory`] that allocate.

use super::{Address, Memory};

pub(crate) trait MemoryExt: Memory {
    /// Up to `limit` bytes: fewer where readable memory ends.
    fn read_up_to(&self, address: Address, limit: usize) -> Vec<u8> {
        let mut bytes = vec![0; limit];
        let count = self.read_some(address, &mut bytes);
        bytes.truncate(count);
        bytes
    }

    /// The bytes before the first NUL, if there is one within `limit` bytes.
    fn read_c_string(&self, address: Address, limit: usize) -> Option<Vec<u8>> {
        let mut bytes = self.read_up_to(address, limit);
        bytes.truncate(bytes.iter().position(|&byte| byte == 0)?);
        Some(bytes)
    }
}

impl<T: Memory + ?Sized> MemoryExt for T {}
