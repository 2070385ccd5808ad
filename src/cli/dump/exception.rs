//! The exception record of someone else's minidump, as a signal.

use minidump::format::MINIDUMP_EXCEPTION;

use crate::process::{Address, Os};
use crate::report::{Kind, Signal};

/// Each fatal signal with its numbers on Linux and on macOS.
const SIGNALS: [(&str, i32, i32, Kind); 7] = [
    ("SIGILL", 4, 4, Kind::IllegalInstruction),
    ("SIGTRAP", 5, 5, Kind::Trap),
    ("SIGABRT", 6, 6, Kind::Abort),
    ("SIGBUS", 7, 10, Kind::BusError),
    ("SIGFPE", 8, 8, Kind::Arithmetic),
    ("SIGSEGV", 11, 11, Kind::Segfault),
    ("SIGSYS", 31, 12, Kind::BadSyscall),
];

/// What Breakpad and Crashpad write when no crash took place (minidump-common 0.26, `errors/`).
const LINUX_DUMP_REQUESTED: u32 = u32::MAX;
const MAC_SIMULATED: u32 = 0x4350_7378;

/// From `mach/exception_types.h` in XNU 7195, and Breakpad's code for an abort.
const EXC_BAD_ACCESS: u32 = 1;
const EXC_BAD_INSTRUCTION: u32 = 2;
const EXC_ARITHMETIC: u32 = 3;
const EXC_SOFTWARE: u32 = 5;
const EXC_BREAKPOINT: u32 = 6;
const EXC_SYSCALL: u32 = 7;
const EXC_CRASH: u32 = 10;
const EXC_UNIX_ABORT: u32 = 0x1_0002;
const EXC_SOFT_SIGNAL: u32 = 0x1_0003;
/// The codes of `EXC_BAD_ACCESS` that mean what `SIGBUS` means on Linux.
const KERN_MEMORY_ERROR: u32 = 10;
const EXC_ARM_DA_ALIGN: u32 = 0x101;

pub(super) enum Event {
    Requested,
    Signal(Kind, Signal),
    /// Something that ended the process and is none of the fatal signals.
    Other,
}

pub(super) fn event(os: Os, record: &MINIDUMP_EXCEPTION) -> Event {
    let (exception, code) = (record.exception_code, record.exception_flags);
    let by_mac_number = |number: u64| SIGNALS.iter().find(|signal| signal.2 as u64 == number);
    let by_name = |name: &str| SIGNALS.iter().find(|signal| signal.0 == name);
    let found = match (os, exception, code) {
        (Os::Linux, 0 | LINUX_DUMP_REQUESTED, _) | (Os::MacOs, MAC_SIMULATED, _) => {
            return Event::Requested;
        }
        (Os::Linux, ..) => SIGNALS.iter().find(|signal| signal.1 as u32 == exception),
        (_, EXC_BAD_ACCESS, KERN_MEMORY_ERROR | EXC_ARM_DA_ALIGN) => by_name("SIGBUS"),
        (_, EXC_BAD_ACCESS, _) => by_name("SIGSEGV"),
        (_, EXC_BAD_INSTRUCTION, _) => by_name("SIGILL"),
        (_, EXC_ARITHMETIC, _) => by_name("SIGFPE"),
        (_, EXC_BREAKPOINT, _) => by_name("SIGTRAP"),
        (_, EXC_SYSCALL, _) => by_name("SIGSYS"),
        (_, EXC_SOFTWARE, EXC_UNIX_ABORT) => by_name("SIGABRT"),
        (_, EXC_SOFTWARE, EXC_SOFT_SIGNAL) => by_mac_number(record.exception_information[2]),
        (_, 0, _) if record.exception_information[1] == 0 => return Event::Requested,
        // `EXC_CRASH` keeps the signal in the top byte of its code's low word.
        (_, 0 | EXC_CRASH, _) => by_mac_number(record.exception_information[1] >> 24 & 0xff),
        _ => None,
    };
    let Some(&(name, on_linux, on_mac, kind)) = found else { return Event::Other };
    // Where a process sent the signal, Linux puts the sender's ids in place of an address.
    let has_address = kind != Kind::Abort && (os == Os::MacOs || code as i32 > 0);
    let signal = Signal {
        name: name.to_owned(),
        number: if os == Os::Linux { on_linux } else { on_mac },
        code: code as i32,
        address: has_address.then_some(Address(record.exception_address)),
    };
    Event::Signal(kind, signal)
}
