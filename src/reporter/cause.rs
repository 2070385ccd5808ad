//! Finds the original fault when a host's handler ended the process with another signal.

use super::Target;
use crate::handler::cause::Cause;
use crate::handler::incident::{Incident, Plan, Trigger};
use crate::handler::last_words::explain_c_library;
use crate::handler::notes::NotesAt;
use crate::process::{self, Address, Memory, Registers};
use crate::report::Kind;
use crate::unwind::{FoundBy, RawFrame, Stack};

/// Walks the reporting thread. If a host's handler is ending the process because of a fault, as Rust's,
/// Lean's and the JVM's do, the incident becomes that fault and the stack starts there.
pub(super) fn find_first_fault(
    incident: &mut Incident,
    target: &Target,
    plan: &Plan,
    walk: impl Fn(&Registers) -> Stack,
) -> Stack {
    let mut stack = walk(&incident.registers);
    let is_ours = |frame: &RawFrame| {
        process::module_at(&target.modules, frame.code_address())
            .is_some_and(|module| module.base == plan.landmarks.own_module)
    };
    // Our handler is two frames before the interrupted one, with the kernel's trampoline between. Only
    // such a frame is sure to have its `siginfo` filled in.
    let first_fault = stack.frames.windows(3).rev().find_map(|frames| match frames[2].found_by {
        FoundBy::SignalFrame { context } if is_ours(&frames[0]) => {
            target.fault_at(context, incident.pid)
        }
        _ => None,
    });
    let is_checked = matches!(incident.kind, Kind::MemoryError | Kind::NifMisuse);
    let is_open = incident.trigger != Trigger::Live && !is_checked;
    if let Some((fault, registers)) = first_fault.filter(|_| is_open) {
        let cause = Cause::of(&fault, &registers, target.memory());
        (incident.fault, incident.registers) = (fault, registers);
        if !(incident.kind == Kind::Panic && cause.kind() == Kind::Abort) {
            incident.kind = cause.kind();
            incident.message.truncate(0);
            incident.message.print(format_args!("{cause}"));
        }
        if incident.kind == Kind::Abort {
            explain_c_library(incident, target.memory(), &plan.landmarks);
        }
        // An overflowed stack is too long to walk twice.
        let is_the_fault =
            |frame: &RawFrame| (frame.pc, frame.sp) == (registers.pc(), registers.sp());
        match stack.frames.iter().position(|frame| is_the_fault(frame) && frame.repeat == 1) {
            Some(index) => {
                stack.frames.drain(..index);
                stack.frames[0] =
                    RawFrame { found_by: FoundBy::Registers, skipped: 0, ..stack.frames[0] };
            }
            None => stack = walk(&registers),
        }
    }
    let mapping = incident
        .fault
        .known_address()
        .and_then(|address| process::mapping_at(&target.mappings, address));
    if let Some(file) =
        mapping.filter(|mapping| incident.kind == Kind::BusError && mapping.name.is_absolute())
    {
        incident.message.print(format_args!(": {}", file.name.display()));
    }
    stack
}

/// A panic that unwound before it aborted has lost its frames. The panic hook recorded them.
pub(super) fn restore_unwound_frames(stack: &mut Stack, incident: &Incident, memory: &dyn Memory) {
    let Some((address, serial)) = incident.unwound_panic else { return };
    let Some(panic) = (NotesAt { memory, address }).last_panic(incident.thread, serial + 1) else {
        return;
    };
    let words: Vec<_> =
        panic.key().as_chunks().0.iter().map(|word| Address(u64::from_le_bytes(*word))).collect();
    let pairs = words.as_chunks().0.iter().filter(|[pc, _]| pc.0 != 0);
    let mut frames: Vec<_> =
        pairs.map(|&[pc, sp]| RawFrame::new(pc, sp, Address(0), FoundBy::UnwindTable)).collect();
    // The two stacks meet at the first frame that both have. If they do not, the record was too short.
    let live =
        |it: &RawFrame| stack.frames.iter().position(|live| (live.pc, live.sp) == (it.pc, it.sp));
    let meeting = frames.iter().enumerate().find_map(|(seen, frame)| Some((seen, live(frame)?)));
    let Some(last) = frames.last().copied() else { return };
    let (seen, live) = meeting
        .unwrap_or_else(|| (frames.len(), stack.frames.partition_point(|live| live.sp <= last.sp)));
    frames.truncate(seen);
    if let Some(next) = stack.frames.get_mut(live).filter(|_| meeting.is_none()) {
        next.found_by = FoundBy::PastGap { bytes: next.sp - last.sp };
    }
    stack.frames.splice(..live, frames);
}
