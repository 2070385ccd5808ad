//! Stack switching and register access on aarch64.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;

use framehop::UnwindRegsNative;
use framehop::aarch64::PtrAuthMask;

use super::Task;
use crate::process::{Address, Arch, Registers};

pub(crate) const ARCH: Arch = Arch::Aarch64;

macro_rules! restore_and_return {
    () => {
        "ldp x19, x20, [sp, #16]
         ldp x21, x22, [sp, #32]
         ldp x23, x24, [sp, #48]
         ldp x25, x26, [sp, #64]
         ldp x27, x28, [sp, #80]
         ldp d8, d9, [sp, #96]
         ldp d10, d11, [sp, #112]
         ldp d12, d13, [sp, #128]
         ldp d14, d15, [sp, #144]
         ldp x29, x30, [sp], #160
         ret"
    };
}

/// Calls `task(argument)`, on `stack_top` unless that is 0, and returns true. A thread resumed at
/// [`give_up`], with the stack pointer that was stored in `escape`, returns false from here instead.
///
/// # Safety
/// `stack_top` is 0 or the 16-byte aligned end of a stack that nothing else uses.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn call_recoverably(
    task: Task,
    argument: *mut c_void,
    stack_top: usize,
    escape: *mut usize,
) -> bool {
    naked_asm!(
        "hint #34", // bti c
        "stp x29, x30, [sp, #-160]!",
        "stp x19, x20, [sp, #16]",
        "stp x21, x22, [sp, #32]",
        "stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]",
        "stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]",
        "stp d10, d11, [sp, #112]",
        "stp d12, d13, [sp, #128]",
        "stp d14, d15, [sp, #144]",
        "mov x19, sp",
        "str x19, [x3]",
        "cmp x2, #0",
        "csel x2, x19, x2, eq",
        "mov sp, x2",
        "mov x16, x0",
        "mov x0, x1",
        "blr x16",
        "mov sp, x19",
        "mov w0, #1",
        restore_and_return!(),
    )
}

/// See [`call_recoverably`].
///
/// # Safety
/// Never called: a signal context is pointed at it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn give_up() {
    naked_asm!("hint #38", "mov w0, #0", restore_and_return!()) // bti jc
}

/// The registers that unwinding needs, at this point of the caller.
#[inline(always)]
pub(crate) fn current_registers() -> Registers {
    let mut values = [0; 34];
    // SAFETY: the stores stay inside `values`.
    unsafe {
        asm!(
            "stp x19, x20, [x0, #19 * 8]",
            "stp x21, x22, [x0, #21 * 8]",
            "stp x23, x24, [x0, #23 * 8]",
            "stp x25, x26, [x0, #25 * 8]",
            "stp x27, x28, [x0, #27 * 8]",
            "stp x29, x30, [x0, #29 * 8]",
            "mov x1, sp",
            "adr x2, .",
            "stp x1, x2, [x0, #31 * 8]",
            in("x0") values.as_mut_ptr(),
            out("x1") _,
            out("x2") _,
        );
    }
    Registers { arch: ARCH, values }
}

pub(crate) fn unwind_registers(registers: &Registers) -> UnwindRegsNative {
    let user_space = PtrAuthMask(!(u64::MAX << crate::handler::os::ADDRESS_BITS));
    UnwindRegsNative::new_with_ptr_auth_mask(
        user_space,
        registers.lr().0,
        registers.sp().0,
        registers.fp().0,
    )
}

/// Where a call to a bad address came from, and the registers back there.
pub(crate) fn undo_call(
    registers: &Registers,
    _read: impl FnOnce(Address) -> Option<u64>,
) -> Option<(u64, UnwindRegsNative)> {
    let caller = unwind_registers(registers);
    Some((caller.lr(), caller))
}
