//! Linux's system call and signal frame conventions on aarch64.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;

use super::signals;
use crate::handler::cause::Access;
use crate::handler::cpu::ARCH;
use crate::process::{Address, Registers};

/// The kernel's `struct ucontext` (Linux 6.1, arch/arm64/include/uapi/asm/ucontext.h and sigcontext.h).
#[repr(C)]
pub(crate) struct Context {
    flags: u64,
    link: u64,
    pub stack: libc::stack_t,
    pub mask: u64,
    padding: [u64; 16],
    fault_address: u64,
    /// `x0` to `x30`, `sp`, `pc` and `pstate`.
    general: [u64; 34],
    alignment: u64,
    /// Records that each start with a 32-bit magic number and a 32-bit size.
    records: [u64; 512],
}

/// From a frame's `ucontext` to its `siginfo`.
pub(crate) const INFO_FROM_CONTEXT: i64 = -128;
pub(crate) const SYSCALL_INSTRUCTION: [u8; 4] = 0xd400_0001u32.to_le_bytes();
const ESR_MAGIC: u32 = 0x4553_5201;
const EXTRA_MAGIC: u32 = 0x4558_5401;

impl Context {
    pub fn pc(&self) -> Address {
        Address(self.general[32])
    }

    pub fn sp(&self) -> Address {
        Address(self.general[31])
    }

    pub fn registers(&self) -> Registers {
        Registers { arch: ARCH, values: self.general }
    }

    /// From the exception syndrome (Linux 6.1, arch/arm64/include/asm/esr.h).
    pub fn access(&self) -> Access {
        let syndrome =
            self.record(ESR_MAGIC).and_then(|index| self.records.get(index)).copied().unwrap_or(0);
        match syndrome >> 26 & 0x3f {
            0x20 => Access::Execute,
            0x24 if syndrome & 1 << 6 != 0 => Access::Write,
            0x24 => Access::Read,
            _ => Access::Unknown,
        }
    }

    pub fn syscall_result(&self) -> i64 {
        self.general[0] as i64
    }

    pub fn set_syscall_result(&mut self, result: i64) {
        self.general[0] = result as u64;
    }

    /// The number and arguments of the call just made, if the registers and code still tell them.
    ///
    /// # Safety
    /// The instruction before the program counter is a system call.
    pub unsafe fn last_syscall(&self) -> Option<(i64, [u64; 4])> {
        // The result has replaced the first argument, which only these calls can go on without.
        let [_, second, third, fourth, _, _, _, _, number, ..] = self.general;
        (number as i64 == libc::SYS_futex).then_some((number as i64, [0, second, third, fourth]))
    }

    /// Makes the thread run its last system call again.
    pub fn repeat_syscall(&mut self, _number: i64, first_argument: u64) {
        self.general[0] = first_argument;
        self.general[32] = (self.pc() - 4).0;
    }

    /// Makes the thread run a breakpoint again: `brk` leaves the program counter on itself.
    pub fn repeat_trap(&mut self) {}

    /// Whether the frame that starts at `entry_sp` is this context's own, as the kernel built it.
    pub fn starts_frame(&self, entry_sp: usize) -> bool {
        Address::of(self).0 == (entry_sp as u64).wrapping_add(128)
    }

    /// Corrects the frame's pointer into itself, after the frame was copied `distance` bytes up.
    pub fn relocate(&mut self, distance: usize) {
        if let Some(extra) = self.record(EXTRA_MAGIC).and_then(|index| self.records.get_mut(index))
        {
            *extra = extra.wrapping_add(distance as u64);
        }
    }

    /// The index of the first word after a record's header.
    fn record(&self, magic: u32) -> Option<usize> {
        let mut index = 0usize;
        loop {
            let header = *self.records.get(index)?;
            if header as u32 == magic {
                return index.checked_add(1);
            }
            index = index.checked_add(Some((header >> 35) as usize).filter(|&words| words > 0)?)?;
        }
    }
}

/// Makes the return from a signal continue at `pc` with the stack pointer `sp`.
pub(crate) fn redirect(context: &mut Context, pc: usize, sp: usize) {
    context.general[31] = sp as u64;
    context.general[32] = pc as u64;
}

pub(crate) fn thread_pointer() -> Address {
    let pointer: u64;
    // SAFETY: reading this register has no effect.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem)) };
    Address(pointer)
}

/// The handler that the kernel calls. It adds the stack pointer and the return address as arguments.
///
/// # Safety
/// The arguments are those of an `SA_SIGINFO` handler.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn entry(
    signal: i32,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    naked_asm!("hint #34", "mov x3, sp", "mov x4, x30", "b {}", sym signals::on_signal) // bti c
}

/// Enters the handler afresh on a copy of its signal frame, to return to `link`.
///
/// # Safety
/// `frame` is a whole signal frame, and `info` and `context` point into it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn reenter(
    signal: i32,
    info: usize,
    context: usize,
    frame: usize,
    link: usize,
) -> ! {
    // The frame pointer is aimed at the context's own `x29` and `x30`, which form a frame record.
    naked_asm!("hint #34", "mov sp, x3", "add x29, x2, #416", "mov x30, x4", "b {}", sym signals::on_signal)
}

/// # Safety
/// The arguments are valid for that system call.
#[inline]
pub(crate) unsafe fn syscall(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller vouches for the call.
    unsafe {
        asm!(
            "svc #0",
            in("x8") number,
            inlateout("x0") a as isize => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

/// Starts a process that runs `main(argument)` on `stack_top` and exits with its result. musl's own
/// `clone` refuses the flag that uses `cleared_at_exit`.
///
/// # Safety
/// The stack is the child's alone, and both pointers outlive it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn clone(
    main: extern "C" fn(*mut c_void) -> i32,
    stack_top: usize,
    flags: i32,
    argument: *mut c_void,
    cleared_at_exit: *mut u32,
) -> isize {
    naked_asm!(
        "hint #34",
        "mov x16, x0",
        "mov w0, w2",
        "mov x8, #{clone}",
        "svc #0",
        "cbz x0, 2f",
        "ret",
        "2: mov x29, #0",
        "mov x0, x3",
        "blr x16",
        "mov x8, #{exit}",
        "svc #0",
        clone = const libc::SYS_clone,
        exit = const libc::SYS_exit_group,
    )
}
