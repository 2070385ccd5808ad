//! The VM's structures are read as arrays of 64-bit words.

use crate::process::{Address, Memory, MemoryExt};

/// Exactly `N` words. It allocates nothing.
#[inline(never)]
pub(super) fn read<const N: usize>(memory: &dyn Memory, address: Address) -> Option<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    memory.read(address, bytes.as_flattened_mut())?;
    Some(bytes.map(u64::from_le_bytes))
}

/// Up to `count` words: fewer where readable memory ends.
#[inline(never)]
pub(super) fn read_up_to(memory: &dyn Memory, address: Address, count: usize) -> Vec<u64> {
    let bytes = memory.read_up_to(address, count * 8);
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// The address of word `index` of the array at `start`.
pub(super) fn at(start: Address, index: u64) -> Address {
    start + index.wrapping_mul(8)
}
