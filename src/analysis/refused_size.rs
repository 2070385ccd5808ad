//! The size of a refused allocation, from what the aborting thread's frames still hold.

use crate::process::{self, Arch, MemoryExt, Process, Registers};
use crate::symbols::Symbolizer;
use crate::unwind::{RawFrame, Unwinder};

/// `frames` end with `handle_alloc_error`. The only one that has locals is `rust_oom`, which lends
/// the `Layout` to a closure (1.94 to 1.97, std/src/alloc.rs). Link-time optimization removes it.
pub(super) fn in_rust(process: &Process<'_>, frames: &[RawFrame]) -> Option<u64> {
    const RECORD_AND_LAYOUT: u64 = 32;
    let base = |frame: &RawFrame| process::module_at(process.modules, frame.pc).map(|it| it.base);
    let runtime = base(frames.last()?);
    let fits = |pair: &&[RawFrame]| {
        base(&pair[0]) == runtime && pair[1].sp - pair[0].sp == RECORD_AND_LAYOUT
    };
    let mut layouts = frames.windows(2).filter(fits).filter_map(|pair| {
        let align = process.memory.read_u64(pair[0].sp)?;
        let size = process.memory.read_u64(pair[0].sp + 8)?;
        let is_layout = align.is_power_of_two() && align <= 1 << 29 && size as i64 > 0;
        is_layout.then_some(size)
    });
    layouts.next().filter(|_| layouts.next().is_none())
}

/// libstdc++'s `operator new` keeps the size in a register for the next try, and an exception that
/// nothing catches unwinds no frame. libc++'s reuses the register for the exception's address.
pub(super) fn in_cpp(
    process: &Process<'_>,
    registers: &Registers,
    frames: &[RawFrame],
    unwinder: &Unwinder<'_>,
    symbols: &Symbolizer,
) -> Option<u64> {
    // `mov rdi, rbx` or `mov x0, x19`, which passes the size to `malloc`; and that register's number.
    let (passes_size, register): (&[u8], _) = match process.arch {
        Arch::X86_64 => (&[0x48, 0x89, 0xdf], 3),
        Arch::Aarch64 => (&[0xe0, 0x03, 0x13, 0xaa], 19),
    };
    let in_new = |frame: &&RawFrame| {
        let module = process::module_at(process.modules, frame.pc);
        let Some((start, size)) = module.and_then(|it| symbols.find(it, "_Znwm")) else {
            return false;
        };
        let code = process.memory.read_up_to(start, size.min(256) as usize);
        // On x86_64 the `throw` is a function of its own, with no name, that a `je` leads to.
        let cold = (6..).zip(code.windows(6)).filter_map(|(end, bytes)| match *bytes {
            [0x0f, 0x84, a, b, c, d] => Some(start + end + i32::from_le_bytes([a, b, c, d]) as u64),
            _ => None,
        });
        memchr::memmem::find(&code, passes_size).is_some()
            && cold.chain([start]).any(|part| unwinder.is_in_function(frame, part))
    };
    let size = unwinder.register_in(frames.iter().find(in_new)?, registers, register)?;
    (size > 0 && process.memory.read_u32(process::Address(size)).is_none()).then_some(size)
}
