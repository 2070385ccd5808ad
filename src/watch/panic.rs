//! Notes each panic, in case it turns out to be fatal, and passes it on to the earlier hook.

use std::panic::{self, PanicHookInfo};
use std::sync::atomic::Ordering::SeqCst;

use crate::base::text::Text;
use crate::handler::notes::{NOTES, PANIC_BYTES};
use crate::handler::walk::{self, Reach};
use crate::handler::{cpu, os};

pub(crate) fn install() {
    // `set_hook` would panic.
    if std::thread::panicking() {
        return;
    }
    NOTES.header.is_panicking.store(is_panicking as *const () as usize, SeqCst);
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        note(info);
        earlier(info);
    }));
}

extern "C" fn is_panicking() -> bool {
    std::thread::panicking()
}

fn note(info: &PanicHookInfo<'_>) {
    const FRAME_BYTES: usize = 16;
    /// Leaves room for the location.
    const LONGEST_PAYLOAD: usize = PANIC_BYTES - 256;
    let payload = info.payload();
    let text = payload
        .downcast_ref::<&str>()
        .copied()
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let mut message =
        Text::<PANIC_BYTES>::of(text.unwrap_or("a panic whose payload is not text").as_bytes());
    message.truncate(LONGEST_PAYLOAD);
    if let Some(location) = info.location() {
        message.print(format_args!(" (at {location})"));
    }
    let mut stack = Text::<{ PANIC_BYTES + 1 }>::EMPTY;
    let callers = walk::frames(&cpu::current_registers(), Reach::Safe).skip(1);
    for frame in callers.take(PANIC_BYTES / FRAME_BYTES) {
        stack.push(&frame.pc.0.to_le_bytes());
        stack.push(&frame.sp.0.to_le_bytes());
    }
    NOTES.add_panic(os::thread_id(), stack.as_bytes(), message.as_bytes());
}
