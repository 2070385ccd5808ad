//! Stack switching and register access on x86_64.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;

use framehop::UnwindRegsNative;

use super::Task;
use crate::process::{Address, Arch, Registers};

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

pub(crate) fn unwind_registers(registers: &Registers) -> UnwindRegsNative {
    UnwindRegsNative::new(registers.pc().0, registers.sp().0, registers.fp().0)
}

/// Where a call to a bad address came from, and the registers back there.
pub(crate) fn undo_call(
    registers: &Registers,
    read: impl FnOnce(Address) -> Option<u64>,
) -> Option<(u64, UnwindRegsNative)> {
    let caller = read(registers.sp())?;
    Some((caller, UnwindRegsNative::new(caller, (registers.sp() + 8).0, registers.fp().0)))
}
