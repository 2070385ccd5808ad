//! A NIF or plugin that ends its host by calling `exit`.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use super::endings::{self, LEAN_PANIC};
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::base::{Address, Registers};
use crate::handler::cpu::Call;
use crate::handler::vm_stderr::VM_IMAGE;
use crate::handler::walk::{self, Reach};
use crate::handler::{modules, os};

/// The process that `init` ran in, until it begins to exit. A child that a library forks has no other
/// way to end than `_exit`, and a library's exit handler only hastens an exit that is under way.
static WATCHED: AtomicU32 = AtomicU32::new(0);

pub(crate) fn watch() {
    WATCHED.store(os::process_id(), SeqCst);
}

/// Says whether this is the first exit of the watched process.
fn begin_exit() -> bool {
    WATCHED.compare_exchange(os::process_id(), 0, SeqCst, SeqCst).is_ok()
}

fn is_host(code: Address) -> bool {
    code.0 != 0 && modules::is_permanent(code)
}

/// Only the BEAM and Lean are known to have an exit of their own. In any other program a library that
/// was loaded later may be the ordinary way out.
fn has_own_exit() -> bool {
    [&VM_IMAGE, &LEAN_PANIC].iter().any(|[start, _]| is_host(Address(start.load(SeqCst))))
}

pub(super) fn report_if_guest(call: &Call) {
    if begin_exit() && has_own_exit() && !is_host(call.caller().pc()) {
        report(&call.caller(), Some(call.arguments[0] as i32));
    }
}

/// For an `exit` that the C library called itself, seen from our exit handler.
pub(super) fn report_if_for_guest(registers: &Registers, status: Option<i32>) {
    if begin_exit() && has_own_exit() && was_asked_by_guest(registers) {
        report(registers, status);
    }
}

#[inline(never)]
fn was_asked_by_guest(registers: &Registers) -> bool {
    /// From our handler, through `exit` and `err` or `error`.
    const DEEPEST: usize = 10;
    let callers = walk::frames(registers, Reach::Safe).take(DEEPEST).map(|frame| frame.pc);
    // Our handler may itself be in a guest.
    callers.skip_while(|&pc| !is_host(pc)).any(|pc| !is_host(pc))
}

/// Apart, so that an ordinary exit needs no stack for the message.
#[inline(never)]
fn report(registers: &Registers, status: Option<i32>) {
    let mut message = Text::<80>::of(b"a loaded library ended the process");
    if let Some(status) = status {
        message.print(format_args!(" with exit status {status}"));
    }
    endings::report(Kind::Exit, message.as_bytes(), registers);
}
