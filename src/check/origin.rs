//! Who did something, and where: what a report's related stacks are made from.

use super::stacks::{self, StackId};
use super::thread::Thread;

/// All zeros, the default, is one that is not known.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Origin {
    pub stack: StackId,
    pub thread: u32,
    /// A pid as a term, or 0.
    pub erlang_process: u64,
}

impl Origin {
    /// The calling function and its callers. It takes no lock and makes no system call, but for the
    /// first walk through an address.
    #[inline(always)]
    pub fn here(thread: &Thread) -> Self {
        let (stack, erlang_process) = (stacks::current(thread.shortcuts), thread.erlang_process());
        Self { stack, thread: thread.id(), erlang_process }
    }
}
