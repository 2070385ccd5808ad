//! The memory of the process under report, from the reporter.

use std::cell::RefCell;
use std::ops::Range;

use crate::handler::launch::MEMORY_FD;
use crate::handler::os::syscall;
use crate::process::{Address, Memory};

/// Its `/proc/PID/mem`, which the supervisor opened for us. This reads even guard pages, as zeros.
pub(super) struct MemoryFile;

impl Memory for MemoryFile {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        syscall!(SYS_pread64, MEMORY_FD, buffer.as_mut_ptr(), buffer.len(), address.0).unwrap_or(0)
    }
}

const PAGE: usize = 4096;
const CACHED_PAGES: usize = 256;

/// Keeps recent pages, since unwinders and hosts read a word at a time, and refuses what the process
/// itself could not read.
pub(super) struct Cached {
    source: &'static dyn Memory,
    forbidden: RefCell<Vec<Range<Address>>>,
    /// By page number, modulo their count. A page that could not be read is empty.
    pages: RefCell<Vec<Option<(Address, Vec<u8>)>>>,
}

impl Cached {
    pub fn new(source: &'static dyn Memory) -> Self {
        Self {
            source,
            forbidden: RefCell::default(),
            pages: RefCell::new(vec![None; CACHED_PAGES]),
        }
    }

    /// Forgets what was read. `forbidden` is sorted.
    pub fn reset(&self, forbidden: Vec<Range<Address>>) {
        self.forbidden.replace(forbidden);
        self.pages.borrow_mut().fill(None);
    }

    fn read_source(&self, address: Address, buffer: &mut [u8]) -> usize {
        let forbidden = self.forbidden.borrow();
        let next = forbidden.get(forbidden.partition_point(|range| range.end <= address));
        let allowed = next.map_or(u64::MAX, |range| range.start.0.saturating_sub(address.0));
        match allowed.min(buffer.len() as u64) as usize {
            0 => 0,
            len => self.source.read_some(address, &mut buffer[..len]),
        }
    }
}

impl Memory for Cached {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let offset = address.0 as usize % PAGE;
        if offset + buffer.len() > PAGE {
            return self.read_source(address, buffer);
        }
        let start = address - offset as u64;
        let mut pages = self.pages.borrow_mut();
        let slot = &mut pages[start.0 as usize / PAGE % CACHED_PAGES];
        if slot.as_ref().is_none_or(|(held, _)| *held != start) {
            let mut bytes = slot.take().map(|(_, bytes)| bytes).unwrap_or_default();
            bytes.resize(PAGE, 0);
            let len = self.read_source(start, &mut bytes);
            bytes.truncate(len);
            *slot = Some((start, bytes));
        }
        let bytes = slot.as_ref().and_then(|(_, bytes)| bytes.get(offset..));
        crate::handler::text::copy(buffer, bytes.unwrap_or_default())
    }
}
