//! Where a minidump from macOS differs. Values are those of minidump-common 0.26, src/errors/macos.rs.

use crate::base::text::Text;
use crate::handler::cause::*;
use crate::handler::mach_codes::*;

/// The Mach exception and its code. A report without a signal is a simulated one.
pub(crate) fn exception_code(fault: &Fault) -> (u32, u32) {
    match (fault.signal, fault.code) {
        (0, _) => (SIMULATED, 0),
        (SIGSEGV, SI_KERNEL) => (EXC_BAD_ACCESS, EXC_I386_GPFLT),
        // Not mapped and protected are 1 and 2 on both systems.
        (SIGSEGV, code) => (EXC_BAD_ACCESS, code as u32),
        (SIGBUS, BUS_ADRALN) => (EXC_BAD_ACCESS, EXC_ARM_DA_ALIGN),
        (SIGBUS, _) => (EXC_BAD_ACCESS, KERN_MEMORY_ERROR),
        (SIGILL, _) => (EXC_BAD_INSTRUCTION, 1),
        (SIGFPE, code) => (EXC_ARITHMETIC, (code == FPE_INTDIV).into()),
        (SIGTRAP, _) => (EXC_BREAKPOINT, 1),
        (SIGABRT, _) => (EXC_SOFTWARE, EXC_UNIX_ABORT),
        _ => (EXC_SOFTWARE, EXC_UNIX_BAD_SYSCALL),
    }
}

/// A module's `CV_INFO_PDB70`: its UUID as a GUID, an age of zero, and its file's name.
pub(crate) fn code_view(uuid: &[u8], path: &[u8]) -> Text<320> {
    let mut record = Text::of(b"RSDS");
    let [a, b, c, d, e, f, g, h, rest @ ..] = uuid.first_chunk::<16>().copied().unwrap_or_default();
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    for part in [&[d, c, b, a, f, e, h, g], &rest, [0; 4].as_slice(), name, &[0]] {
        record.push(part);
    }
    record
}
