//! What the checks keep for each thread.
//!
//! It hangs on a pthread key. `thread_local!` may call `malloc`, and is gone once our library is unloaded.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::stacks::{SHORTCUTS, Shortcut};
use crate::base::{Address, Check, Memory};
use crate::handler::mapped::Mapped;
use crate::handler::os::{self, syscall};
use crate::handler::{dispositions, machine};
use crate::hosts::beam::place_of_current_process;

static KEY: AtomicU32 = AtomicU32::new(0);
const RECORD: usize = size_of::<Thread>() + SHORTCUTS * size_of::<Shortcut>();
static HAS_SHORTCUTS: AtomicBool = AtomicBool::new(false);
static HAS_KEY: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(crate) struct Thread {
    id: Cell<u32>,
    is_busy: Cell<bool>,
    /// On a scheduler of the BEAM, where it keeps the address of the process that it runs.
    current_process: Cell<Option<Address>>,
    /// They follow the record. There are none with `sample`, which has little memory and takes few stacks.
    pub(super) shortcuts: &'static [Cell<Shortcut>],
    pub(super) heap: super::heap::PerThread,
    pub(super) nif: super::nif::PerThread,
}

pub(super) fn prepare(mode: Check) -> Option<()> {
    HAS_SHORTCUTS.store(mode == Check::On, Relaxed);
    let mut key = 0;
    // SAFETY: our code stays in memory for good.
    (unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) } == 0).then_some(())?;
    KEY.store(key, Relaxed);
    HAS_KEY.store(true, Relaxed);
    Some(())
}

/// The calling thread's record, which must not be kept beyond the call. `None` if there is no memory.
#[inline]
pub(crate) fn current() -> Option<&'static Thread> {
    existing().or_else(create)
}

#[inline]
fn existing() -> Option<&'static Thread> {
    // SAFETY: the key holds null or this thread's record, which lives until the thread ends.
    unsafe { libc::pthread_getspecific(KEY.load(Relaxed)).cast::<Thread>().as_ref() }
}

#[cold]
fn create() -> Option<&'static Thread> {
    let record = os::map_pages(RECORD).ok()? as *mut Thread;
    // SAFETY: the pages are new, and large enough.
    let thread = unsafe {
        let count = if HAS_SHORTCUTS.load(Relaxed) { SHORTCUTS } else { 0 };
        let shortcuts = std::slice::from_raw_parts(record.add(1).cast(), count);
        record.write(Thread { shortcuts, ..Thread::default() });
        if libc::pthread_setspecific(KEY.load(Relaxed), record.cast()) != 0 {
            os::unmap_pages(record as usize, RECORD);
            return None;
        }
        &*record
    };
    thread.id.set(os::thread_id() as u32);
    if dispositions::IS_BEAM.load(Relaxed) {
        let place = thread.busy(|| place_of_current_process(&Probed, machine::thread_pointer()));
        thread.current_process.set(place.flatten());
    }
    Some(thread)
}

unsafe extern "C" fn on_exit(record: *mut c_void) {
    // SAFETY: `create` made it, and the key no longer leads to it.
    unsafe {
        record.cast::<Thread>().drop_in_place();
        os::unmap_pages(record as usize, RECORD);
    }
}

/// The thread that goes on in the child has a new id.
pub(crate) extern "C" fn after_fork() {
    super::heap::after_fork();
    super::stacks::IS_FORKED.store(true, Relaxed);
    if let Some(thread) = HAS_KEY.load(Relaxed).then(existing).flatten() {
        thread.id.set(os::thread_id() as u32);
    }
}

impl Thread {
    pub fn id(&self) -> u32 {
        self.id.get()
    }

    pub fn is_scheduler(&self) -> bool {
        self.current_process.get().is_some()
    }

    /// The pid of the Erlang process that runs on this thread now, as a term; otherwise 0.
    #[inline]
    pub fn erlang_process(&self) -> u64 {
        let process = self.current_process.get().and_then(|place| Mapped.read_address(place));
        process.filter(|process| process.0 != 0).and_then(|it| Mapped.read_u64(it)).unwrap_or(0)
    }

    /// Runs our own work, whose allocations are not checked. `None` if the thread is in such work already.
    #[inline]
    pub fn busy<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        if self.is_busy.replace(true) {
            return None;
        }
        let result = work();
        self.is_busy.set(false);
        Some(result)
    }
}

/// Asks the kernel, which answers EFAULT where we would fault.
pub(super) fn is_readable(address: Address) -> bool {
    const UNLIKELY: u32 = 0x9e37_79b9;
    let (wait, no_time) = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, [0u64; 2]);
    // SAFETY: it reads one word, and waits for no time.
    let answer = unsafe { syscall!(SYS_futex, address.0 & !3, wait, UNLIKELY, no_time.as_ptr()) };
    matches!(answer, Err(libc::EAGAIN | libc::ETIMEDOUT))
}

/// This process's memory, for addresses that may be none.
struct Probed;

impl Memory for Probed {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let (page, len) = (os::page_size(), buffer.len() as u64);
        let mut pages = (os::page_of(address.0)..address.0.saturating_add(len)).step_by(page as _);
        let hole = pages.find(|&page| !is_readable(Address(page)));
        let readable = hole.map_or(len, |hole| hole.saturating_sub(address.0));
        if readable == 0 { 0 } else { Mapped.read_some(address, &mut buffer[..readable as usize]) }
    }
}
