//! Linux's system call and signal frame conventions on x86_64.

use core::arch::{asm, naked_asm};

use libc::*;

use super::blocked::BlockedCall;
use super::launch::MODULE_FD;
use super::{program, signals};
use crate::base::{Address, Registers};
use crate::handler::cause::Access;
use crate::handler::cpu::ARCH;
use crate::handler::failure::EXIT_UNABLE;

/// The kernel's `struct ucontext` (Linux 6.1, include/uapi/asm-generic/ucontext.h).
#[repr(C)]
pub(crate) struct Context {
    flags: u64,
    link: u64,
    pub stack: libc::stack_t,
    general: [u64; 23],
    float_state: u64,
    reserved: [u64; 8],
    pub mask: u64,
}

/// From a frame's `ucontext` to its `siginfo`.
pub(crate) const INFO_FROM_CONTEXT: i64 = size_of::<Context>() as i64;
pub(crate) const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];

impl Context {
    fn get(&self, register: i32) -> u64 {
        self.general.get(register as usize).copied().unwrap_or(0)
    }

    fn set(&mut self, register: i32, value: u64) {
        if let Some(slot) = self.general.get_mut(register as usize) {
            *slot = value;
        }
    }

    pub fn pc(&self) -> Address {
        Address(self.get(REG_RIP))
    }

    pub fn sp(&self) -> Address {
        Address(self.get(REG_RSP))
    }

    #[inline(never)]
    pub fn registers(&self) -> Registers {
        let order = [
            REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9,
            REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP, REG_EFL,
        ];
        let mut values = [0; 34];
        values.iter_mut().zip(order).for_each(|(value, register)| *value = self.get(register));
        Registers { arch: ARCH, values }
    }

    /// From the page fault's error code (Linux 6.1, arch/x86/include/asm/trap_pf.h).
    pub fn access(&self) -> Access {
        const PAGE_FAULT: u64 = 14;
        match (self.get(REG_TRAPNO), self.get(REG_ERR)) {
            (PAGE_FAULT, code) if code & 16 != 0 => Access::Execute,
            (PAGE_FAULT, code) if code & 2 != 0 => Access::Write,
            (PAGE_FAULT, _) => Access::Read,
            _ => Access::Unknown,
        }
    }

    pub fn syscall_result(&self) -> i64 {
        self.get(REG_RAX) as i64
    }

    pub fn set_syscall_result(&mut self, result: i64) {
        self.set(REG_RAX, result as u64);
    }

    /// The number and arguments of the call just made, if the registers and code still tell them.
    ///
    /// # Safety
    /// The instruction before the program counter is a system call.
    pub unsafe fn last_syscall(&self) -> Option<BlockedCall> {
        // SAFETY: the caller has seen code just before the program counter; these bytes are in the same function.
        let [opcode, low, high, 0, 0] = (unsafe { ((self.pc() - 7).0 as *const [u8; 5]).read() })
        else {
            return None;
        };
        // The number is gone from `rax`, but C libraries mostly load it with `mov eax, N` just before.
        let order = [REG_RDI, REG_RSI, REG_RDX, libc::REG_R10, libc::REG_R8, libc::REG_R9];
        let (number, arguments) =
            (u16::from_le_bytes([low, high]).into(), order.map(|it| self.get(it)));
        (opcode == 0xb8).then_some(BlockedCall { number, arguments, sp: self.sp(), pc: self.pc() })
    }

    /// Makes the thread run its last system call again.
    pub fn repeat_syscall(&mut self, number: i64, _first_argument: u64) {
        self.set(REG_RAX, number as u64);
        self.set(REG_RIP, (self.pc() - 2).0);
    }

    /// Makes the thread run a breakpoint again: `int3` leaves the program counter after itself.
    pub fn repeat_trap(&mut self) {
        const BREAKPOINT: u64 = 3;
        if self.get(REG_TRAPNO) == BREAKPOINT {
            self.set(REG_RIP, (self.pc() - 1).0);
        }
    }

    /// Whether the frame that starts at `entry_sp` is this context's own, as the kernel built it.
    pub fn starts_frame(&self, entry_sp: usize) -> bool {
        Address::of(self).0 == (entry_sp as u64).wrapping_add(8)
    }

    /// Corrects the frame's pointer into itself, after the frame was copied `distance` bytes up.
    pub fn relocate(&mut self, distance: usize) {
        if self.float_state != 0 {
            self.float_state = self.float_state.wrapping_add(distance as u64);
        }
    }
}

/// Makes the return from a signal continue at `pc` with the stack pointer `sp`.
pub(crate) fn redirect(context: &mut Context, pc: usize, sp: usize) {
    const DIRECTION_FLAG: u64 = 1 << 10;
    context.set(REG_RIP, pc as u64);
    context.set(REG_RSP, sp as u64);
    context.set(REG_EFL, context.get(REG_EFL) & !DIRECTION_FLAG);
}

#[inline]
pub(crate) fn thread_pointer() -> Address {
    let pointer: u64;
    // SAFETY: the ABI keeps the thread's control block, which starts with its own address, at `fs`.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly)) };
    Address(pointer)
}

/// The handler that the kernel calls. It adds the stack pointer as an argument.
///
/// # Safety
/// The arguments are those of an `SA_SIGINFO` handler.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn entry(
    signal: i32,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    naked_asm!(
        "endbr64",
        // The kernel leaves the alignment check on, under which ordinary code faults.
        "pushfq; btr qword ptr [rsp], 18; popfq",
        "mov rcx, rsp; xor r8d, r8d; jmp {}",
        sym signals::on_signal,
    )
}

/// Enters `handler` as the kernel would on this signal frame. The frame holds the return address.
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
    naked_asm!("mov rsp, rcx", "xor eax, eax", "jmp r9")
}

/// # Safety
/// The arguments are valid for that system call.
#[inline]
pub(crate) unsafe fn syscall(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller vouches for the call, and the clobbers are the kernel's.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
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
        "mov r9, rdi; mov edi, edx; mov r10, r8; mov r8, rcx",
        "mov eax, {clone}",
        "syscall",
        "test rax, rax",
        "jz 2f",
        "ret",
        "2: xor ebp, ebp; mov rdi, r8",
        "call r9",
        "mov edi, eax; mov eax, {exit}",
        "syscall",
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
        "endbr64; lea r12, [rip + {table}]; mov rbx, r12",
        "2: mov rdi, [rbx]; add rdi, r12; mov rsi, [rbx + 8]; test rsi, rsi; jz 3f",
        "mov rdx, [rbx + 16]; mov r10d, {flags}; mov r8d, {fd}; mov r9, [rbx + 24]",
        "mov eax, {mmap}; syscall; add rbx, 32; cmp rax, rdi; je 2b",
        "mov edi, {unable}; mov eax, {exit}; syscall",
        "3: mov rax, rdi; mov rdi, rsp; and rsp, -16; xor ebp, ebp; call rax",
        table = sym program::START_TABLE,
        flags = const libc::MAP_PRIVATE | libc::MAP_FIXED,
        fd = const MODULE_FD,
        mmap = const libc::SYS_mmap,
        unable = const EXIT_UNABLE,
        exit = const libc::SYS_exit_group,
    )
}

/// Makes the system call that the registers hold, for the rest of a transfer that a stop cut short. The
/// stack has the count so far and the first call's `rdi`, `rsi`, `rdx`, `rip`, `rsp`, `r10` and `r8`.
///
/// # Safety
/// Never called: a stopped thread is pointed at it.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn finish_call() {
    naked_asm!(
        // The caller's stack pointer is `[rsp + 40]`, and its program counter is at `rsp + 32`.
        ".cfi_startproc; .cfi_escape 0x0f, 3, 0x77, 40, 0x06; .cfi_escape 0x10, 16, 2, 0x77, 32",
        "syscall",
        "xor ecx, ecx; test rax, rax; cmovs rax, rcx; add rax, [rsp]",
        "mov rdi, [rsp + 8]; mov rsi, [rsp + 16]; mov rdx, [rsp + 24]; mov rcx, [rsp + 32]",
        "mov r10, [rsp + 48]; mov r8, [rsp + 56]",
        "mov rsp, [rsp + 40]; .cfi_def_cfa rsp, 0; .cfi_register rip, rcx",
        "jmp rcx; .cfi_endproc",
    )
}

/// Returns 0 on a real CPU, where the rotations add up to nothing.
pub(super) fn ask_valgrind(request: &[usize; 6]) -> usize {
    let answer;
    // SAFETY: it changes only the flags, and valgrind only reads the request.
    unsafe {
        asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") request.as_ptr(),
            inout("rdx") 0usize => answer,
            options(nostack),
        );
    }
    answer
}

/// Each address that `code`, which is at `start`, might load as a constant.
pub(super) fn constants_in(code: &[u8], start: Address) -> impl Iterator<Item = Address> {
    let words = code.windows(4).filter_map(|bytes| Some(i32::from_le_bytes(*bytes.first_chunk()?)));
    words.zip(4u64..).flat_map(move |(word, end)| [start + end + word as u64, Address(word as u64)])
}

/// The instruction at `from` that calls `to`.
pub(crate) fn encode_call(from: Address, to: Address) -> [u8; 5] {
    let [a, b, c, d] = ((to - (from + 5)) as u32).to_le_bytes();
    [0xe8, a, b, c, d]
}

/// Code that jumps to `to` from anywhere: `jmp [rip + 2]`, and the address.
pub(crate) fn encode_jump(to: Address) -> [u64; 2] {
    [0xcccc_0000_0002_25ff, to.0]
}

/// Makes the CPU see an instruction that was just written.
pub(crate) fn publish_code(_address: Address) {}
