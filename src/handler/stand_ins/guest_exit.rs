//! A NIF or plugin that ends its host by calling `exit`.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use super::endings::{self, LEAN_PANIC};
use crate::base::Address;
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::handler::cpu::Call;
use crate::handler::vm_stderr::VM_IMAGE;
use crate::handler::{modules, os};

/// The process that `init` ran in, until it begins to exit. A child that a library forks has no other
/// way to end than `_exit`, and a library's exit handler only hastens an exit that is under way.
static WATCHED: AtomicU32 = AtomicU32::new(0);

pub(crate) fn watch() {
    WATCHED.store(os::process_id(), SeqCst);
}

/// Says whether this is the first exit of the watched process.
pub(super) fn begin_exit() -> bool {
    WATCHED.compare_exchange(os::process_id(), 0, SeqCst, SeqCst).is_ok()
}

/// Only the BEAM and Lean are known to have an exit of their own. In any other program a library that
/// was loaded later may be the ordinary way out.
pub(super) fn report_if_guest(call: &Call) {
    let [vm, lean] = [&VM_IMAGE, &LEAN_PANIC].map(|[start, _]| Address(start.load(SeqCst)));
    let is_host = |code: Address| code.0 != 0 && modules::is_permanent(code);
    if begin_exit() && (is_host(vm) || is_host(lean)) && !is_host(call.caller().pc()) {
        report(call);
    }
}

/// Apart, so that an ordinary exit needs no stack for the message.
#[inline(never)]
fn report(call: &Call) {
    let (mut message, status) = (Text::<80>::EMPTY, call.arguments[0] as i32);
    message.print(format_args!("a loaded library ended the process with exit status {status}"));
    endings::report(Kind::Exit, message.as_bytes(), &call.caller());
}
