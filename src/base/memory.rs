//! Reads of another process's memory that need no heap.

use super::Address;

/// Read access to the memory of the process under study. No address can make a read fault.
pub(crate) trait Memory {
    /// Copies as many bytes as are readable from `address` on, and returns how many that was.
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize;

    /// Fills `buffer`, or fails.
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        (self.read_some(address, buffer) == buffer.len()).then_some(())
    }

    fn read_u64(&self, address: Address) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn read_u32(&self, address: Address) -> Option<u32> {
        let mut bytes = [0; 4];
        self.read(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn read_address(&self, address: Address) -> Option<Address> {
        self.read_u64(address).map(Address)
    }
}
