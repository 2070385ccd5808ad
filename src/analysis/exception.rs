//! The type and text of a C++ exception that nothing caught. None of the process's code is run.
//!
//! The layouts are those of the Itanium C++ ABI, 2.2.1 and 2.9.5, as in GCC 12's unwind-cxx.h and
//! LLVM 14's cxa_exception.h.

use crate::process::{self, Address, Arch, Memory, MemoryExt, Process};
use crate::report::UNCAUGHT_EXCEPTION;
use crate::symbols::{Detail, Symbolizer, demangle};
use crate::unwind::Stack;

/// `std::terminate` is within this many frames, and bytes of stack, of the abort.
const NEAR_TOP: usize = 16;
const REACH: usize = 16 << 10;
const LONGEST_TEXT: usize = 1500;
/// The size of `_Unwind_Exception`, which the thrown object follows.
const HEADER: u64 = 32;

/// The cause, if the thread with this stack is aborting in `std::terminate` with an exception.
pub(super) fn uncaught(
    process: &Process<'_>,
    stack: &Stack,
    symbols: &Symbolizer,
) -> Option<String> {
    let name = |address| {
        let module = process::module_at(process.modules, address)?;
        symbols.resolve(module, address, Detail::Names).pop()?.function
    };
    let mut callers = stack.frames.iter().take(NEAR_TOP).filter_map(|it| name(it.code_address()));
    callers.find(|name| is_terminating(name))?;

    let memory = process.memory;
    let words = memory.read_up_to(stack.frames.first()?.sp, REACH);
    let mut words = words.as_chunks().0.iter().map(|word| Address(u64::from_le_bytes(*word)));
    let (object, type_info) = words.find_map(|word| thrown(memory, word))?;
    let mangled = type_name(memory, type_info)?;
    let text = match exception_base(memory, type_info, object, 0) {
        Some(base) => Some(what(process, base, name)),
        None if mangled == "PKc" => Some(memory.read_address(object)),
        None => None,
    };
    let kind = demangle(&format!("_ZTS{mangled}"));
    let kind = kind.strip_prefix("typeinfo name for ").unwrap_or(&mangled);
    Some(match text.map(|text| read_text(memory, text?)) {
        Some(Some(text)) => format!("{UNCAUGHT_EXCEPTION} {kind}: {text}"),
        Some(None) => format!("{UNCAUGHT_EXCEPTION} {kind}, whose what() could not be read"),
        None => format!("{UNCAUGHT_EXCEPTION} {kind}"),
    })
}

/// An abort in a `catch` block has an exception too, but none of these on its stack.
fn is_terminating(function: &str) -> bool {
    ["std::terminate", "__cxa_throw", "__cxa_rethrow", "__gxx_personality_v0"]
        .iter()
        .any(|name| function.starts_with(name))
}

/// The object and its `type_info`, if `header` is the `_Unwind_Exception` of one that is being handled.
fn thrown(memory: &dyn Memory, header: Address) -> Option<(Address, Address)> {
    const TYPE: u64 = 80;
    const HANDLER_COUNT: u64 = 40;
    let [class @ .., is_dependent] = memory.read_u64(header)?.to_be_bytes();
    let references = match &class {
        b"GNUCC++" => TYPE + 16,
        b"CLNGC++" => TYPE + 8,
        _ => return None,
    };
    // `std::rethrow_exception` makes a second header, which points to the object.
    let object = match (is_dependent, &class) {
        (0, _) => header + HEADER,
        (1, b"GNUCC++") => memory.read_address(header - TYPE)?,
        (1, _) => memory.read_address(header - references)?,
        _ => return None,
    };
    // One that was caught and freed keeps most fields, and the stack may still point to it.
    let is_live = (1..1 << 16).contains(&memory.read_u32(object - HEADER - references)?);
    let is_handled = memory.read_u32(header - HANDLER_COUNT)? as i32 > 0;
    Some((object, memory.read_address(object - HEADER - TYPE)?)).filter(|_| is_live && is_handled)
}

fn type_name(memory: &dyn Memory, type_info: Address) -> Option<String> {
    // Apple's arm64 keeps a flag in the pointer's top bit, and GCC marks a local type with a star.
    let name = Address(memory.read_u64(type_info + 8)? & (u64::MAX >> 1));
    let name = String::from_utf8(memory.read_c_string(name, 1024)?).ok()?;
    Some(name.trim_start_matches('*').to_owned())
}

/// Where the `std::exception` inside `object` is, if its type has that base.
fn exception_base(
    memory: &dyn Memory,
    type_info: Address,
    object: Address,
    depth: u32,
) -> Option<Address> {
    const IS_VIRTUAL: i64 = 1;
    if type_name(memory, type_info).filter(|_| depth < 12)? == "St9exception" {
        return Some(object);
    }
    let search = |base, at| exception_base(memory, memory.read_address(base)?, at, depth + 1);
    let class_of_info = memory.read_address(memory.read_address(type_info)? - 8)?;
    match &*type_name(memory, class_of_info)? {
        "N10__cxxabiv120__si_class_type_infoE" => search(type_info + 16, object),
        "N10__cxxabiv121__vmi_class_type_infoE" => {
            (0..u64::from(memory.read_u32(type_info + 20)?.min(16))).find_map(|index| {
                let base = type_info + 24 + 16 * index;
                let flags = memory.read_u64(base + 8)? as i64;
                let mut offset = (flags >> 8) as u64;
                if flags & IS_VIRTUAL != 0 {
                    offset = memory.read_u64(memory.read_address(object)? + offset)?;
                }
                search(base, object + offset)
            })
        }
        _ => None,
    }
}

/// What `what()` would return. Nearly every one gives a field or a literal, which its code shows.
fn what(
    process: &Process<'_>,
    this: Address,
    name: impl Fn(Address) -> Option<String>,
) -> Option<Address> {
    let memory = process.memory;
    // It follows the two destructors in the table of virtual functions.
    let function = memory.read_address(memory.read_address(this)? + 16)?;
    let standard = ["std::runtime_error::what(", "std::logic_error::what("];
    if name(function).is_some_and(|name| standard.iter().any(|it| name.starts_with(it))) {
        return memory.read_address(this + 8);
    }
    match process.arch {
        Arch::X86_64 => returned_on_x86_64(memory, function, this),
        Arch::Aarch64 => returned_on_aarch64(memory, function, this),
    }
}

fn returned_on_x86_64(memory: &dyn Memory, function: Address, this: Address) -> Option<Address> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    /// `push rbp; mov rbp, rsp`, and without optimization `mov [rbp-8], rdi`.
    const PROLOGUE: [&[u8]; 3] = [ENDBR64, &[0x55, 0x48, 0x89, 0xe5], &[0x48, 0x89, 0x7d, 0xf8]];
    let code = memory.read_up_to(function, 32);
    let body = PROLOGUE.iter().fold(&code[..], |code, it| code.strip_prefix(*it).unwrap_or(code));
    let start = function + (code.len() - body.len()) as u64;
    let (value, rest) = match *body {
        // mov rax, [rdi+offset]
        [0x48, 0x8b, 0x47, offset, ref rest @ ..] => {
            (memory.read_address(this + offset as i8 as u64)?, rest)
        }
        // lea rax, [rdi+offset]
        [0x48, 0x8d, 0x47, offset, ref rest @ ..] => (this + offset as i8 as u64, rest),
        // lea rax, [rip+offset]
        [0x48, 0x8d, 0x05, a, b, c, d, ref rest @ ..] => {
            (start + 7 + i32::from_le_bytes([a, b, c, d]) as u64, rest)
        }
        _ => return None,
    };
    matches!(rest, [0xc3, ..] | [0x5d, 0xc3, ..]).then_some(value)
}

fn returned_on_aarch64(memory: &dyn Memory, function: Address, this: Address) -> Option<Address> {
    const BTI_C: u32 = 0xd503_245f;
    const RET: u32 = 0xd65f_03c0;
    const LDR_X0_FROM_X0: u32 = 0xf940_0000;
    let start = function + 4 * u64::from(memory.read_u32(function)? == BTI_C);
    let load = memory.read_u32(start)?;
    let is_getter = load & 0xffc0_03ff == LDR_X0_FROM_X0 && memory.read_u32(start + 4)? == RET;
    memory.read_address(this + 8 * u64::from(load >> 10 & 0xfff)).filter(|_| is_getter)
}

fn read_text(memory: &dyn Memory, start: Address) -> Option<String> {
    let bytes = memory.read_up_to(start, LONGEST_TEXT);
    let text = bytes.split(|&byte| byte == 0).next().filter(|_| !bytes.is_empty())?;
    Some(String::from_utf8_lossy(text).trim_end().to_owned())
}
