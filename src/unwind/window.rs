//! Stack memory, read a window at a time so that a frame costs no system call.

use crate::process::{Address, Memory};

const SMALLEST: usize = 2 << 10;
/// Small enough to stay in the processor's cache between the copy and the walk.
const LARGEST: usize = 128 << 10;
/// A frame's saved registers lie just below the return address, which is read first.
const LOOK_BEHIND: u64 = 128;

pub(super) struct Window<'a> {
    memory: &'a dyn Memory,
    start: Address,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, start: Address(0), bytes: Vec::new() }
    }

    #[inline]
    pub fn word(&mut self, address: Address) -> Option<u64> {
        self.held(address).or_else(|| self.slide_to(address))
    }

    #[inline]
    fn held(&self, address: Address) -> Option<u64> {
        let rest = self.bytes.get(usize::try_from(address - self.start).ok()?..)?;
        rest.first_chunk().copied().map(u64::from_le_bytes)
    }

    #[cold]
    fn slide_to(&mut self, address: Address) -> Option<u64> {
        // Grows while the walk climbs steadily; most stacks end within the first window.
        let doubled = self.bytes.len() * 2;
        let climbing = address - self.start < doubled as u64;
        let size = if climbing { doubled.clamp(SMALLEST, LARGEST) } else { SMALLEST };
        [address - LOOK_BEHIND, address].into_iter().find_map(|start| {
            self.start = start;
            self.bytes.resize(size, 0);
            let count = self.memory.read_some(start, &mut self.bytes);
            self.bytes.truncate(count);
            self.held(address)
        })
    }
}
