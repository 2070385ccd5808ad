//! From a thread to its `ErtsSchedulerData`.

use std::ops::Range;

use super::words;
use crate::base::darwin::KEY_VALUES;
use crate::process::{Address, Memory, Os};

/// Thread-local data and the C library's record of the thread are this close to the thread pointer.
const THREAD_DATA_REACH: u64 = 2560;

/// The word of `current_process` in `ErtsSchedulerData` (`erl_process.h`, OTP 25 to 29).
#[cfg(backend = "linux")]
pub(super) const CURRENT_PROCESS: u64 = 21;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SchedulerKind {
    Normal,
    DirtyCpu,
    DirtyIo,
}

pub(super) struct Scheduler {
    pub kind: SchedulerKind,
    /// Its `ErtsSchedulerRegisters`. The JIT keeps a normal scheduler's on the thread's stack.
    pub registers: Address,
    pub process: Option<Address>,
    pub in_nif: bool,
}

/// A scheduler keeps a pointer to its data in a thread-specific slot, the same in every thread.
#[derive(Default)]
pub(super) struct Schedulers {
    /// From the start of the thread's data, once known.
    slot: Option<u64>,
}

impl Schedulers {
    pub fn of_thread(
        &mut self,
        os: Os,
        memory: &dyn Memory,
        thread_pointer: Address,
    ) -> Option<Scheduler> {
        let pointer = Address(thread_pointer.0 & !7);
        let Range { start, end } = match os {
            Os::Linux => pointer - THREAD_DATA_REACH..pointer + THREAD_DATA_REACH,
            Os::MacOs => pointer + KEY_VALUES.start..pointer + KEY_VALUES.end,
        };
        let near = thread_pointer - 2 * THREAD_DATA_REACH..thread_pointer + 2 * THREAD_DATA_REACH;
        let read = |data| Scheduler::read(memory, Address(data), &near);
        if let Some(slot) = self.slot {
            return read(memory.read_u64(words::at(start, slot))?);
        }
        let slots = words::read_up_to(memory, start, (end - start) as usize / 8);
        // From the top, because below the thread's data is its stack, with copies of the pointer.
        let mut slots = slots.into_iter().enumerate().rev();
        let (slot, scheduler) = slots.find_map(|(slot, word)| Some((slot, read(word)?)))?;
        self.slot = Some(slot as u64);
        Some(scheduler)
    }
}

/// Where the scheduler on a thread keeps the address of the process that it runs.
#[cfg(checks)]
pub(crate) fn place_of_current_process(
    memory: &dyn Memory,
    thread_pointer: Address,
) -> Option<Address> {
    let mut schedulers = Schedulers::default();
    schedulers.of_thread(Os::Linux, memory, thread_pointer)?;
    let start = Address(thread_pointer.0 & !7) - THREAD_DATA_REACH;
    Some(words::at(memory.read_address(words::at(start, schedulers.slot?))?, CURRENT_PROCESS))
}

impl Scheduler {
    /// For a thread with no known thread pointer, whose thread-local data is a little above `start`.
    pub fn above_stack(memory: &dyn Memory, start: Address) -> Option<Self> {
        /// Less than the smallest stack of a scheduler, so that the next thread's data is out of reach.
        const REACH: u64 = 32 << 10;
        let slots = words::read_up_to(memory, start, REACH as usize / 8);
        slots
            .into_iter()
            .find_map(|data| Self::read(memory, Address(data), &(start..start + REACH)))
    }

    /// `None` unless its `pthread_t` is in `thread_data`. The fields are from `erl_process.h`, OTP 25 to 29.
    pub fn read(memory: &dyn Memory, data: Address, thread_data: &Range<Address>) -> Option<Self> {
        if data.0 < 1 << 16 || !data.0.is_multiple_of(64) {
            return None;
        }
        let fields: [u64; 27] = words::read(memory, data)?;
        let [registers, _, _, _, pthread, .., process, kind, number, dirty_number, _, nif] = fields;
        let is_ours = thread_data.contains(&Address(pthread));
        let kind = match (kind as u32, number, dirty_number) {
            (0, 1..=1024, 0) => SchedulerKind::Normal,
            (1, 0, 1..=1024) => SchedulerKind::DirtyCpu,
            (2, 0, 1..=1024) => SchedulerKind::DirtyIo,
            _ => return None,
        };
        is_ours.then_some(Self {
            kind,
            registers: Address(registers),
            process: (process != 0).then_some(Address(process)),
            in_nif: nif != 0,
        })
    }
}

impl SchedulerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Normal => "normal",
            Self::DirtyCpu => "dirty CPU",
            Self::DirtyIo => "dirty IO",
        }
    }
}
