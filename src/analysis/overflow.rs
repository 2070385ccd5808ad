//! Where the crashed thread's stack is, and whether a frame ran off it.

use crate::process::{self, Os, Process, Thread};
use crate::report::{Kind, Report, StackMemory, StackOwner};
use crate::unwind::{FoundBy, Stack};

/// The kernel keeps this much unmapped below the main thread's stack (`stack_guard_gap`).
const GUARD_GAP: u64 = 1 << 20;
const LARGEST_FRAME: u64 = 1 << 30;
/// `SEGV_ACCERR`, which a guard page gives.
const PROTECTED: i32 = 2;

pub(super) fn stack_memory(
    process: &Process<'_>,
    thread: &Thread,
    stack: &Stack,
    kind: Kind,
) -> Option<StackMemory> {
    let holder = |sp| process::mapping_at(process.mappings, sp).filter(|it| it.writable);
    // The innermost frames may lie beyond the guard page, in a neighbour's memory.
    let callers = stack.frames.get(1..)?;
    let mapping = match kind {
        Kind::StackOverflow => callers.iter().find_map(|frame| holder(frame.sp)),
        _ => {
            let proved = callers.iter().take_while(|it| it.found_by == FoundBy::UnwindTable);
            proved.filter_map(|frame| holder(frame.sp)).last()
        }
    }?;
    // glibc and musl keep a thread's own record at the top of its stack.
    let owner = match thread.thread_pointer.filter(|_| process.os == Os::Linux) {
        _ if mapping.name.as_os_str() == "[stack]" => StackOwner::MainThread,
        Some(pointer) if mapping.range.contains(&pointer) => StackOwner::Thread,
        Some(_) => StackOwner::Coroutine,
        None => StackOwner::Unknown,
    };
    let start = mapping.range.start;
    Some(StackMemory { start, size: mapping.range.end - start, limit: None, owner })
}

/// A frame larger than the guard page can put sp in other memory, where the handler sees no overflow.
/// The walk shows it: the callers are on the stack, sp is below it, and the fault is between the two.
pub(super) fn find_jumped_guard(report: &mut Report) {
    let Some(thread) = report.crashed_thread().filter(|_| report.kind == Kind::Segfault) else {
        return;
    };
    let sp = thread.frames.first().and_then(|top| top.stack_pointer);
    let (Some(stack), Some(sp), Some(signal)) = (thread.stack, sp, &report.signal) else { return };
    let Some(address) = signal.address.filter(|at| (sp - 128..stack.start).contains(at)) else {
        return;
    };
    // Filling such a frame from its low end runs through the neighbour, and faults where that ends.
    let ends_neighbour = address.0 % 4096 < 64 && stack.start - sp <= LARGEST_FRAME;
    // Code on a stack of its own making can have a library's constants between the two stacks.
    let is_in_module = report.modules.iter().any(|it| address - it.base < it.size);
    if (signal.code == PROTECTED && !is_in_module)
        || ends_neighbour
        || stack.start - address <= GUARD_GAP
    {
        report.kind = Kind::StackOverflow;
        report.message = format!(
            "stack overflow: a frame reached past the end of the stack, and faulted at {address}"
        );
    }
}
