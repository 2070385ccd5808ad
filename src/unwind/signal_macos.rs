//! The registers that macOS saves on the stack when it delivers a signal.
//!
//! A handler returns to `_sigtramp` (libplatform 375, src/setjmp), which keeps a frame record just
//! below the stack pointer that the kernel started it with. The context records that pointer.

use super::RawFrame;
use super::window::Window;
use crate::base::darwin::{self, INFO_SIZE, MACHINE_AT, THREAD_STATE_AT, TRAMPOLINE_SP_AT};
use crate::process::{self, Address, Arch, Module, Registers};

/// On x86_64 the machine state comes first, and AVX-512's is under this.
const LARGEST_STATE: u64 = 4096;

/// The address of the `ucontext_t` and its registers, if `frame` is the trampoline's.
pub(super) fn interrupted(
    arch: Arch,
    frame: &RawFrame,
    modules: &[Module],
    stack: &mut Window,
) -> Option<(Address, Registers)> {
    let module = process::module_at(modules, frame.pc).filter(|_| !frame.is_interrupted())?;
    module.path.ends_with("libsystem_platform.dylib").then_some(())?;
    let (start, reach) = match arch {
        Arch::X86_64 => (frame.fp + 8, LARGEST_STATE),
        Arch::Aarch64 => (frame.fp + 16, 0),
    };
    let mut contexts = (0..=reach).step_by(8).map(|offset| start + INFO_SIZE + offset);
    let (context, machine) = contexts.find_map(|context| {
        let is_marked = stack.word(context + TRAMPOLINE_SP_AT)? == start.0;
        let machine = Address(stack.word(context + MACHINE_AT).filter(|_| is_marked)?);
        (machine - start < LARGEST_STATE).then_some((context, machine))
    })?;
    let mut state = [0; 34];
    for (index, word) in (0..).zip(&mut state) {
        *word = stack.word(machine + THREAD_STATE_AT + 8 * index)?;
    }
    Some((context, darwin::registers(arch, &state)))
}
