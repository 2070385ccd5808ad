//! Why a core's process died, in the words that a report from inside would use.

use super::file::{Core, integer};
use crate::analysis::Subject;
use crate::cli::disassemble;
use crate::cli::dump::memory::Mapped;
use crate::handler::cause::*;
use crate::handler::incident::Landmarks;
use crate::handler::modules::abort_text;
use crate::process::{self, Address, Arch, Memory, MemoryExt, Process, Registers};
use crate::report::Kind;
use crate::reporter::stuck;
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{self, FoundBy, Stack};

const FAULTS: [i32; 6] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS];
/// The other signals that dump core (signal(7)).
const OTHERS: [(i32, &str); 3] = [(3, "SIGQUIT"), (24, "SIGXCPU"), (25, "SIGXFSZ")];
const SEGV_MAPERR: i32 = 1;
/// `abort`, and the panic that called it, are within this many frames of the top.
const NEAR_TOP: usize = 16;
const LONGEST_MESSAGE: usize = 2200;

pub(super) struct Death {
    pub kind: Kind,
    pub message: String,
    /// `None` if the process was alive, or if the core has only the signal's number.
    pub fault: Option<Fault>,
    pub subject: Subject,
    /// The first thread's, at the fault.
    pub registers: Registers,
    pub stack: Stack,
}

pub(super) fn death(
    core: &Core,
    process: &Process<'_>,
    (landmarks, symbols): (&Landmarks, &Symbolizer),
    walk: impl Fn(&Registers) -> Stack,
) -> Option<Death> {
    let (mut registers, signal) = (core.notes.threads.first()?.registers?, core.notes.signal);
    let mut stack = walk(&registers);
    let other = OTHERS.iter().find(|other| other.0 == signal);
    if !FAULTS.contains(&signal) && signal != SIGABRT && other.is_none() {
        let (kind, message) =
            (Kind::Snapshot, "a core file of a process that had not crashed".into());
        return Some(Death {
            kind,
            message,
            fault: None,
            subject: Subject::Stuck,
            registers,
            stack,
        });
    }
    let proved = stack.frames.iter().take(NEAR_TOP).take_while(|it| !it.found_by.is_guess());
    let names = proved.filter_map(|frame| {
        let module = process::module_at(process.modules, frame.code_address())?;
        symbols.resolve(module, frame.code_address(), Detail::Names).pop()?.function
    });
    let names: Vec<_> = names.collect();
    let told = core.notes.signal_info.as_ref().map(|info| from_info(info, core.notes.pid));
    let told = told.filter(|fault| fault.signal == signal);
    let raised = names.iter().any(|name| name.trim_start_matches("__GI_") == "abort");
    let implied = || implied_fault(process, &registers).filter(|_| signal == SIGSEGV);
    let known = told.or_else(implied);
    let mut fault = known.unwrap_or(Fault { signal, raised, ..Fault::default() });
    let mut is_vague = known.is_none() && !raised;
    if let Some(&(number, name)) = other {
        // The kernel sends these for a key or a limit, and no instruction is to blame.
        is_vague |= fault.is_synchronous();
        fault.delivered = Some(Delivered { name, number, code: fault.code });
        fault.code = fault.code.min(0);
    }
    if (fault.raised || fault.is_synchronous())
        && let Some(first) = first_fault(&stack, process)
    {
        ((fault, registers), is_vague) = (first, false);
        stack = walk(&registers);
    }
    if let Some(address) = fault.known_address().filter(|_| fault.access == Access::Unknown) {
        fault.access = access(process.memory, &registers, address);
    }

    let cause = Cause::of(&fault, &registers, &Mapped(process.memory, process.mappings));
    let (mut kind, mut message) = (cause.kind(), cause.to_string());
    if is_vague {
        message = format!("the process got {}", fault.signal_name());
    } else if fault.signal == SIGABRT && fault.raised {
        let is_panic = |name: &String| {
            name.starts_with("core::panicking::") || name.starts_with("std::panicking::")
        };
        if let Some(text) = abort_text(process.memory, landmarks) {
            let mut room = [0; LONGEST_MESSAGE];
            let len = process.memory.read_string(text, &mut room);
            message = String::from_utf8_lossy(room[..len].trim_ascii_end()).into_owned();
        } else if names.iter().any(is_panic) {
            kind = Kind::Panic;
            message = "a Rust panic, whose text is on the process's standard error".into();
        }
    }
    let mapping = fault.known_address().and_then(|at| process::mapping_at(process.mappings, at));
    if let Some(file) = mapping.filter(|it| kind == Kind::BusError && it.name.is_absolute()) {
        message += &format!(": {}", file.name.display());
    }
    let fault = (!is_vague || other.is_some()).then_some(fault);
    let is_sent = fault.as_ref().is_some_and(stuck::is_for_the_process);
    let subject = if is_sent { Subject::Stuck } else { Subject::Crashed };
    Some(Death { kind, message, fault, subject, registers, stack })
}

/// Reads a `siginfo_t` (Linux 6.1, include/uapi/asm-generic/siginfo.h).
fn from_info(info: &[u8], pid: u32) -> Fault {
    let [signal, code, sender, call] = [0, 8, 16, 24].map(|at| integer(info, at) as i32);
    let fault = Fault { signal, code, ..Fault::default() };
    match fault.is_synchronous() {
        true => Fault { address: Address(integer(info, 16)), detail: call, ..fault },
        false => Fault { detail: sender, raised: sender as u32 == pid, ..fault },
    }
}

/// The fault that a handler on this stack was called for. Rust's, Lean's and the JVM's then abort.
fn first_fault(stack: &Stack, process: &Process<'_>) -> Option<(Fault, Registers)> {
    let Process { arch, memory, .. } = *process;
    stack.frames.iter().rev().find_map(|frame| {
        let FoundBy::SignalFrame { context } = frame.found_by else { return None };
        let registers = unwind::interrupted_registers(arch, context, memory)?;
        // From `ucontext_t` to `siginfo_t`, and to the address of the thread's last page fault.
        let (info, address) = match arch {
            Arch::X86_64 => (context + 304, memory.read_address(context + 216)?),
            Arch::Aarch64 => (context - 128, memory.read_address(context + 176)?),
        };
        let fault = from_info(&memory.read_up_to(info, 32), 0);
        let is_told = FAULTS.contains(&fault.signal)
            && match fault.code {
                SI_KERNEL => fault.address.0 == 0,
                code => (1..16).contains(&code) && [address, frame.pc].contains(&fault.address),
            };
        // Without `SA_SIGINFO` the kernel fills in the context alone, whose address may be an old one.
        let is_implied = address.0 != 0 && access(memory, &registers, address) != Access::Unknown;
        let implied = is_implied.then(|| segfault_at(address, process));
        Some((is_told.then_some(fault).or(implied)?, registers))
    })
}

/// A core lacks the processor's word on it, so the instruction is asked.
fn access(memory: &dyn Memory, registers: &Registers, address: Address) -> Access {
    match address == registers.pc() {
        true => Access::Execute,
        false => disassemble::access(&memory.read_up_to(registers.pc(), 15), registers, address),
    }
}

/// The fault that the instruction at pc must have caused, for a core that does not tell.
fn implied_fault(process: &Process<'_>, registers: &Registers) -> Option<Fault> {
    let (pc, mapping) = (registers.pc(), |at| process::mapping_at(process.mappings, at));
    let address = match mapping(pc).is_some_and(|it| it.executable) {
        true => disassemble::aarch64_address(&process.memory.read_up_to(pc, 4), registers)?,
        false => pc,
    };
    let is_allowed =
        mapping(address).is_some_and(|it| match access(process.memory, registers, address) {
            Access::Execute => false,
            Access::Write => it.writable,
            _ => it.readable,
        });
    (!is_allowed).then(|| segfault_at(address, process))
}

fn segfault_at(address: Address, process: &Process<'_>) -> Fault {
    let is_mapped = process::mapping_at(process.mappings, address).is_some();
    let code = if is_mapped { SEGV_ACCERR } else { SEGV_MAPERR };
    Fault { signal: SIGSEGV, code, address, ..Fault::default() }
}
