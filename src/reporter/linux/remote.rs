//! The memory of the process under report, from the reporter.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;

use crate::handler::launch::MEMORY_FD;
use crate::handler::os::{self, File, syscall};
use crate::process::{Address, Memory};

/// Its `/proc/PID/mem`, which the supervisor opened for us. This reads even guard pages, as zeros.
pub(super) struct MemoryFile;

impl Memory for MemoryFile {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        std::mem::ManuallyDrop::new(File(MEMORY_FD)).read_at(buffer, address.0).unwrap_or(0)
    }
}

/// A seccomp filter may answer a call with a signal, or kill outright. So under one, a child tries first.
pub(super) fn is_lethal(call: fn() -> bool) -> bool {
    if !os::has_seccomp_filter() {
        return false;
    }
    // SAFETY: this process has one thread, and the child only makes the call.
    match unsafe { syscall!(SYS_clone, libc::SIGCHLD) } {
        Ok(0) => {
            os::set_default_action(libc::SIGSYS);
            call();
            os::exit(0)
        }
        Ok(child) => os::wait_for_child(child as i32, 0).is_ok_and(|(_, status)| status != 0),
        Err(_) => false,
    }
}

/// From this size on, a read is part of a long stack. [`MemoryFile`] copies everything twice.
const BULK: usize = 64 << 10;

fn read_directly(thread: u64, address: Address, buffer: &mut [u8]) -> Option<usize> {
    let ours = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let theirs = libc::iovec { iov_base: address.0 as *mut _, ..ours };
    // SAFETY: the kernel keeps to the buffer.
    unsafe { syscall!(SYS_process_vm_readv, thread, &raw const ours, 1, &raw const theirs, 1, 0) }
        .ok()
}

const PAGE: usize = 4096;
const CACHED_PAGES: usize = 256;

type Page = (Address, Vec<u8>);

/// Keeps recent pages, since unwinders and hosts read a word at a time, and refuses what the process
/// itself could not read.
pub(super) struct Cached {
    source: Box<dyn Memory>,
    /// A thread of the process, if `source` is that process's own memory.
    thread: Option<u64>,
    may_read_directly: OnceCell<bool>,
    forbidden: RefCell<Vec<Range<Address>>>,
    /// By page number, modulo their count. A page that could not be read is empty.
    pages: RefCell<Vec<Option<Page>>>,
}

impl Cached {
    pub fn new(source: Box<dyn Memory>, thread: Option<u64>) -> Self {
        Self {
            source,
            thread,
            may_read_directly: OnceCell::new(),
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
            len if len >= BULK && self.read_in_bulk(address, &mut buffer[..len]) == Some(len) => {
                len
            }
            len => self.source.read_some(address, &mut buffer[..len]),
        }
    }

    fn read_in_bulk(&self, address: Address, buffer: &mut [u8]) -> Option<usize> {
        let is_safe = || !is_lethal(|| read_directly(0, Address(0), &mut []).is_some());
        let thread = self.thread.filter(|_| *self.may_read_directly.get_or_init(is_safe))?;
        read_directly(thread, address, buffer)
    }
}

impl Memory for Cached {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let offset = address.0 as usize % PAGE;
        if offset + buffer.len() > PAGE {
            return self.read_source(address, buffer);
        }
        let start = address - offset as u64;
        let Ok(mut pages) = self.pages.try_borrow_mut() else {
            // A step was abandoned in the middle of a read.
            return self.read_source(address, buffer);
        };
        let slot = &mut pages[start.0 as usize / PAGE % CACHED_PAGES];
        if slot.as_ref().is_none_or(|(held, _)| *held != start) {
            let mut bytes = slot.take().map(|(_, bytes)| bytes).unwrap_or_default();
            bytes.resize(PAGE, 0);
            let len = self.read_source(start, &mut bytes);
            bytes.truncate(len);
            *slot = Some((start, bytes));
        }
        let bytes = slot.as_ref().and_then(|(_, bytes)| bytes.get(offset..));
        crate::base::text::copy(buffer, bytes.unwrap_or_default())
    }
}
