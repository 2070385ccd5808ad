//! Turns a thread's native frames into Lean's: compiled functions renamed, interpreted ones added.

use std::ops::Range;

use super::interleave::{Interleaved, Step};
use super::mangling::demangle;
use super::name::Origin;
use super::runtime::may_hold_toolchain;
use crate::process::Address;
use crate::report::{Frame, Language, instantiates_metavariables};

/// Prefixes of the runtime's functions that only pass a call on.
const FORWARDERS: &[&str] = &[
    "lean_apply_",
    "lean_eval_const",
    "lean_internal_panic",
    "lean_profileit",
    "lean_run_main",
    "lean::curry",
    "lean::ir::",
    "lean_object* lean::ir::",
    "lean::lthread::",
    "lean::task_manager::",
    "std::_Function_handler<lean_object* (lean::ir::",
    "std::_Function_handler<void (), lean_run_main",
    // The same under libc++, which is linked into Lean's library with its ways to end a process.
    "std::__1::__function::__func<lean::task_manager::",
    "std::__1::__function::__func<lean::ir::",
    "std::__1::__function::__func<lean_run_main",
    "std::__terminate",
    "demangling_terminate_handler",
    "abort_message",
    "__abort_message",
    "__cxa_throw",
    "__cxa_rethrow",
];

/// Renames compiled Lean functions and marks the runtime's forwarding functions.
pub(super) fn translate(frames: &mut [Frame], interpreter: Option<&Range<Address>>) {
    let mut callee = None;
    for frame in frames.iter_mut() {
        let Some(symbol) = &frame.function else {
            frame.machinery |=
                interpreter.zip(frame.address).is_some_and(|(code, pc)| code.contains(&pc));
            continue;
        };
        frame.machinery |= FORWARDERS.iter().any(|start| symbol.starts_with(start));
        let Some((name, in_package)) = demangle(symbol) else {
            callee = None;
            continue;
        };
        let origin = name.origin();
        frame.machinery |= origin.boxed && callee.as_ref() == Some(&origin.declaration);
        let in_toolchain = !in_package && frame.module.as_deref().is_none_or(may_hold_toolchain);
        callee = Some(origin.declaration.clone());
        // A line of the generated C file would only mislead.
        (frame.file, frame.line) = (None, None);
        set_origin(frame, origin, in_toolchain);
    }
    unfold_neighbour(frames);
}

/// The C++ of `instantiateMVars` lies next to the interpreter's. Without symbols, only its caller
/// tells it apart.
fn unfold_neighbour(frames: &mut [Frame]) {
    let mut is_inside = false;
    for frame in frames.iter_mut().rev() {
        match frame.function {
            Some(_) => is_inside = instantiates_metavariables(frame),
            None => frame.machinery &= !is_inside,
        }
    }
}

/// Whether symbols show the interpreter at work. A stripped library has none for it.
pub(super) fn is_interpreting(frames: &[Frame]) -> bool {
    let mut names = frames.iter().filter_map(|frame| frame.function.as_deref());
    names.any(|name| name.starts_with("lean::ir::interpreter::eval_body"))
}

fn set_origin(frame: &mut Frame, origin: Origin, in_toolchain: bool) {
    let specialized = origin.specialized_in.map(|caller| format!("specialized in {caller}"));
    let notes = [frame.note.take(), origin.lambda.then(|| "closure".to_owned()), specialized];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    frame.note = (!notes.is_empty()).then(|| notes.join("; "));
    frame.machinery |= origin.extracted;
    frame.own_code = !(in_toolchain || frame.machinery);
    frame.function = Some(origin.declaration);
    frame.language = Language::Lean;
}

/// Outside the user's code, the elaborator's closures and specialized combinators only add length.
pub(super) fn fold_elaborator(frames: &mut [Frame]) {
    let mut is_past_own_code = false;
    for frame in frames.iter_mut().filter(|frame| frame.language == Language::Lean) {
        is_past_own_code |= frame.own_code;
        let Some(note) = &frame.note else { continue };
        frame.machinery =
            (frame.machinery || is_past_own_code && !frame.own_code) && !note.contains("left out");
    }
}

/// The frames that `interleaved` describes. `native` has been through [`translate`].
pub(super) fn merge(native: &[Frame], interleaved: &Interleaved) -> Vec<Frame> {
    let mut frames: Vec<Frame> = Vec::new();
    let (mut left_out, mut previous) = (None, None);
    for step in &interleaved.steps {
        match step {
            &Step::Native { pc, sp, repeat, copy } => {
                let same = native
                    .iter()
                    .filter(|frame| (frame.address, frame.stack_pointer) == (Some(pc), Some(sp)));
                let stack_pointer = (!copy).then_some(sp);
                frames.extend(same.map(|frame| Frame { repeat, stack_pointer, ..frame.clone() }));
            }
            &Step::Lean { ref function, compiled, repeat } => {
                let origin = function.name.origin();
                let inner = previous.replace(&function.name);
                let forwards = inner.is_some_and(|inner| function.name.forwards_to(inner));
                let callee = frames.iter().rev().find(|frame| !frame.machinery);
                let is_callee = callee
                    .is_some_and(|callee| callee.function.as_ref() == Some(&origin.declaration));
                if compiled && is_callee {
                    continue;
                }
                let mut frame = Frame {
                    repeat,
                    guess: interleaved.guess || frames.last().is_some_and(|inner| inner.guess),
                    module: callee.filter(|_| compiled).and_then(|callee| callee.module.clone()),
                    machinery: (origin.boxed || forwards) && is_callee,
                    note: left_out
                        .take()
                        .map(|calls| format!("{calls} Lean calls are left out above this one")),
                    ..Frame::default()
                };
                set_origin(&mut frame, origin, function.in_toolchain);
                frames.push(frame);
            }
            Step::LeftOut { calls } => left_out = Some(calls),
        }
    }
    frames
}
