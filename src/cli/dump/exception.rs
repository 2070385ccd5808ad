//! The exception record of someone else's minidump, as the signal that Linux would send.

use minidump::format::MINIDUMP_EXCEPTION;

use crate::handler::cause::*;
use crate::handler::mach_codes::*;
use crate::process::{Address, Os};

/// What Breakpad and Crashpad write when no crash took place (minidump-common 0.26, `errors/`).
const LINUX_DUMP_REQUESTED: u32 = u32::MAX;

pub(super) enum Event {
    Requested,
    Fault(Fault),
    /// Something that ended the process and is none of the fatal signals.
    Other,
}

pub(super) fn event(os: Os, record: &MINIDUMP_EXCEPTION) -> Event {
    let (exception, code) = (record.exception_code, record.exception_flags);
    let [_, mach_code, mach_subcode, ..] = record.exception_information;
    let mac_signal =
        |number| SIGNALS.iter().find(|it| it.1 as u64 == number).map(|it| (it.2, SENT));
    let found = match (os, exception, code) {
        (Os::Linux, 0 | LINUX_DUMP_REQUESTED, _) | (Os::MacOs, SIMULATED, _) => {
            return Event::Requested;
        }
        (Os::Linux, ..) => linux_signal(exception as i32, code as i32),
        (_, EXC_BAD_ACCESS, KERN_MEMORY_ERROR) => Some((SIGBUS, BUS_ADRERR)),
        (_, EXC_BAD_ACCESS, EXC_ARM_DA_ALIGN) => Some((SIGBUS, BUS_ADRALN)),
        (_, EXC_BAD_ACCESS, EXC_I386_GPFLT) => Some((SIGSEGV, SI_KERNEL)),
        // Not mapped and protected are 1 and 2 on both systems.
        (_, EXC_BAD_ACCESS, _) => Some((SIGSEGV, (code as i32).max(FAULTED))),
        (_, EXC_BAD_INSTRUCTION, _) => Some((SIGILL, FAULTED)),
        (_, EXC_ARITHMETIC, 1) => Some((SIGFPE, FPE_INTDIV)),
        (_, EXC_ARITHMETIC, _) => Some((SIGFPE, SI_KERNEL)),
        (_, EXC_BREAKPOINT, _) => Some((SIGTRAP, FAULTED)),
        (_, EXC_SOFTWARE, EXC_UNIX_ABORT) => Some((SIGABRT, SENT)),
        (_, EXC_SOFTWARE, EXC_SOFT_SIGNAL) => mac_signal(mach_subcode),
        (_, 0, _) if mach_code == 0 => return Event::Requested,
        // `EXC_CRASH` keeps the signal in the top byte of its code's low word.
        (_, 0 | EXC_CRASH, _) => mac_signal(mach_code >> 24 & 0xff),
        _ => None,
    };
    let address = Address(record.exception_address);
    let fault = |(signal, code)| Event::Fault(Fault { signal, code, address, ..Fault::default() });
    found.map_or(Event::Other, fault)
}

fn linux_signal(signal: i32, code: i32) -> Option<(i32, i32)> {
    match (signal, code) {
        // Breakpad long wrote no code at all, and nearly every such signal is a fault.
        (SIGSEGV | SIGILL | SIGTRAP, SENT) => Some((signal, FAULTED)),
        (SIGSEGV | SIGILL | SIGTRAP | SIGBUS | SIGFPE, _) => Some((signal, code)),
        // The dump does not say which system call was refused.
        (SIGABRT | SIGSYS, _) => Some((signal, SENT)),
        _ => None,
    }
}
