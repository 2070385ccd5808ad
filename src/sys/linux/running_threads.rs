//! Asks the threads that were there before `init` to set their alternate stacks.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::proc_files::{blocked_call, other_threads, read_once, stat_field, status_field};
use crate::handler::{adopt, dispositions, os, signal_stacks};
use crate::process::Address;

/// There is no need to wait: a thread takes its pending signal before it runs any more of its own code.
pub(crate) fn serve_running_threads() {
    let threads = other_threads();
    let is_emulated = is_emulated();
    crate::handler::signals::IS_EMULATED.store(is_emulated, std::sync::atomic::Ordering::SeqCst);
    if threads.is_empty() || is_emulated {
        return;
    }
    let status = fs::read("/proc/thread-self/status").unwrap_or_default();
    // A debugger would stop at the signal as if it were a crash.
    if status_field(&status, "TracerPid") != Some("0") {
        return;
    }
    let is_renumbered = status_field(&status, "Pid") != Some(&os::thread_id().to_string());
    signal_stacks::stock(threads.len());
    adopt::QUESTIONS.get_or_init(|| threads.iter().map(|_| Default::default()).collect());
    for (index, &id) in threads.iter().enumerate() {
        let dir = format!("/proc/self/task/{id}");
        let id =
            if is_renumbered { super::threads::id_in_namespace(Path::new(&dir)) } else { Some(id) };
        id.and_then(|id| ask(Path::new(&dir), id, index));
    }
}

/// Under qemu-user, `/proc` lists the emulator's own threads too, and a signal to one is fatal. The
/// kernel then sees our system calls come from the emulator's stack.
fn is_emulated() -> bool {
    const NEAR: u64 = 64 << 10;
    let here = 0u8;
    let call = blocked_call(Path::new("/proc/thread-self"));
    call.is_some_and(|call| call.sp.0.abs_diff(Address::of(&raw const here).0) > NEAR)
}

fn ask(dir: &Path, thread: u64, index: usize) -> Option<()> {
    let (signal, call) = (carrier(dir)?, blocked_call(dir));
    if let Some(call) = call {
        adopt::way_to_resume(call.number, call.arguments)?;
    }
    adopt::ask(index, thread, signal, call.unwrap_or_default())
}

/// One of our signals that the thread lets in and the host has no handler for.
fn carrier(dir: &Path) -> Option<i32> {
    /// Only the C library blocks its own first signal, and only for a moment, as while a thread starts.
    const PASSING: u64 = os::bit(32);
    let mut buffer = [0; 1024];
    if cfg!(target_env = "musl") {
        await_start(dir, &mut buffer);
    }
    let mut blocked: u64 =
        stat_field(read_once(&dir.join("stat"), &mut buffer)?, 32)?.parse().ok()?;
    if blocked & os::bit(libc::SIGSYS) != 0 {
        let status = fs::read(dir.join("status")).ok()?;
        let whole = u64::from_str_radix(status_field(&status, "SigBlk")?, 16).ok()?;
        blocked = if whole & PASSING != 0 { 0 } else { whole };
    }
    let mut signals =
        [libc::SIGSYS, libc::SIGFPE, libc::SIGILL, libc::SIGBUS, libc::SIGSEGV].into_iter();
    signals
        .find(|&signal| blocked & os::bit(signal) == 0 && !dispositions::of(signal).is_function())
}

/// musl starts a thread with the mask of one that blocks every signal, so its own must be waited for.
fn await_start(dir: &Path, buffer: &mut [u8]) {
    const MOST_MILLISECONDS: usize = 500;
    /// All but `SIGKILL` and `SIGSTOP`, as `stat` gives it.
    const EVERY_SIGNAL: &str = "2147221247";
    for _ in 0..MOST_MILLISECONDS {
        let stat = read_once(&dir.join("stat"), buffer).unwrap_or_default();
        // Its state, the processor time that it has had, and its mask.
        match [3, 14, 15, 32].map(|number| stat_field(stat, number).unwrap_or_default()) {
            ["R" | "D", "0", "0", EVERY_SIGNAL] => std::thread::sleep(Duration::from_millis(1)),
            _ => return,
        }
    }
}
