//! Whether an abort came of a failed allocation.

use super::memory::{DEEPEST, RUST_FAILURE, is_rust_error_handler};
use super::refused_size;
use crate::process::{self, Address, Arch, Memory, MemoryExt, Process, Thread};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{RawFrame, Stack, Unwinder};

/// How much stack is searched on each side of the stack pointer.
const REACH: u64 = 2048;

const CPP_FAILURE: &str = "an allocation failed with std::bad_alloc";

/// The cause and the size, if the thread with this stack is aborting because an allocation failed. It goes
/// by what the thread is doing now, so a failure that the program got over counts for nothing.
///
/// `error_handler` is the `handle_alloc_error` that is linked with us, and so needs no symbol.
pub(super) fn failure(
    process: &Process<'_>,
    thread: &Thread,
    stack: &Stack,
    error_handler: Address,
    unwinder: &Unwinder<'_>,
    symbols: &Symbolizer,
) -> Option<(&'static str, Option<u64>)> {
    let (memory, sp) = (process.memory, stack.frames.first()?.sp);
    let name = |frame: &RawFrame| {
        let module = process::module_at(process.modules, frame.code_address())?;
        symbols.resolve(module, frame.code_address(), Detail::Names).pop()?.function
    };
    let is_error_handler = |frame| {
        unwinder.is_in_function(frame, error_handler)
            || name(frame).is_some_and(|name| is_rust_error_handler(&name))
    };
    let proved = stack.frames.iter().take(DEEPEST).take_while(|it| !it.found_by.is_guess());
    let proved = &stack.frames[..proved.count()];
    if let Some(handler) = proved.iter().rposition(is_error_handler) {
        return Some((RUST_FAILURE, refused_size::in_rust(process, &proved[..=handler])));
    }
    if pointers(memory, sp - REACH).any(|pointer| is_rust_failure_message(memory, pointer)) {
        return Some((RUST_FAILURE, None));
    }
    let is_bad_alloc = |pointer| is_bad_alloc_in_flight(memory, pointer) == Some(true);
    let caught = thread
        .thread_pointer
        .into_iter()
        .flat_map(|at| caught_exceptions(memory, process.arch, at));
    let size = || refused_size::in_cpp(process, &thread.registers?, proved, unwinder, symbols);
    pointers(memory, sp).chain(caught).any(is_bad_alloc).then(|| (CPP_FAILURE, size()))
}

/// Where the `_Unwind_Exception` of a caught exception may be. Inside a `catch` block only the C++
/// runtime's thread-local `__cxa_eh_globals` is sure to point to it.
fn caught_exceptions(
    memory: &dyn Memory,
    arch: Arch,
    thread_pointer: Address,
) -> impl Iterator<Item = Address> {
    /// How far it is into a `__cxa_exception`: in libstdc++, and in libc++abi since LLVM 10.
    const HEADER_AT: [u64; 2] = [80, 96];
    const MOST_MODULES: u64 = 128;
    // The libraries that a program starts with have their variables beside the thread pointer.
    let beside = (0..16).map(move |index| thread_pointer - 8 * REACH + index * REACH);
    // Those loaded later are listed in glibc's vector, of which the length precedes the first entry.
    let vector_at = if arch == Arch::X86_64 { thread_pointer + 8 } else { thread_pointer };
    let vector = memory.read_address(vector_at).unwrap_or_default();
    let count = memory.read_u64(vector - 16).unwrap_or(0).min(MOST_MODULES);
    let blocks = (1..=count).filter_map(move |index| memory.read_address(vector + 16 * index));
    let listed = blocks.flat_map(move |block| pointers(memory, block).take(8));
    let words = beside.flat_map(move |start| pointers(memory, start)).chain(listed);
    words.flat_map(|exception| HEADER_AT.map(|offset| exception + offset))
}

fn pointers(memory: &dyn Memory, start: Address) -> impl Iterator<Item = Address> {
    /// Linux maps nothing lower.
    const LOWEST: u64 = 64 << 10;
    let words = (0..REACH).step_by(8).filter_map(move |offset| memory.read_address(start + offset));
    words.filter(|word| (LOWEST..1 << 56).contains(&word.0))
}

/// Another library's stripped copy of Rust's runtime shows only by the message that it printed just
/// before the abort: a pointer to the last piece is left below the stack pointer (1.95, std/src/alloc.rs).
fn is_rust_failure_message(memory: &dyn Memory, pointer: Address) -> bool {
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
