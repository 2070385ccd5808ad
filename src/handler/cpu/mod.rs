//! The instructions that Rust cannot spell. Each architecture has the same items.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;

pub(crate) use arch::*;

use crate::base::{Address, Arch, Numbers, Registers};

pub(crate) const NUMBERS: Numbers = Numbers::of(ARCH);

/// What [`call_recoverably`] runs.
pub(crate) type Task = unsafe extern "C" fn(*mut core::ffi::c_void);

/// [`call_handler`] is no longer than this.
pub(crate) const CALL_HANDLER_SIZE: u64 = 32;

/// What [`after_preamble`] runs.
pub(crate) trait Preamble {
    /// Bytes below the caller's frame that are left as they are. A multiple of 16.
    const GAP: usize = 0;

    /// Returns the function to go on to. It may change the arguments.
    extern "C" fn run(call: &mut Call) -> usize;
}

/// A call, as [`after_preamble`] has saved it on the stack.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Call {
    pub arguments: [usize; 6],
    other_registers: [usize; 2],
    fp: Address,
    return_address: Address,
    sp: Address,
}

impl Call {
    /// Any integer argument, of a function that takes no others.
    ///
    /// # Safety
    /// The caller passed it, and the call is under way.
    #[cfg(checks)]
    #[inline]
    pub unsafe fn argument(&self, index: usize) -> usize {
        let more = if ARCH == Arch::X86_64 { &[][..] } else { &self.other_registers };
        let on_stack = index.wrapping_sub(self.arguments.len()).wrapping_sub(more.len());
        let in_register = self.arguments.iter().chain(more).nth(index).copied();
        // SAFETY: the rest are at the caller's stack pointer.
        in_register.unwrap_or_else(|| unsafe { *(self.sp.0 as *const usize).add(on_stack) })
    }

    /// Enough of the caller's registers to unwind from, as if it were stopped in its call instruction.
    #[inline(never)]
    pub fn caller(&self) -> Registers {
        let (pc, sp) = (self.return_address - 1, self.sp);
        let mut registers = Registers::at(ARCH, if ARCH == Arch::X86_64 { pc } else { pc - 3 }, sp);
        registers
            .values
            .get_mut(usize::from(NUMBERS.fp))
            .into_iter()
            .for_each(|fp| *fp = self.fp.0);
        registers
    }
}
