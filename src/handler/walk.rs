//! Stage 0's unwinder: framehop over the modules that were loaded at `init`.

use std::cell::UnsafeCell;

use framehop::{CacheNative, FrameAddress, MustNotAllocateDuringUnwind, Unwinder, UnwinderNative};
use once_cell::sync::OnceCell;

use super::cpu;
use super::guard::{self, OwnMemory};
use super::reading::Reading;
use super::tables::Tables;
use crate::process::{Address, Memory, Registers};

pub(crate) static WALKER: OnceCell<Walker> = OnceCell::new();

pub(crate) struct Walker {
    pub unwinder: UnwinderNative<&'static [u8], MustNotAllocateDuringUnwind>,
    pub cache: UnsafeCell<CacheNative<MustNotAllocateDuringUnwind>>,
    pub tables: Vec<Tables>,
}

// SAFETY: only the thread whose turn it is to report touches the cache.
unsafe impl Sync for Walker {}

const MOST_FRAMES: usize = 48;

/// The innermost frames of one thread.
pub(super) struct Trace {
    addresses: [Address; MOST_FRAMES],
    len: usize,
    /// How many of them unwind tables proved. The rest are guesses.
    proved: usize,
}

impl Trace {
    /// Must run inside [`guard::attempt_on`]. A fault ends the trace where it had got to.
    pub fn of(registers: &Registers) -> Self {
        let mut trace = Self { addresses: [Address(0); MOST_FRAMES], len: 0, proved: 0 };
        // A thread that could not be stopped has no registers.
        if registers.sp().0 == 0 && registers.pc().0 == 0 {
            return trace;
        }
        trace.push(registers.pc().0, true);
        if let Some(walker) = WALKER.get() {
            guard::attempt(|| trace.extend(walker, registers));
        }
        trace
    }

    /// Each address, and whether it is a guess.
    pub fn frames(&self) -> impl Iterator<Item = (Address, bool)> {
        let frames = self.addresses.iter().take(self.len).enumerate();
        frames.map(|(index, &address)| (address, index >= self.proved))
    }

    fn extend(&mut self, walker: &Walker, registers: &Registers) {
        let read = |address| OwnMemory.read_u64(address);
        let reading = |address| {
            walker.tables.iter().find(|tables| tables.code.contains(&address))?.reading(address)
        };
        let mut state = cpu::unwind_registers(registers);
        let mut frame = Some(FrameAddress::from_instruction_pointer(registers.pc().0));
        if OwnMemory.read_u32(registers.pc()).is_none()
            && let Some((caller, restored)) = cpu::undo_call(registers, read)
        {
            (state, frame) = (restored, FrameAddress::from_return_address(caller));
            self.push(caller, reading(caller.wrapping_sub(1)) == Some(Reading::Exact));
        }
        // SAFETY: it is this thread's turn to report, so no other has the cache.
        let cache = unsafe { &mut *walker.cache.get() };
        while let Some(callee) = frame.filter(|_| self.len < MOST_FRAMES) {
            let reading = reading(callee.address_for_lookup());
            if reading == Some(Reading::Endless) {
                break;
            }
            let mut read_stack = |address| read(Address(address)).ok_or(());
            let caller = walker.unwinder.unwind_frame(callee, &mut state, cache, &mut read_stack);
            frame = caller.ok().flatten().and_then(FrameAddress::from_return_address);
            if let Some(caller) = frame {
                self.push(caller.address(), reading == Some(Reading::Exact));
            }
        }
    }

    fn push(&mut self, address: u64, proved: bool) {
        if let Some(slot) = self.addresses.get_mut(self.len) {
            *slot = Address(address);
            if proved && self.proved == self.len {
                self.proved = self.len.wrapping_add(1);
            }
            // The count must be in memory before the next step can fault.
            self.len = std::hint::black_box(self.len.wrapping_add(1));
        }
    }
}
