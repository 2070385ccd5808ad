//! Unwinding past the JIT's code, which has no unwind tables.

use std::ops::Range;

use memchr::memmem;

use super::emulator::Emulator;
use super::words;
use crate::process::{Address, Arch, Memory, MemoryExt};
use crate::unwind::{Bridge, FoundBy, RawFrame};

/// The JIT's one frame holds `ErtsSchedulerRegisters`: 2,051 registers and a little more
/// (`process_main.cpp`, OTP 25 to 29). Its return address is this far above a call into the runtime.
const RETURN_ADDRESS_DISTANCE: Range<u64> = 16_448..17_152;

impl Bridge for Emulator {
    fn caller(&self, frame: &RawFrame, memory: &dyn Memory) -> Option<RawFrame> {
        let Range { start, end } = RETURN_ADDRESS_DISTANCE;
        let window = words::read_up_to(memory, frame.sp + start, (end - start) as usize / 8);
        let index = window.iter().position(|&word| self.ends_the_loop(Address(word), memory))?;
        let sp = words::at(frame.sp + start, index as u64 + 1);
        let fp = match self.arch {
            Arch::X86_64 => self.outermost_frame_record(sp, memory),
            // The return address was saved as half of a frame record.
            Arch::Aarch64 => memory.read_address(sp - 16),
        };
        Some(RawFrame::new(Address(window[index]), sp, fp.unwrap_or_default(), FoundBy::Host))
    }
}

impl Emulator {
    /// Whether the code at `pc` loads the message that follows the call of the scheduler loop.
    fn ends_the_loop(&self, pc: Address, memory: &dyn Memory) -> bool {
        let Some(message) = self.loop_ended.filter(|_| self.code.contains(&pc)) else {
            return false;
        };
        let code = memory.read_up_to(pc, 40);
        match self.arch {
            // An operand, relative to the end of its instruction or absolute.
            Arch::X86_64 => (4..).zip(code.windows(4)).any(|(end, operand)| {
                let holds = |value: u64| operand == (value as u32).to_le_bytes();
                holds(message - (pc + end)) || holds(message.0)
            }),
            // `add x1, xN, #low_twelve_bits`, which a linker makes `adr x1` within 1 MiB.
            Arch::Aarch64 => (0..).step_by(4).zip(instructions(&code)).any(|(at, instruction)| {
                let distance = (message - (pc + at)) as u32;
                let adr = 0x1000_0001 | (distance & 3) << 29 | (distance >> 2 & 0x7_ffff) << 5;
                instruction & !0x3e0 == 0x9100_0001 | (message.0 as u32 & 0xfff) << 10
                    || instruction == adr
            }),
        }
    }

    /// The JIT does not keep the frame pointer of the scheduler's thread function. If that has one,
    /// it points to the last frame record on the stack that returns into the emulator.
    fn outermost_frame_record(&self, sp: Address, memory: &dyn Memory) -> Option<Address> {
        let stack = words::read_up_to(memory, sp, 64);
        let index = stack.windows(2).rposition(|record| {
            Address(record[0]) - sp < 4096 && self.code.contains(&Address(record[1]))
        })?;
        Some(words::at(sp, index as u64))
    }
}

/// Whether the JIT code that returns to `pc` stored the top of the Erlang stack before its call.
///
/// It does so for calls that may collect garbage or raise (`emit_enter_runtime` in `beam_asm.hpp`,
/// OTP 25 to 29). At any other time the stored top is old, and slots may hold dead return addresses.
pub(super) fn saved_the_stack(arch: Arch, pc: Address, memory: &dyn Memory) -> bool {
    let mut code = [0; 192];
    memory.read(pc - code.len() as u64, &mut code).is_some()
        && match arch {
            Arch::X86_64 => saved_on_x86_64(&code),
            Arch::Aarch64 => saved_on_aarch64(&code),
        }
}

fn saved_on_x86_64(code: &[u8]) -> bool {
    // `lea rsp, [rbx + n]`
    const ENTER: [&[u8]; 2] = [b"\x48\x8d\x63", b"\x48\x8d\xa3"];
    // `mov rsp, ...` from `[r13 + n]`, `rbp` or `r12`
    const LEAVE: [&[u8]; 3] = [b"\x49\x8b\x65", b"\x48\x89\xec", b"\x4c\x89\xe4"];
    // `rsp` goes into a vector register, to be stored along with its neighbour.
    const SAVE: [&[u8]; 4] = [
        b"\x66\x48\x0f\x6e\xcc",
        b"\x66\x48\x0f\x6e\xc4",
        b"\xc4\xe1\xf9\x6e\xcc",
        b"\xc4\xe3\xf1\x22\xc4\x01",
    ];
    last(code, &ENTER).is_some_and(|enter| {
        last(&code[enter.saturating_sub(28)..enter], &SAVE).is_some()
            && last(&code[enter..], &LEAVE).is_none()
    })
}

/// Where the last match of any of `patterns` starts.
#[inline(never)]
fn last(code: &[u8], patterns: &[&[u8]]) -> Option<usize> {
    patterns.iter().filter_map(|pattern| memmem::rfind(code, pattern)).max()
}

fn saved_on_aarch64(code: &[u8]) -> bool {
    // `stp` and `ldp` of `x23, x20, [x21, #n]`
    const SAVE: u32 = 0xa900_52b7;
    const LEAVE: u32 = 0xa940_52b7;
    let verdict = |instruction: u32| match instruction & 0xffc0_7fff {
        SAVE => Some(true),
        LEAVE => Some(false),
        // `b`, `br` and `ret`: what comes before them is another path.
        _ if instruction >> 26 == 5 || instruction & 0xffbf_fc1f == 0xd61f_0000 => Some(false),
        _ => None,
    };
    instructions(code).rev().find_map(verdict).unwrap_or(false)
}

fn instructions(code: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    code.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}
