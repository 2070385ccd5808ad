//! The one interface between capture and analysis.

use super::Address;

/// Read access to the memory of the process under study. No address can make a read fault.
pub(crate) trait Memory {
    /// Copies as many bytes as are readable from `address` on, and returns how many that was.
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize;

    /// Fills `buffer`, or fails.
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        (self.read_some(address, buffer) == buffer.len()).then_some(())
    }

    /// Up to `limit` bytes: fewer where readable memory ends.
    fn read_up_to(&self, address: Address, limit: usize) -> Vec<u8> {
        let mut bytes = vec![0; limit];
        let count = self.read_some(address, &mut bytes);
        bytes.truncate(count);
        bytes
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

    /// The bytes before the first NUL, if there is one within `limit` bytes.
    fn read_c_string(&self, address: Address, limit: usize) -> Option<Vec<u8>> {
        let mut bytes = self.read_up_to(address, limit);
        bytes.truncate(bytes.iter().position(|&byte| byte == 0)?);
        Some(bytes)
    }
}
