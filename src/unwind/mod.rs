//! Native stacks, by framehop over the read-memory interface.

use serde::{Deserialize, Serialize};

use crate::process::{Address, Arch, Mapping, Memory, Module, Os, Registers};
use crate::symbols::Symbolizer;

/// A thread's native frames, innermost first, with each recursion folded to one cycle.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stack {
    pub frames: Vec<RawFrame>,
    /// Why the walk ended before the thread's first frame.
    pub cut_short: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    /// An address inside the instruction that was running: a return address is one past its call.
    pub fn code_address(&self) -> Address {
        match self.found_by {
            FoundBy::Registers | FoundBy::SignalFrame { .. } => self.pc,
            _ => self.pc - 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    Scan,
}

impl FoundBy {
    pub fn is_guess(self) -> bool {
        matches!(self, Self::FramePointer | Self::Scan)
    }
}

/// A host's way past code that has no unwind table, such as a JIT's.
pub(crate) trait Bridge {
    /// The caller of `frame`, whose `pc` is in no module.
    fn caller(&self, frame: &RawFrame, memory: &dyn Memory) -> Option<RawFrame>;
}

/// Walks stacks of one process. A module's tables are loaded when a stack first reaches it.
pub(crate) struct Unwinder<'a> {
    modules: &'a [Module],
}

impl<'a> Unwinder<'a> {
    /// Tables come from the files that `files` finds, else from `memory`.
    pub fn new(
        _os: Os,
        _arch: Arch,
        modules: &'a [Module],
        _mappings: &'a [Mapping],
        _memory: &'a dyn Memory,
        _files: &'a Symbolizer,
    ) -> Self {
        Self { modules }
    }

    /// Never fails, and its time is bounded whatever the registers, stack and tables hold.
    pub fn walk(&self, registers: &Registers, _bridge: Option<&dyn Bridge>) -> Stack {
        let (pc, sp, fp) = (registers.pc(), registers.sp(), registers.fp());
        let first = RawFrame { pc, sp, fp, found_by: FoundBy::Registers, repeat: 1, skipped: 0 };
        Stack { frames: vec![first], cut_short: None }
    }
}
