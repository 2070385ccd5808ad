//! The message behind an abort: a Rust panic's, a failed `assert`'s, or the C library's.

use super::guard::OwnMemory;
use super::incident::{Incident, Landmarks, Plan};
use super::notes::{NotesAt, Panic};
use crate::base::Memory;
use crate::base::report::Kind;

// The panics that Rust's runtime adds on its way to the abort (1.95, core/src/panicking.rs).
const CANNOT_UNWIND: &[u8] = b"panic in a function that cannot unwind";
const IN_CLEANUP: &[u8] = b"panic in a destructor during cleanup";

/// Replaces the incident's message, if the thread left a better one.
pub(super) fn explain_abort(incident: &mut Incident, plan: &Plan) {
    let panicking = NotesAt::all(&OwnMemory, plan.landmarks.notes).find_map(|notes| {
        // Only a thread that has panicked is asked: for any other, `std` might allocate its locals.
        let last = notes.last_panic(incident.thread, u64::MAX)?;
        let function = notes.is_panicking_function()?.0 as usize;
        // SAFETY: each copy stores a function of this type, and a fault here is recovered from.
        let is_panicking =
            unsafe { core::mem::transmute::<usize, extern "C" fn() -> bool>(function) };
        is_panicking().then_some((notes, last))
    });
    match panicking {
        Some((notes, last)) => explain_panic(incident, notes, last),
        None => explain_c_library(incident, &OwnMemory, &plan.landmarks),
    }
}

fn explain_panic(incident: &mut Incident, notes: NotesAt<'_>, last: Panic) {
    let thread = incident.thread;
    let before = |panic: &Panic| notes.last_panic(thread, panic.serial);
    let is_double = last.text().starts_with(IN_CLEANUP);
    let has_unwound = is_double || last.text().starts_with(CANNOT_UNWIND);
    let real = before(&last).filter(|_| has_unwound);
    incident.kind = Kind::Panic;
    incident.unwound_panic = real.as_ref().map(|real| (notes.address, real.serial));
    incident.message.truncate(0);
    incident.message.push(real.as_ref().unwrap_or(&last).text());
    if let Some(first) = real.as_ref().filter(|_| is_double).and_then(before) {
        incident.message.push(b", while unwinding from: ");
        incident.message.push(first.text());
    } else if real.is_some() {
        incident.message.push(b", which reached a function that cannot unwind");
    }
}

/// Replaces the message with the system libraries' own, if they left one.
pub(crate) fn explain_c_library(
    incident: &mut Incident,
    memory: &dyn Memory,
    landmarks: &Landmarks,
) {
    let Some(text) = super::modules::abort_text(memory, landmarks) else { return };
    incident.message.truncate(0);
    incident.message.fill(usize::MAX, |room| {
        let len = memory.read_string(text, room);
        room.get(..len).unwrap_or_default().trim_ascii_end().len()
    });
}
