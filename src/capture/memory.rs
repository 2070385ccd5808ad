//! Whether an abort came of a failed allocation.

pub(super) use crate::analysis::memory::RUST_FAILURE;
use crate::analysis::memory::{DEEPEST, is_rust_error_handler};
use crate::handler::incident::{Incident, Plan};
use crate::hosts::Scene;
use crate::process::{self, Address, Memory};
use crate::report::Kind;
use crate::symbols::Detail;
use crate::unwind::{RawFrame, Stack};

/// How much stack is searched on each side of the stack pointer.
const REACH: u64 = 2048;

const CPP_FAILURE: &str = "an allocation failed with std::bad_alloc";

/// The cause, if the first thread is aborting because an allocation failed. It goes by what the
/// thread is doing now, so a failure that the program got over counts for nothing.
pub(super) fn failed_allocation(
    scene: &Scene<'_>,
    incident: &Incident,
    plan: &Plan,
) -> Option<&'static str> {
    let stack = scene.stacks.first()?;
    let (memory, sp) = (scene.process.memory, incident.registers.sp());
    if incident.kind != Kind::Abort || !incident.fault.raised {
        None
    } else if proved(stack).any(|frame| is_in_rust_error_handler(frame, scene, plan))
        || pointers(memory, sp - REACH).any(|pointer| is_rust_last_words(memory, pointer))
    {
        Some(RUST_FAILURE)
    } else {
        let is_bad_alloc = |pointer| is_bad_alloc_in_flight(memory, pointer) == Some(true);
        pointers(memory, sp).any(is_bad_alloc).then_some(CPP_FAILURE)
    }
}

fn proved(stack: &Stack) -> impl Iterator<Item = &RawFrame> {
    stack.frames.iter().take(DEEPEST).take_while(|frame| !frame.found_by.is_guess())
}

/// We know the address of the one that is linked with us, so that one needs no symbol.
fn is_in_rust_error_handler(frame: &RawFrame, scene: &Scene<'_>, plan: &Plan) -> bool {
    let is_named = || {
        let module = process::module_at(scene.process.modules, frame.code_address())?;
        let name =
            scene.symbols.resolve(module, frame.code_address(), Detail::Names).pop()?.function?;
        Some(is_rust_error_handler(&name))
    };
    scene.unwinder.is_in_function(frame, plan.landmarks.allocation_error)
        || is_named() == Some(true)
}

fn pointers(memory: &dyn Memory, start: Address) -> impl Iterator<Item = Address> {
    /// Linux maps nothing lower.
    const LOWEST: u64 = 64 << 10;
    let words = (0..REACH).step_by(8).filter_map(move |offset| memory.read_address(start + offset));
    words.filter(|word| (LOWEST..1 << 56).contains(&word.0))
}

/// Another library's stripped copy of Rust's runtime shows only by the message that it printed just
/// before the abort: a pointer to the last piece is left below the stack pointer (1.95, std/src/alloc.rs).
fn is_rust_last_words(memory: &dyn Memory, pointer: Address) -> bool {
    const BEFORE: usize = 24;
    let mut text = [0; BEFORE + 16];
    let find = |text: &[u8], piece: &[u8]| text.windows(piece.len()).any(|window| window == piece);
    memory.read(pointer - BEFORE as u64, &mut text).is_some()
        && find(&text[..BEFORE], b"memory allocation of ")
        && find(&text[BEFORE..], b" bytes failed\n")
}

/// Whether `header` is the `_Unwind_Exception` of a `std::bad_alloc` that is being handled, as it is
/// by `std::terminate`. The offsets are those of `__cxa_exception` in the Itanium C++ ABI, 2.2.1,
/// and of the count of references before it in GCC 12's unwind-cxx.h and LLVM 14's cxa_exception.h.
fn is_bad_alloc_in_flight(memory: &dyn Memory, header: Address) -> Option<bool> {
    const TYPE: u64 = 80;
    const HANDLER_COUNT: u64 = 40;
    let references = match &memory.read_u64(header)?.to_be_bytes() {
        b"GNUCC++\0" => header - TYPE - 16,
        b"CLNGC++\0" => header - TYPE - 8,
        _ => return None,
    };
    // One that was caught and freed keeps its other fields, and the stack may still point to it.
    let is_live = (1..256).contains(&memory.read_u32(references)?);
    let is_handled = memory.read_u32(header - HANDLER_COUNT)? as i32 > 0;
    let name = memory.read_address(memory.read_address(header - TYPE)? + 8)?;
    Some(is_live && is_handled && memory.read_c_string(name, 16)? == b"St9bad_alloc")
}
