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

    #[inline(never)]
    fn read_u32(&self, address: Address) -> Option<u32> {
        let mut bytes = [0; 4];
        self.read(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn read_address(&self, address: Address) -> Option<Address> {
        self.read_u64(address).map(Address)
    }

    /// Copies a C string, or as much as fits, and returns its length.
    fn read_string(&self, address: Address, room: &mut [u8]) -> usize {
        let mut len = 0usize;
        // Aligned reads stay out of the page after the string. A fault there would stop a debugger.
        let misaligned = (address.0.wrapping_neg() % 256) as usize;
        let (first, rest) =
            room.split_at_mut_checked(misaligned.min(room.len())).unwrap_or_default();
        for chunk in [first].into_iter().chain(rest.chunks_mut(256)) {
            let read = self.read_some(address + len as u64, chunk);
            let text = chunk.iter().take(read).take_while(|&&byte| byte != 0).count();
            len = len.wrapping_add(text);
            if text < chunk.len() {
                break;
            }
        }
        len
    }
}
