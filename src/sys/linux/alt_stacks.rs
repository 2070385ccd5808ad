//! Gets every thread an alternate stack: this one, those already running, and those to come.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{stat_field, status_field};
use crate::handler::adopt::{self, BlockedCall};
use crate::handler::{dispositions, os, signal_stacks};
use crate::process::Address;
use crate::sys::thread_start;

pub(super) static REAL_PTHREAD_CREATE: AtomicUsize = AtomicUsize::new(0);

/// Serves the calling thread. It must run before anything else here.
pub(crate) fn prepare() {
    /// Linux 5.14, include/uapi/linux/auxvec.h.
    const AT_MINSIGSTKSZ: libc::c_ulong = 51;
    // SAFETY: it only reads the process's auxiliary vector.
    let frame_size = unsafe { libc::getauxval(AT_MINSIGSTKSZ) } as usize;
    thread_start::prepare(frame_size.max(libc::SIGSTKSZ));
}

type ThreadMain = crate::handler::host_fn!((*mut c_void) -> *mut c_void);

/// Stands in for `pthread_create`.
pub(super) unsafe extern "C" fn host_pthread_create(
    thread: *mut c_void,
    attributes: *const c_void,
    main: ThreadMain,
    argument: *mut c_void,
) -> i32 {
    type Create = unsafe extern "C" fn(*mut c_void, *const c_void, *const (), *mut c_void) -> i32;

    /// `pthread_exit` unwinds through this, so it holds nothing to drop.
    unsafe extern "C-unwind" fn start_thread(start: *mut c_void) -> *mut c_void {
        // SAFETY: `start` is the pair that was allocated below, and this thread is its only owner.
        unsafe {
            let (main, argument) = start.cast::<(ThreadMain, *mut c_void)>().read();
            libc::free(start);
            thread_start::serve_new_thread();
            crate::handler::tripwire::wire_new_thread();
            main(argument)
        }
    }

    // SAFETY: the real function was stored before we stood in for it, and gets the host's arguments.
    // The pair comes from `malloc` because the global allocator may itself be starting this thread.
    unsafe {
        let create = std::mem::transmute::<usize, Create>(REAL_PTHREAD_CREATE.load(SeqCst));
        let start = libc::malloc(size_of::<(ThreadMain, *mut c_void)>());
        if start.is_null() {
            return create(thread, attributes, main as _, argument);
        }
        start.cast::<(ThreadMain, *mut c_void)>().write((main, argument));
        let error = create(thread, attributes, start_thread as _, start);
        if error != 0 {
            libc::free(start);
        }
        error
    }
}

/// The ids of the other threads, as `/proc` numbers them.
pub(crate) fn other_threads() -> Vec<u64> {
    let own = os::proc_dir().to_string();
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(|id| own != format!("/proc/{id}")).collect()
}

/// Asks each of `threads` to set its stack. There is no need to wait: a thread takes its pending
/// signal before it runs any more of its own code.
pub(crate) fn serve_running_threads(threads: &[u64]) {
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

/// The system call that the thread is blocked in, if it is.
pub(super) fn blocked_call(dir: &Path) -> Option<BlockedCall> {
    let mut buffer = [0; 256];
    let mut words = str::from_utf8(read_once(&dir.join("syscall"), &mut buffer)?)
        .ok()?
        .split_ascii_whitespace();
    let number = words.next()?.parse().ok()?;
    let values: Vec<u64> =
        words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let &[first, second, third, fourth, _, _, sp, pc] = values.as_slice() else { return None };
    Some(BlockedCall {
        number,
        arguments: [first, second, third, fourth],
        sp: Address(sp),
        pc: Address(pc),
    })
}

/// Half the system calls of `fs::read`, which counts when there are many threads.
pub(super) fn read_once<'a>(path: &Path, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let len = File::open(path).ok()?.read(buffer).ok()?;
    Some(&buffer[..len])
}
