//! What filled a stack, and the setting that sizes it.

use super::diagnosis::{Crash, Diagnosis, advise};
use crate::report::{Bytes, Frame, Language, StackMemory, StackOwner, frame_name, shortened};

/// A smaller frame is never the one to blame.
const LARGE_FRAME: u64 = 32 << 10;
/// The BEAM's stack sizes are in units of 1,024 words, and no more than 8,192 (`erl` manual, OTP 25).
const KILOWORD: u64 = 8 << 10;
const MOST_KILOWORDS: u64 = 8192;

pub(super) fn diagnose(crash: &Crash<'_>) -> Diagnosis {
    let stack = crash.report.crashed_thread().and_then(|thread| thread.stack);
    let large = largest_frame(crash.frames)
        .filter(|&(_, size)| size >= LARGE_FRAME.max(stack.map_or(0, |stack| stack.size / 16)));
    let recurses = crash.frames.iter().any(|frame| frame.repeat > 1) || crash.frames.len() > 300;
    let first_step = if large.is_some() || !recurses {
        "Move large local variables to the heap"
    } else if crash.leads_with(Language::Lean) {
        "Check that the recursion ends; if it does, make it tail-recursive"
    } else {
        "Check that the recursion ends; if it does, turn it into a loop"
    };
    let room = stack.map(|it| it.limit.unwrap_or(it.size));
    let wanted =
        room.map(|it| it.saturating_add(large.map_or(0, |(_, size)| size)).saturating_mul(2));
    let found = advise(format!("{first_step}, or {}.", enlarge(crash, stack, wanted)));
    let size = stack.map(|StackMemory { size, owner, limit, .. }| match (owner, limit) {
        (_, Some(limit)) => format!("The stack's limit is {}.", Bytes(limit)),
        (StackOwner::MainThread, _) => format!("The stack had grown to {}.", Bytes(size)),
        _ => format!("The stack is {}.", Bytes(size)),
    });
    let frame = large.map(|(index, size)| {
        // The innermost may have faulted while it was still making room.
        let bound = if index == 0 { "at least " } else { "" };
        let name = shortened(&frame_name(&crash.frames[index]), 80);
        format!("One frame of {name} takes {bound}{}.", Bytes(size))
    });
    Diagnosis { cause: size.into_iter().chain(frame).reduce(|a, b| format!("{a} {b}")), ..found }
}

/// How to give the crashed thread more stack.
pub(super) fn larger_stack(crash: &Crash<'_>) -> String {
    enlarge(crash, crash.report.crashed_thread().and_then(|thread| thread.stack), None)
}

/// Whether the thread is Lean's, in a compiled program of a release that reads `LEAN_STACK_SIZE_KB`.
/// Those are the releases that run `main` through `lean_run_main`.
fn is_sized_by_lean(crash: &Crash<'_>) -> bool {
    let has = |frames: &[Frame], start: &str| {
        frames.iter().any(|it| it.function.as_ref().is_some_and(|name| name.starts_with(start)))
    };
    has(crash.frames, "lean::lthread::")
        && crash.report.threads.iter().any(|thread| has(&thread.frames, "lean_run_main"))
}

/// How to give this very thread more stack, about `wanted` bytes.
fn enlarge(crash: &Crash<'_>, stack: Option<StackMemory>, wanted: Option<u64>) -> String {
    let flag = crash.fact("scheduler").map(|kind| match kind {
        "dirty CPU" => "+sssdcpu",
        "dirty IO" => "+sssdio",
        _ => "+sss",
    });
    let outermost = crash.frames.iter().rev().find(|it| !it.machinery && it.module.is_some());
    let is_leans = outermost
        .and_then(|it| it.module.as_deref())
        .is_some_and(|module| module.starts_with("libleanshared") || module == "lean");
    let program = crash.report.process.executable.as_deref().unwrap_or_default();
    match (stack.map_or(StackOwner::Unknown, |stack| stack.owner), flag) {
        (StackOwner::Coroutine, _) => "enlarge the coroutine's stack where it is allocated".into(),
        (StackOwner::MainThread, _) => match stack.and_then(|it| it.limit).and(wanted) {
            Some(bytes) => {
                let size = bytes.div_ceil(1 << 20).next_power_of_two();
                format!("raise the limit: `ulimit -s {}` gives {size} MiB", size << 10)
            }
            None => "raise `ulimit -s`".into(),
        },
        (_, Some(flag)) => match wanted.map(|bytes| bytes.div_ceil(KILOWORD)) {
            Some(size) if size / 2 < MOST_KILOWORDS => {
                let size = size.next_power_of_two().min(MOST_KILOWORDS);
                format!("raise this scheduler's stack: `erl {flag} {size}` gives {}", Bytes(size * KILOWORD))
            }
            Some(_) => format!("use a thread of your own: `erl {flag}` cannot give enough"),
            None => format!("raise this scheduler's stack with `erl {flag}`"),
        },
        _ if is_leans && program.ends_with("/lean") => "raise `lean --tstack`, which is in KiB".into(),
        _ if is_sized_by_lean(crash) => "raise the environment variable `LEAN_STACK_SIZE_KB`".into(),
        (StackOwner::Thread, _) => {
            "ask for a larger stack where this thread is started, as with `pthread_attr_setstacksize`".into()
        }
        (StackOwner::Unknown, _) => "give the thread a larger stack".into(),
    }
}

/// The index and size of the largest frame that can be measured by its caller's stack pointer.
fn largest_frame(frames: &[Frame]) -> Option<(usize, u64)> {
    let is_call = |(_, frame): &(usize, &Frame)| !frame.inlined && frame.stack_pointer.is_some();
    let calls: Vec<_> = frames.iter().enumerate().filter(is_call).collect();
    let sizes = calls.windows(2).enumerate().filter_map(|(depth, pair)| {
        let [(index, frame), (caller_index, caller)] = *pair else { return None };
        // A note says that frames were left out, or that a signal moved to another stack.
        let is_direct = frames[index + 1..=caller_index].iter().all(|it| it.note.is_none());
        (is_direct && !caller.guess && frame.module.is_some()).then_some(())?;
        let distance = caller.stack_pointer?.0.checked_sub(frame.stack_pointer?.0)?;
        // A cycle has the stack pointers of its innermost round.
        let rounds = match frame.repeat {
            1 => 1,
            repeat if caller.repeat == repeat => 1,
            repeat if depth == 0 || calls[depth - 1].1.repeat != repeat => repeat,
            _ => return None,
        };
        Some((if depth == 0 { 0 } else { index }, distance.checked_div(rounds)?))
    });
    sizes.max_by_key(|&(_, size)| size)
}
