//! Stack switching and register access on aarch64.

use core::arch::{asm, naked_asm};
use core::ffi::c_void;

use super::{Preamble, Task};
use crate::base::{Arch, Registers};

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

/// Only the program counter, stack pointer and frame pointer. The link register is saved by then.
#[cfg(checks)]
#[inline(always)]
pub(crate) fn current_frame() -> [u64; 3] {
    let (pc, sp, fp);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("mov x2, x29", "mov x1, sp", "adr x0, .", out("x0") pc, out("x1") sp, out("x2") fp, out("lr") _);
    }
    [pc, sp, fp]
}

macro_rules! open_frame {
    () => {
        ".cfi_startproc
         hint #34
         stp x29, x30, [sp, #-16]!
         mov x29, sp
         .cfi_def_cfa x29, 16
         .cfi_offset x30, -8
         .cfi_offset x29, -16"
    };
}

macro_rules! close_frame {
    () => {
        "ldp x29, x30, [sp], #16
         .cfi_def_cfa sp, 0
         .cfi_restore x30
         .cfi_restore x29"
    };
}

/// Calls a signal handler from a frame that a walk of the stack can recognise.
///
/// # Safety
/// That of calling `handler`.
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn call_handler(
    signal: i32,
    info: *mut c_void,
    context: *mut c_void,
    handler: usize,
) {
    naked_asm!(open_frame!(), "blr x3", close_frame!(), "ret", "nop", "nop", ".cfi_endproc")
}

/// Runs the preamble, then jumps to the function that it returns as if that had been called.
///
/// # Safety
/// That of the function, which takes no floating-point argument.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn after_preamble<P: Preamble>() {
    naked_asm!(
        open_frame!(),
        "sub sp, sp, #{gap} + 96",
        "ldr x16, [x29]",
        "add x17, x29, #16",
        "stp x16, x30, [sp, #64]",
        "str x17, [sp, #80]",
        "stp x0, x1, [sp]",
        "stp x2, x3, [sp, #16]",
        "stp x4, x5, [sp, #32]",
        "stp x6, x7, [sp, #48]",
        "mov x0, sp",
        "bl {run}",
        "mov x16, x0",
        "ldp x6, x7, [sp, #48]",
        "ldp x4, x5, [sp, #32]",
        "ldp x2, x3, [sp, #16]",
        "ldp x0, x1, [sp]",
        "mov sp, x29",
        close_frame!(),
        "br x16",
        ".cfi_endproc",
        gap = const P::GAP,
        run = sym P::run,
    )
}
