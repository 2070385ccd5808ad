//! Native stacks, by framehop over the read-memory interface.
//!
//! `code` says what is at an address, `step` goes from a frame to its caller, `walk` repeats that
//! and `fold` shortens the result. docs/contributing/unwinding.md has the design.

#![forbid(unsafe_code)]

mod binary;
mod code;
mod cursor;
mod deep;
mod fold;
mod framehop;
mod guess;
mod instructions;
mod mach_o;
mod machine_code;
mod row;
mod signal_linux;
mod signal_macos;
mod step;
mod tables;
#[cfg(all(test, backend = "linux"))]
mod tests;
mod threads;
mod walk;
mod window;

use serde::Serialize;

pub(crate) use self::code::Unwinder;
pub(crate) use self::machine_code::MachineCode;
use crate::process::{Address, Memory};

/// A thread's native frames, innermost first, with each recursion folded to one cycle.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct Stack {
    pub frames: Vec<RawFrame>,
    /// Why the walk ended before the thread's first frame.
    pub cut_short: Option<String>,
}

impl Stack {
    /// Whether the frames above each guess are as good as proved: the guess had a frame record or a
    /// call to show for it, and the tables led on from it to the thread's first frame. A scan can
    /// land on a whole chain of calls that returned long ago, so it confirms nothing.
    pub fn is_confirmed(&self) -> bool {
        let is_blind =
            |it: &RawFrame| matches!(it.found_by, FoundBy::Scan | FoundBy::PastGap { .. });
        self.cut_short.is_none()
            && self.frames.last().is_some_and(|last| !last.found_by.is_guess())
            && !self.frames.iter().any(is_blind)
    }

    /// How far above `other` this stack lies, if that is all they differ in, as in a pool of threads.
    pub fn shift_from(&self, other: &Self) -> Option<u64> {
        let shift = self.frames.first()?.sp - other.frames.first()?.sp;
        let is_same = |(one, other): (&RawFrame, &RawFrame)| {
            *one == RawFrame { sp: other.sp + shift, fp: one.fp, ..*other }
        };
        let is_alike = self.frames.len() == other.frames.len() && self.cut_short == other.cut_short;
        (is_alike && self.frames.iter().zip(&other.frames).all(is_same)).then_some(shift)
    }

    /// How many calls it stands for.
    fn depth(&self) -> u64 {
        self.frames.iter().map(|frame| frame.repeat + frame.skipped).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct RawFrame {
    pub pc: Address,
    /// For a folded frame, that of its innermost occurrence.
    pub sp: Address,
    pub fp: Address,
    pub found_by: FoundBy,
    /// How many times the cycle that this frame belongs to went round; otherwise 1.
    pub repeat: u64,
    /// How many frames were left out just before this one.
    pub skipped: u64,
}

impl RawFrame {
    pub fn new(pc: Address, sp: Address, fp: Address, found_by: FoundBy) -> Self {
        Self { pc, sp, fp, found_by, repeat: 1, skipped: 0 }
    }

    /// Whether the frame was stopped at `pc`, as opposed to waiting for a call to return there.
    fn is_interrupted(&self) -> bool {
        matches!(self.found_by, FoundBy::Registers | FoundBy::SignalFrame { .. })
    }

    /// An address inside the instruction that was running: a return address is one past its call.
    pub fn code_address(&self) -> Address {
        if self.is_interrupted() { self.pc } else { self.pc - 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum FoundBy {
    Registers,
    /// A signal interrupted this frame; its `ucontext_t` is at `context`.
    SignalFrame {
        context: Address,
    },
    UnwindTable,
    /// The frame before is a call to a bad address, so its return address is still in place.
    BadCall,
    Host,
    FramePointer,
    /// A scan that found the call to the very code that the frame before is running.
    OwnCall,
    Scan,
    /// A scan, after this many bytes of stack that could not be walked. Their frames are not counted.
    PastGap {
        bytes: u64,
    },
}

impl FoundBy {
    pub fn is_guess(self) -> bool {
        matches!(self, Self::FramePointer | Self::OwnCall | Self::Scan | Self::PastGap { .. })
    }
}

/// The registers that a signal interrupted on Linux, from the `context` of a [`FoundBy::SignalFrame`].
#[cfg(all(feature = "cli", backend = "linux"))]
pub(crate) fn interrupted_registers(
    arch: crate::process::Arch,
    context: Address,
    memory: &dyn Memory,
) -> Option<crate::process::Registers> {
    signal_linux::registers(arch, context, &mut window::Window::new(memory))
}

/// A host's way past code that has no unwind table, such as a JIT's.
pub(crate) trait Bridge {
    /// The caller of `frame`, whose `pc` is in no module.
    fn caller(&self, frame: &RawFrame, memory: &dyn Memory) -> Option<RawFrame>;
}
