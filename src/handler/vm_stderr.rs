//! The last line that the Erlang VM printed on standard error. When it gives up, it keeps no copy.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use super::incident::{Incident, Plan};
use super::os;
use super::walk::Trace;
use crate::base::text::Text;

pub(crate) type Line = Text<600>;

/// What follows the real message when the VM writes a crash dump (`break.c`, OTP 25 to 29).
const DUMP_NOTICE: &[u8] = b"Crash dump is being written";
/// A line older than this has nothing to do with an abort.
const RECENT: Duration = Duration::from_secs(2);

/// Where the VM's own code starts and ends.
pub(crate) static VM_IMAGE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

static SHARED: Shared = Shared { busy: AtomicBool::new(false), tail: UnsafeCell::new(Tail::EMPTY) };

struct Shared {
    busy: AtomicBool,
    tail: UnsafeCell<Tail>,
}

// SAFETY: `tail` is only reached through `with_tail`.
unsafe impl Sync for Shared {}

struct Tail {
    thread: u64,
    time: Duration,
    line: Line,
    has_ended: bool,
    line_before: Line,
}

impl Tail {
    const EMPTY: Self = Self {
        thread: 0,
        time: Duration::ZERO,
        line: Line::EMPTY,
        has_ended: false,
        line_before: Line::EMPTY,
    };

    fn is_current(&self) -> bool {
        self.thread == os::thread_id() && os::uptime().saturating_sub(self.time) < RECENT
    }

    fn is_dump_notice(&self) -> bool {
        self.line.as_bytes().starts_with(DUMP_NOTICE)
    }
}

/// Never waits: while another thread is printing, this one goes unheard.
fn with_tail<T>(work: impl FnOnce(&mut Tail) -> Option<T>) -> Option<T> {
    if SHARED.busy.swap(true, SeqCst) {
        return None;
    }
    // SAFETY: `busy` was false, so there is no other reference.
    let result = work(unsafe { &mut *SHARED.tail.get() });
    SHARED.busy.store(false, SeqCst);
    result
}

/// Notes what this thread printed, and returns the last line that it completes.
pub(crate) fn note(text: &[u8]) -> Option<Line> {
    with_tail(|tail| {
        // The notice is left unfinished for as long as the dump takes.
        let is_dumping = tail.is_dump_notice() && !tail.has_ended;
        if !is_dumping && !tail.is_current() {
            *tail = Tail::EMPTY;
        }
        (tail.thread, tail.time) = (os::thread_id(), os::uptime());
        let mut completed = None;
        for &byte in text.iter().filter(|&&byte| byte != b'\r') {
            let is_end = byte == b'\n';
            match (tail.has_ended, is_end) {
                (false, false) => tail.line.push(&[byte]),
                (false, true) => completed = Some(tail.line),
                (true, false) => (tail.line_before, tail.line) = (tail.line, Line::of(&[byte])),
                (true, true) => {}
            }
            tail.has_ended = is_end;
        }
        completed
    })
}

/// If it is the VM that called `abort`, the message becomes what it has just printed.
pub(super) fn explain_abort(incident: &mut Incident, plan: &Plan) {
    let ([vm_start, vm_end], (start, end)) = (&VM_IMAGE, plan.landmarks.abort);
    let vm = vm_start.load(SeqCst)..vm_end.load(SeqCst);
    if vm.is_empty() {
        return;
    }
    let trace = Trace::of(&incident.registers);
    let mut from_abort = trace.frames().take(8).skip_while(|&(pc, _)| pc <= start || end < pc);
    if !from_abort.nth(1).is_some_and(|(caller, _)| vm.contains(&caller.0)) {
        return;
    }
    let last_line = with_tail(|tail| {
        tail.is_current().then_some(if tail.is_dump_notice() {
            tail.line_before
        } else {
            tail.line
        })
    });
    incident.message = Text::of(b"the Erlang VM aborted");
    if let Some(line) = last_line.filter(|line| !line.is_empty()) {
        incident.message.push(b" after printing: ");
        incident.message.push(line.as_bytes());
    }
}
