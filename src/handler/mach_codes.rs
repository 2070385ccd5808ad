//! macOS's numbers for faults, from XNU 7195: osfmk/mach/{exception_types,kern_return}.h and */exception.h.
#![allow(dead_code, reason = "a Mac writes some of them, and the command reads others")]

use super::cause::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

pub const EXC_BAD_ACCESS: u32 = 1;
pub const EXC_BAD_INSTRUCTION: u32 = 2;
pub const EXC_ARITHMETIC: u32 = 3;
pub const EXC_SOFTWARE: u32 = 5;
pub const EXC_BREAKPOINT: u32 = 6;
pub const EXC_CRASH: u32 = 10;
/// No crash took place.
pub const SIMULATED: u32 = 0x4350_7378;
pub const KERN_MEMORY_ERROR: u32 = 10;
pub const EXC_I386_GPFLT: u32 = 13;
pub const EXC_ARM_DA_ALIGN: u32 = 0x101;
pub const EXC_UNIX_BAD_SYSCALL: u32 = 0x1_0000;
pub const EXC_UNIX_ABORT: u32 = 0x1_0002;
pub const EXC_SOFT_SIGNAL: u32 = 0x1_0003;

/// Each fatal signal's name, number on macOS and number on Linux.
pub const SIGNALS: [(&str, i32, i32); 7] = [
    ("SIGILL", 4, SIGILL),
    ("SIGTRAP", 5, SIGTRAP),
    ("SIGABRT", 6, SIGABRT),
    ("SIGFPE", 8, SIGFPE),
    ("SIGBUS", 10, SIGBUS),
    ("SIGSEGV", 11, SIGSEGV),
    ("SIGSYS", 12, SIGSYS),
];
/// Linux's codes for a signal that was sent, and for a fault with no more to say.
pub const SENT: i32 = 0;
pub const FAULTED: i32 = 1;
