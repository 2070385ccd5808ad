//! Linux's system call and signal frame conventions on aarch64.

use core::arch::{asm, naked_asm};
use core::ffi::c_void;

use super::blocked::BlockedCall;
use super::launch::MODULE_FD;
use super::{program, signals};
use crate::base::{Address, Registers};
use crate::handler::cause::Access;
use crate::handler::cpu::ARCH;
use crate::handler::failure::EXIT_UNABLE;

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
    pub unsafe fn last_syscall(&self) -> Option<BlockedCall> {
        // The result has replaced the first argument.
        None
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

#[inline]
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

/// Enters `handler` as the kernel would on this signal frame, to return to `link`.
///
/// # Safety
/// `frame` is a whole signal frame, and `info` and `context` point into it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn enter(
    signal: i32,
    info: usize,
    context: usize,
    frame: usize,
    link: usize,
    handler: usize,
) -> ! {
    // The frame pointer is aimed at the context's own `x29` and `x30`, which form a frame record.
    naked_asm!(
        "hint #34",
        "mov sp, x3",
        "add x29, x2, #416",
        "mov x30, x4",
        "mov x16, x5",
        "br x16"
    )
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

/// The entry point of the reporter: it does what [`program::START_TABLE`] says.
///
/// # Safety
/// Only the loader may jump here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn start_reporter() -> ! {
    naked_asm!(
        "hint #38", // bti jc
        "adrp x19, {table}",
        "add x19, x19, :lo12:{table}",
        "mov x20, x19",
        "2: ldp x21, x1, [x20]",
        "add x21, x21, x19",
        "cbz x1, 3f",
        "ldp x2, x5, [x20, #16]",
        "add x20, x20, #32",
        "mov x0, x21",
        "mov x3, #{flags}",
        "mov x4, #{fd}",
        "mov x8, #{mmap}",
        "svc #0",
        "cmp x0, x21",
        "b.eq 2b",
        "mov x0, #{unable}",
        "mov x8, #{exit}",
        "svc #0",
        "3: mov x0, sp",
        "mov x29, #0",
        "blr x21",
        table = sym program::START_TABLE,
        flags = const libc::MAP_PRIVATE | libc::MAP_FIXED,
        fd = const MODULE_FD,
        mmap = const libc::SYS_mmap,
        unable = const EXIT_UNABLE,
        exit = const libc::SYS_exit_group,
    )
}

/// Never used: a stopped thread does not show which descriptor its call was for.
pub(crate) extern "C" fn finish_call() {}

/// Returns 0 on a real CPU, where the rotations add up to nothing.
pub(super) fn ask_valgrind(request: &[usize; 6]) -> usize {
    let answer;
    // SAFETY: it changes nothing, and valgrind only reads the request.
    unsafe {
        asm!(
            "ror x12, x12, #3",
            "ror x12, x12, #13",
            "ror x12, x12, #51",
            "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") request.as_ptr(),
            inout("x3") 0usize => answer,
            options(nostack),
        );
    }
    answer
}

/// Each address that `code`, which is at `start`, might load as a constant: by any `adrp` and any `add`.
pub(super) fn constants_in(code: &[u8], start: Address) -> impl Iterator<Item = Address> {
    let words = code.as_chunks::<4>().0.iter().map(|word| u32::from_le_bytes(*word));
    let offsets = words.clone().filter(|word| word >> 22 == 0x244).map(|word| word >> 10 & 0xfff);
    let pages =
        words.zip((0u64..).step_by(4)).filter(|(word, _)| word & 0x9f00_0000 == 0x9000_0000);
    pages.flat_map(move |(word, at)| {
        let distance = ((word >> 5 << 2 | word >> 29 & 3) << 11) as i32 as i64;
        let page = Address((start + at).0 & !0xfff) + (distance << 1) as u64;
        offsets.clone().map(move |offset| page + offset.into())
    })
}

/// The instruction at `from` that calls `to`.
pub(crate) fn encode_call(from: Address, to: Address) -> [u8; 4] {
    (0x9400_0000 | ((to - from) >> 2) as u32 & 0x03ff_ffff).to_le_bytes()
}

/// Code that jumps to `to` from anywhere: `ldr x16, 8`, `br x16`, and the address.
pub(crate) fn encode_jump(to: Address) -> [u64; 2] {
    [0xd61f_0200_5800_0050, to.0]
}

/// Makes the CPU see an instruction that was just written.
pub(crate) fn publish_code(address: Address) {
    // SAFETY: these only clean and invalidate a line of the caches.
    unsafe { asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) address.0) };
}
