//! Looks at which declaration each of Lean's threads is working on.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::{Seen, Slot, waits};
use crate::base::call::digest;
use crate::handler::{hang, machine, os};
use crate::hosts::lean::running::declaration;
use crate::loader::{interpose, loaded};
use crate::process::{Address, Memory};

/// Lean 4.33 has 21 words of thread-local data.
const MOST_WORDS: usize = 128;

pub(super) struct Lean {
    /// Where its thread-local data is, from a thread's pointer.
    offset: u64,
    words: usize,
    /// `IO.wait`, which users call and Lean's elaborator does not.
    io_wait: Range<Address>,
    /// A bit for each word of the data that is known to lead to a stream.
    streams: u128,
}

impl Lean {
    pub fn find() -> Option<Self> {
        /// Given a module's bias, leaves the address of this thread's data of that module.
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            found: *mut c_void,
        ) -> i32 {
            // SAFETY: the loader's own description, and our `found`.
            let (info, found) = unsafe { (&*info, &mut *found.cast::<(u64, u64)>()) };
            if info.dlpi_addr == found.0 {
                found.1 = info.dlpi_tls_data as u64;
            }
            0
        }
        let runtime = interpose::module_defining(c"lean_get_stdout")?;
        let size = runtime.segments(&crate::handler::mapped::Mapped, libc::PT_TLS).next()?.p_memsz;
        let mut found = (runtime.bias, 0);
        // SAFETY: `found` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
        let (start, length) = loaded::exported(c"lean_io_wait").unwrap_or_default();
        (found.1 != 0).then(|| Self {
            offset: Address(found.1) - machine::thread_pointer(),
            words: (size as usize / 8).min(MOST_WORDS),
            io_wait: start..start + length,
            streams: 0,
        })
    }

    pub fn look(&mut self, memory: &dyn Memory, slots: &mut Vec<Slot>) {
        let (process, threads) = (os::process_id(), hang::listed_threads());
        slots.resize(threads.len(), Slot::default());
        for ((id, pointer), slot) in threads.iter().zip(slots) {
            slot.thread = id.load(SeqCst);
            if slot.thread != 0 && os::signal_thread(process, slot.thread.into(), 0).is_ok() {
                self.see(slot, Address(pointer.load(SeqCst)) + self.offset, memory);
            } else {
                id.compare_exchange(slot.thread, 0, SeqCst, SeqCst).ok();
                (slot.seen, slot.activity) = Default::default();
            }
        }
    }

    fn see(&mut self, slot: &mut Slot, data: Address, memory: &dyn Memory) {
        let mut bytes = [[0; 8]; MOST_WORDS];
        memory.read_some(data, bytes[..self.words].as_flattened_mut());
        let words = bytes[..self.words].iter().copied().map(u64::from_le_bytes);
        // The data has the count of heartbeats. Without a new one, an idle thread is still idle, and
        // one that waited has only been woken to check on its task.
        let is_quiet =
            std::mem::replace(&mut slot.activity, digest(words.clone())) == slot.activity;
        let goes_on = slot.seen.call.is_some_and(|call| call.goes_on(memory));
        if is_quiet && (slot.seen.call.is_none() || goes_on && slot.seen.waits_for_task) {
            return;
        }
        let known = self.streams;
        let mut calls = (0u32..).zip(words).filter_map(|(index, word)| {
            let is_stream = known == 0 || known >> index & 1 == 1;
            let call = is_stream.then(|| declaration(memory, Address(word)))??;
            self.streams |= 1 << index;
            Some(call)
        });
        let call = match (goes_on, known) {
            (true, _) => slot.seen.call,
            (_, 0) => calls.reduce(|first, _| first),
            _ => calls.next(),
        };
        slot.seen =
            Seen { call, waits_for_task: goes_on && self.waits_for_task(slot.thread, memory) };
    }

    /// Whether the thread may just be waiting for earlier declarations, as `#print axioms` does.
    fn waits_for_task(&self, thread: u32, memory: &dyn Memory) -> bool {
        waits::futex(thread, memory).is_some_and(|(futex, sp)| {
            let mut stack = [[0; 8]; 64];
            memory.read_some(sp, stack.as_flattened_mut());
            let is_io_wait = |word| self.io_wait.contains(&Address(u64::from_le_bytes(word)));
            futex.mutex(memory).is_none() && !stack.into_iter().any(is_io_wait)
        })
    }
}
