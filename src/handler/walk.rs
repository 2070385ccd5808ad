//! Walks this process's own stacks, with no lock, no heap and nothing prepared.
//!
//! The process's `_Unwind_*` functions may come from two libraries, take locks and allocate, and
//! framehop's unwinder lives on the heap. So this reads the modules' tables where they lie.

use super::guard::{self, OwnMemory};
use super::mapped::Mapped;
use super::{cpu, os};
use crate::base::{Address, Layout, Memory, Registers};

/// No frame is believed to be larger.
const LARGEST_FRAME: u64 = 64 << 20;
const MOST_FRAMES: usize = 48;

/// What a walk may read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Only what cannot fault: the stack, by the tables of modules that are never unloaded.
    Safe,
    /// Anything, with guesses. The walk must run inside [`guard::attempt`].
    Guarded,
}

#[derive(Clone, Copy)]
pub(crate) struct Frame {
    pub pc: Address,
    pub sp: Address,
    fp: Address,
    /// The link register. Only the innermost frame has it.
    link: Option<Address>,
    pub is_guess: bool,
}

/// The frame that `registers` describe, then its callers.
pub(crate) fn frames(registers: &Registers, reach: Reach) -> impl Iterator<Item = Frame> + use<> {
    let (pc, sp, fp, link) = (registers.pc(), registers.sp(), registers.fp(), Some(registers.lr()));
    let memory: &dyn Memory = if reach == Reach::Safe { &Mapped } else { &OwnMemory };
    #[cfg(backend = "linux")]
    let mut layouts = super::tables::layouts(reach);
    // A Mac's unwind tables are left to the reporter.
    #[cfg(backend = "macos")]
    let layouts = |_| None;
    let mut last = None::<Frame>;
    // A caller is only looked for when it is asked for, since looking may fault.
    core::iter::from_fn(move || {
        last = Some(match last {
            None => Frame { pc, sp, fp, link, is_guess: false },
            Some(callee) => caller(
                &callee,
                layouts(callee.pc - u64::from(callee.link.is_none())),
                memory,
                reach,
            )?,
        });
        last
    })
}

fn caller(
    frame: &Frame,
    layout: Option<Layout>,
    memory: &dyn Memory,
    reach: Reach,
) -> Option<Frame> {
    let is_innermost = frame.link.is_some();
    let is_bad_call =
        || is_innermost && reach == Reach::Guarded && memory.read_u32(frame.pc).is_none();
    let (rule, is_guess) = match layout {
        Some(rule) => (rule, false),
        None if is_bad_call() => (Layout::on_entry(cpu::ARCH), false),
        // Every function on a Mac keeps the frame pointer.
        None if reach == Reach::Guarded || cfg!(backend = "macos") => (Layout::FRAME_RECORD, true),
        None => return None,
    };
    let sp = if rule.from_fp { frame.fp } else { frame.sp } + rule.size as u64;
    if sp - frame.sp > LARGEST_FRAME || (sp == frame.sp && !is_innermost) {
        return None;
    }
    let read = |offset: i64| memory.read_address(sp + offset as u64);
    let signed = rule.pc_at.map_or(frame.link, read)?;
    let pc = Address(signed.0 & !(u64::MAX << os::ADDRESS_BITS));
    let fp = rule.fp_at.map_or(Some(frame.fp), read)?;
    (pc.0 != 0).then_some(Frame { pc, sp, fp, link: None, is_guess: frame.is_guess || is_guess })
}

/// The innermost frames of one thread, each with whether it is a guess.
pub(super) struct Trace {
    frames: [(Address, bool); MOST_FRAMES],
    len: usize,
}

impl Trace {
    /// Must run inside [`guard::attempt_on`]. A fault ends the trace where it had got to.
    pub fn of(registers: &Registers) -> Self {
        let mut trace = Self { frames: [(Address(0), false); MOST_FRAMES], len: 0 };
        // A thread that could not be stopped has no registers.
        if registers.sp().0 != 0 || registers.pc().0 != 0 {
            guard::attempt(|| {
                for (slot, frame) in trace.frames.iter_mut().zip(frames(registers, Reach::Guarded))
                {
                    *slot = (frame.pc, frame.is_guess);
                    trace.len = trace.len.wrapping_add(1);
                    // Both must be in memory before the next step can fault.
                    core::hint::black_box((slot, &trace.len));
                }
            });
        }
        trace
    }

    pub fn frames(&self) -> impl Iterator<Item = (Address, bool)> {
        self.frames.iter().take(self.len).copied()
    }
}
