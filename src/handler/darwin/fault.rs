//! What a signal means on macOS, in the terms that [`Fault`] has from Linux.
//!
//! XNU fills in `si_code` whether or not an instruction faulted, and sends `SIGBUS` for a protected
//! page (11417, bsd/dev/{arm,i386}/unix_signal.c and bsd/uxkern/ux_exception.c). So the processor's
//! exception state and the page's protection decide.

use crate::base::{Address, Arch};
use crate::handler::cause::*;
use crate::handler::mach_codes::{FAULTED, SENT, SIGNALS};

const FPE_FLTINV: i32 = 7;

/// The start of a `siginfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Info {
    pub signal: i32,
    pub errno: i32,
    pub code: i32,
    pub sender: i32,
    pub user_and_status: [u32; 2],
    pub address: Address,
}

/// An `x86_exception_state64_t` or `arm_exception_state64_t`.
pub(crate) type ExceptionState = [u64; 2];

/// Why the thread last entered the kernel.
enum Entry {
    /// With whether the processor itself found the page protected.
    Page(Access, bool),
    Misaligned,
    /// At no address that the processor could name.
    Protection,
    Instruction,
    Arithmetic,
    Breakpoint,
    Other,
}

/// `None` for a signal that is not fatal. `protection` gives a mapped address's `VM_PROT_*` bits.
pub(crate) fn fault(
    arch: Arch,
    info: &Info,
    exception: ExceptionState,
    pid: u32,
    protection: impl FnOnce(Address) -> Option<i32>,
) -> Option<Fault> {
    let &(name, number, signal) = SIGNALS.iter().find(|signal| signal.1 == info.signal)?;
    let mut access = Access::Unknown;
    let (signal, code) = match (signal, entry(arch, exception)) {
        (SIGSEGV | SIGBUS, Entry::Page(attempted, is_protected)) => {
            access = attempted;
            let needed = match access {
                Access::Write => 2,
                Access::Execute => 4,
                _ => 1,
            };
            match protection(info.address) {
                Some(rights) if is_protected || rights & needed == 0 => (SIGSEGV, SEGV_ACCERR),
                _ if signal == SIGBUS => (SIGBUS, BUS_ADRERR),
                _ => (SIGSEGV, FAULTED),
            }
        }
        (SIGSEGV | SIGBUS, Entry::Misaligned) => (SIGBUS, BUS_ADRALN),
        (SIGSEGV | SIGBUS, Entry::Protection) => (SIGSEGV, SI_KERNEL),
        (SIGILL, Entry::Instruction) | (SIGTRAP, Entry::Breakpoint) => (signal, FAULTED),
        // XNU 11417, bsd/sys/signal.h.
        (SIGFPE, Entry::Arithmetic) => match info.code {
            7 => (SIGFPE, FPE_INTDIV),
            8 => (SIGFPE, FPE_INTOVF),
            _ => (SIGFPE, FPE_FLTINV),
        },
        _ => (signal, SENT),
    };
    Some(Fault {
        signal,
        code,
        address: if code == SENT { Address(0) } else { info.address },
        access,
        detail: info.sender,
        // The process has one place for the sender, which another thread's signal may have cleared.
        raised: code == SENT
            && (info.sender as u32 == pid || (signal, info.sender) == (SIGABRT, 0)),
        delivered: Some(Delivered { name, number, code: info.code }),
    })
}

fn entry(arch: Arch, [first, second]: ExceptionState) -> Entry {
    match arch {
        // The trap's number and error code (osfmk/i386/trap.h).
        Arch::X86_64 => match (first & 0xffff, first >> 32) {
            (14, error) if error & 0x10 != 0 => Entry::Page(Access::Execute, false),
            (14, error) if error & 2 != 0 => Entry::Page(Access::Write, false),
            (14, _) => Entry::Page(Access::Read, false),
            (11..=13, _) => Entry::Protection,
            (6, _) => Entry::Instruction,
            (0 | 4 | 16 | 19, _) => Entry::Arithmetic,
            (1 | 3 | 5, _) => Entry::Breakpoint,
            _ => Entry::Other,
        },
        // The syndrome's class and status (osfmk/arm64/proc_reg.h). A JIT's pages are mapped with
        // every right, so only a permission fault shows that the thread had writing switched off.
        Arch::Aarch64 => match (second >> 26 & 0x3f, second & 0x3f) {
            (0x22 | 0x26, _) | (0x24, 0x21) => Entry::Misaligned,
            (0x20, status) => Entry::Page(Access::Execute, status >> 2 == 3),
            (0x24, status) if second & 0x40 != 0 => Entry::Page(Access::Write, status >> 2 == 3),
            (0x24, status) => Entry::Page(Access::Read, status >> 2 == 3),
            (0x1c, _) => Entry::Protection,
            (0 | 7 | 0x0e | 0x18 | 0x1d, _) => Entry::Instruction,
            (0x2c, _) => Entry::Arithmetic,
            (0x30..=0x3c, _) => Entry::Breakpoint,
            _ => Entry::Other,
        },
    }
}
