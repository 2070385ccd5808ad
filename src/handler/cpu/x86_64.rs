//! Stack switching and register access on x86_64.

use core::arch::{asm, naked_asm};
use core::ffi::c_void;

use super::{Preamble, Task};
use crate::base::{Arch, Registers};

pub(crate) const ARCH: Arch = Arch::X86_64;

/// Calls `task(argument)`, on `stack_top` unless that is 0, and returns true. A thread resumed at
/// [`give_up`], with the stack pointer that was stored in `escape`, returns false from here instead.
///
/// # Safety
/// `stack_top` is 0 or the end of a stack that nothing else uses.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn call_recoverably(
    task: Task,
    argument: *mut c_void,
    stack_top: usize,
    escape: *mut usize,
) -> bool {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rcx], rsp",
        "mov rbx, rsp",
        "test rdx, rdx",
        "cmovnz rsp, rdx",
        "and rsp, -16",
        "xchg rdi, rsi",
        "call rsi",
        "mov rsp, rbx",
        "mov eax, 1",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "ret",
    )
}

/// See [`call_recoverably`].
///
/// # Safety
/// Never called: a signal context is pointed at it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn give_up() {
    naked_asm!("xor eax, eax", "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp", "ret")
}

/// The registers that unwinding needs, at this point of the caller.
#[inline(always)]
pub(crate) fn current_registers() -> Registers {
    let mut values = [0; 34];
    // SAFETY: the stores stay inside `values`.
    unsafe {
        asm!(
            "mov [rdi + 3 * 8], rbx; mov [rdi + 6 * 8], rbp; mov [rdi + 7 * 8], rsp",
            "mov [rdi + 12 * 8], r12; mov [rdi + 13 * 8], r13; mov [rdi + 14 * 8], r14; mov [rdi + 15 * 8], r15",
            "lea rax, [rip]",
            "mov [rdi + 16 * 8], rax",
            in("rdi") values.as_mut_ptr(),
            out("rax") _,
        );
    }
    Registers { arch: ARCH, values }
}

/// Only the program counter, stack pointer and frame pointer.
#[cfg(checks)]
#[inline(always)]
pub(crate) fn current_frame() -> [u64; 3] {
    let (pc, sp, fp);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("mov rdx, rbp; mov rcx, rsp; lea rax, [rip]", out("rax") pc, out("rcx") sp, out("rdx") fp)
    };
    [pc, sp, fp]
}

macro_rules! open_frame {
    () => {
        ".cfi_startproc; endbr64; push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16
         mov rbp, rsp; .cfi_def_cfa_register rbp"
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
    naked_asm!(
        open_frame!(),
        "xor eax, eax; call rcx",
        "pop rbp; .cfi_def_cfa rsp, 8; ret",
        ".fill 16, 1, 0xcc; .cfi_endproc",
    )
}

/// Runs the preamble, then jumps to the function that it returns as if that had been called.
///
/// # Safety
/// That of the function, which takes no floating-point argument.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn after_preamble<P: Preamble>() {
    naked_asm!(
        open_frame!(),
        "sub rsp, {gap} + 8; lea r11, [rbp + 16]; push r11; push [rbp + 8]; push [rbp]",
        "push rax; push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        "mov rdi, rsp; call {run}; mov r11, rax",
        "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9; pop rax",
        "leave; .cfi_def_cfa rsp, 8; jmp r11; .cfi_endproc",
        gap = const P::GAP,
        run = sym P::run,
    )
}
