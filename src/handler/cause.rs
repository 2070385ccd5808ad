//! What a signal means, in plain words.

use core::fmt;

use crate::base::report::Kind;
use crate::base::{Address, Arch, Memory, Registers};

/// A signal as the kernel described it. Numbers and codes are Linux's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fault {
    pub signal: i32,
    pub code: i32,
    /// Meaningful when the kernel raised the signal.
    pub address: Address,
    pub access: Access,
    /// The process that sent the signal, or the system call that seccomp refused.
    pub detail: i32,
    /// The process sent the signal to itself.
    pub raised: bool,
    /// `None` on Linux, where it is `signal` and `code`.
    pub delivered: Option<Delivered>,
}

/// A signal in its own system's terms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delivered {
    pub name: &'static str,
    pub number: i32,
    pub code: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    #[default]
    Unknown,
    Read,
    Write,
    Execute,
}

// From Linux 6.1, include/uapi/asm-generic/signal.h and siginfo.h.
pub(crate) const SIGILL: i32 = 4;
pub(crate) const SIGTRAP: i32 = 5;
pub(crate) const SIGABRT: i32 = 6;
pub(crate) const SIGBUS: i32 = 7;
pub(crate) const SIGFPE: i32 = 8;
pub(crate) const SIGSEGV: i32 = 11;
pub(crate) const SIGSYS: i32 = 31;
pub(crate) const SI_KERNEL: i32 = 0x80;
pub(crate) const SEGV_ACCERR: i32 = 2;
const SEGV_MTEAERR: i32 = 8;
const SEGV_MTESERR: i32 = 9;
pub(crate) const BUS_ADRALN: i32 = 1;
pub(crate) const BUS_ADRERR: i32 = 2;
pub(crate) const FPE_INTDIV: i32 = 1;
pub(crate) const FPE_INTOVF: i32 = 2;

/// Linux maps nothing below this by default (`vm.mmap_min_addr`).
const NEAR_NULL: u64 = 64 << 10;

impl Fault {
    /// Whether an instruction caused the signal, as opposed to `kill` or `raise`.
    pub fn is_synchronous(&self) -> bool {
        self.code > 0
    }

    pub fn known_address(&self) -> Option<Address> {
        (self.is_synchronous() && self.code != SI_KERNEL).then_some(self.address)
    }

    pub fn signal_name(&self) -> &'static str {
        self.as_delivered().name
    }

    pub fn as_delivered(&self) -> Delivered {
        let (name, number, code) = (self.meaning().0, self.signal, self.code);
        self.delivered.unwrap_or(Delivered { name, number, code })
    }

    fn meaning(&self) -> (&'static str, Kind) {
        match self.signal {
            SIGSEGV => ("SIGSEGV", Kind::Segfault),
            SIGBUS => ("SIGBUS", Kind::BusError),
            SIGILL => ("SIGILL", Kind::IllegalInstruction),
            SIGFPE => ("SIGFPE", Kind::Arithmetic),
            SIGTRAP => ("SIGTRAP", Kind::Trap),
            SIGSYS => ("SIGSYS", Kind::BadSyscall),
            SIGABRT => ("SIGABRT", Kind::Abort),
            _ => ("a signal", Kind::Abort),
        }
    }
}

/// A fault, read together with the thread's state. It displays as a report's message.
#[derive(Clone, Copy)]
pub(crate) struct Cause {
    fault: Fault,
    pc: Address,
    sp: Address,
    stack: StackState,
    /// Whether the instruction is x86's `hlt`.
    halts: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StackState {
    Sound,
    Overflowed,
    Wild,
}

impl Cause {
    pub fn of(fault: &Fault, registers: &Registers, memory: &dyn Memory) -> Self {
        let touches_memory = fault.is_synchronous() && matches!(fault.signal, SIGSEGV | SIGBUS);
        let stack =
            if touches_memory { stack_state(fault, registers, memory) } else { StackState::Sound };
        let (pc, sp) = (registers.pc(), registers.sp());
        let halts = fault.code == SI_KERNEL
            && registers.arch == Arch::X86_64
            && memory.read_u32(pc).is_some_and(|bytes| bytes as u8 == 0xf4);
        Self { fault: *fault, pc, sp, stack, halts }
    }

    pub fn kind(&self) -> Kind {
        match self.stack {
            StackState::Overflowed => Kind::StackOverflow,
            _ => self.fault.meaning().1,
        }
    }

    fn describe_access(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if (self.fault.signal, self.fault.code) == (SIGSEGV, SEGV_MTEAERR) {
            return f.write_str("an earlier access had the wrong memory tag");
        }
        let Some(address) = self.fault.known_address() else {
            return f.write_str(
                "use of an address that cannot exist, or a misaligned or privileged instruction",
            );
        };
        let jumped = self.fault.access == Access::Execute || address == self.pc;
        let action = match self.fault.access {
            _ if jumped => "jump to a bad address: execute at",
            Access::Read => "read from",
            Access::Write => "write to",
            _ => "access to",
        };
        let reason = match (self.fault.signal, self.fault.code) {
            (SIGBUS, BUS_ADRALN) => "which is misaligned",
            (SIGBUS, BUS_ADRERR) => "past the end of a mapped file",
            (SIGBUS, _) => "which the hardware could not serve",
            _ if address.0 < NEAR_NULL => "near null",
            (_, SEGV_MTESERR) => "whose memory tag is not the pointer's",
            // Only aarch64 gets this far: x86_64 faults at the jump itself.
            _ if jumped && (1..=0xff).contains(&(address.0 >> 48)) => {
                "a pointer that was overwritten or failed authentication"
            }
            (_, SEGV_ACCERR) if jumped => "which is not code",
            (_, SEGV_ACCERR) => "which is protected",
            _ => "which is not mapped",
        };
        write!(f, "{action} {address}, {reason}")
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (fault, pc) = (&self.fault, self.pc);
        match fault.signal {
            SIGABRT if fault.raised => f.write_str("the process aborted itself"),
            _ if fault.raised => write!(f, "the process raised {} itself", fault.signal_name()),
            _ if !fault.is_synchronous() && fault.detail == 0 => {
                write!(f, "{} sent by a process that is not known", fault.signal_name())
            }
            _ if !fault.is_synchronous() => {
                write!(f, "{} sent by process {}", fault.signal_name(), fault.detail)
            }
            _ if self.stack == StackState::Overflowed => {
                write!(f, "stack overflow: the thread ran out of stack at {}", fault.address)
            }
            SIGSEGV if self.halts => {
                write!(f, "halt instruction at {pc}; musl runs one when the heap is corrupt")
            }
            SIGSEGV | SIGBUS => {
                self.describe_access(f)?;
                match self.stack {
                    StackState::Wild => write!(f, "; the stack pointer {} is wild", self.sp),
                    _ => Ok(()),
                }
            }
            SIGILL => write!(f, "illegal instruction at {pc}"),
            SIGFPE if fault.code == FPE_INTDIV => {
                f.write_str("integer division by zero, or one that overflowed")
            }
            SIGFPE if fault.code == FPE_INTOVF => f.write_str("integer overflow"),
            SIGFPE => f.write_str("floating-point exception"),
            SIGTRAP => write!(f, "breakpoint or trap instruction at {pc}"),
            SIGSYS => write!(f, "system call {} is forbidden by a seccomp filter", fault.detail),
            signal => write!(f, "signal {signal}"),
        }
    }
}

/// An overflow is a fault beside the stack pointer, with the stack that ran out just above it.
fn stack_state(fault: &Fault, registers: &Registers, memory: &dyn Memory) -> StackState {
    /// HotSpot's probes, the farthest we know of, reach 80 KiB below the stack pointer.
    const PROBE_REACH: u64 = 128 << 10;
    /// A frame without probes can put the stack pointer this far past the guard.
    const LARGEST_FRAME: u64 = 1 << 30;
    let readable = |address| memory.read_u32(address).is_some();
    let (sp, fp, address) = (registers.sp(), registers.fp(), fault.address);
    let sp_readable = readable(sp);
    let beside_sp = match address <= sp {
        true => sp - address <= PROBE_REACH,
        false => !sp_readable && address - sp <= LARGEST_FRAME,
    };
    let stack_above = || {
        let near = (12..=23).any(|bits| readable(sp + 1u64.wrapping_shl(bits)));
        sp_readable || near || (fp > sp && fp - sp <= LARGEST_FRAME && readable(fp))
    };
    let data_fault =
        fault.signal == SIGSEGV && fault.known_address().is_some() && address != registers.pc();
    if data_fault && beside_sp && address.0 >= NEAR_NULL && stack_above() {
        StackState::Overflowed
    } else if sp_readable {
        StackState::Sound
    } else {
        StackState::Wild
    }
}
