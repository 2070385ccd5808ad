//! What to try first, for each kind of crash.

use crate::report::abort::FailedCheck;
use crate::report::{Frame, Kind, Language, Report, WrittenBy};

const NEAR_NULL: u64 = 64 << 10;

/// At most two lines.
pub(super) fn advice(report: &Report, lead: Option<&Frame>) -> Vec<String> {
    if report.written_by == WrittenBy::Handler && lead.is_none_or(|frame| frame.function.is_none())
    {
        return vec!["Run `lastgasp show` on this report to name its frames.".to_owned()];
    }
    let mut advice = vec![for_cause(report, lead).to_owned()];
    let lacks_line = |f: &&Frame| f.own_code && f.language == Language::Native && f.line.is_none();
    if let Some(module) = lead.filter(lacks_line).and_then(|frame| frame.module.as_ref()) {
        advice.push(format!(
            "For a file and line, give `lastgasp show --symbols DIR` the debug info of {module}."
        ));
    }
    advice
}

fn for_cause(report: &Report, lead: Option<&Frame>) -> &'static str {
    let frames = report.crashed_frames();
    let check = FailedCheck::of(report);
    let signal = report.signal.as_ref();
    let address = signal.and_then(|signal| signal.address);
    let bad_jump = address.is_some() && frames.first().is_some_and(|top| top.address == address);
    // `si_code` is at most zero when a process sent the signal, not the CPU.
    let sent = signal.is_some_and(|signal| signal.code <= 0 && address.is_none());
    let in_lean = lead.is_some_and(|frame| frame.language == Language::Lean);
    let in_users_native_code =
        frames.iter().any(|frame| frame.own_code && frame.language == Language::Native);
    let in_runtime = !(in_users_native_code || report.hosts.is_empty());
    match report.kind {
        Kind::Snapshot => "Take another snapshot and compare: a stack that has not moved is stuck.",
        Kind::StackOverflow if frames.iter().all(|frame| frame.repeat == 1) => {
            "Move large local variables to the heap, or give the thread a larger stack."
        }
        Kind::StackOverflow if in_lean => {
            "Check that the recursion ends; if it does, make it tail-recursive or raise `lean --tstack`."
        }
        Kind::StackOverflow => "Check that the recursion ends; if it does, turn it into a loop.",
        Kind::OutOfMemory | Kind::MemoryPressure if !report.memory.heap.is_empty() => {
            "See who holds the memory under Heap below, or draw it with `lastgasp heap`."
        }
        Kind::OutOfMemory | Kind::MemoryPressure => {
            "Look for something in this code that grows without bound, or raise the limit."
        }
        Kind::Panic => {
            "Handle this case, or stop the panic with `catch_unwind` before it leaves Rust."
        }
        _ if check == Some(FailedCheck::Heap) => {
            "The heap was damaged before this point. Run the same input under valgrind or ASan."
        }
        _ if check == Some(FailedCheck::StackCanary) => {
            "Look for a write past the end of a local array."
        }
        _ if in_runtime && (!sent || report.kind == Kind::Abort) => {
            "No native code of yours is on this stack. Suspect earlier damage, or a bug in the runtime."
        }
        _ if check == Some(FailedCheck::Assertion) => {
            "Find out why the asserted condition was false."
        }
        Kind::Abort => "Read what the process wrote to standard error just before it ended.",
        _ if sent => "The signal was sent, not caused by an instruction. Find out who sent it.",
        Kind::Segfault | Kind::BusError if bad_jump => {
            "Look for a function pointer that is null or stale, or an overwritten return address."
        }
        Kind::Segfault if address.is_some_and(|address| address.0 < NEAR_NULL) => {
            "Look for a null pointer here. A small address is the offset of a field or an element."
        }
        Kind::Segfault => {
            "Look for a dangling pointer or an index out of bounds; valgrind or ASan can find it."
        }
        Kind::BusError => "Check whether a mapped file was truncated, or its disk is full.",
        Kind::IllegalInstruction => {
            "Look for code marked unreachable, or a build that needs a newer CPU than this one."
        }
        Kind::Arithmetic => "Look for an integer division by zero, or of the least integer by -1.",
        Kind::Trap => "Look for a breakpoint left in the code, or a check that ends in a trap.",
        Kind::BadSyscall => "Allow this system call in the seccomp filter, or avoid it.",
    }
}
