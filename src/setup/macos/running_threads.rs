//! Gets threads an alternate stack: this one, those to come, and those already running that can take
//! a signal without noticing.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::handler::adopt::{ASKED, CARRIER};
use crate::handler::darwin::waits::can_take_signal;
use crate::handler::mach::{self, Port};
use crate::handler::stand_ins::threads;
use crate::handler::vm_stderr::VM_IMAGE;
use crate::handler::{dispositions, os, signal_stacks};
use crate::process::{Address, Memory};

type Hook = extern "C" fn(event: u32, thread: libc::pthread_t, address: *mut c_void, size: usize);

/// The hook that ours replaced, or 0.
static EARLIER_HOOK: AtomicUsize = AtomicUsize::new(0);

/// Serves the calling thread and every later one.
pub(crate) fn prepare_signal_stacks() {
    /// AVX-512's is the largest, at under 3 KiB.
    const SIGNAL_FRAME: usize = 4096;
    unsafe extern "C" {
        /// The `libc` crate's declaration does not allow for a null result.
        fn pthread_introspection_hook_install(hook: Hook) -> Option<Hook>;
    }
    signal_stacks::prepare(SIGNAL_FRAME);
    // SAFETY: our library is never unloaded.
    let earlier = unsafe { pthread_introspection_hook_install(on_thread_event) };
    EARLIER_HOOK.store(earlier.map_or(0, |hook| hook as usize), SeqCst);
}

extern "C" fn on_thread_event(
    event: u32,
    thread: libc::pthread_t,
    address: *mut c_void,
    size: usize,
) {
    /// Sent on the new thread (libpthread 539, include/pthread/introspection.h).
    const THREAD_START: u32 = 2;
    if event == THREAD_START {
        threads::serve_new_thread();
    }
    // SAFETY: the word is 0 or a hook.
    let earlier = unsafe { std::mem::transmute::<usize, Option<Hook>>(EARLIER_HOOK.load(SeqCst)) };
    if let Some(earlier) = earlier {
        earlier(event, thread, address, size);
    }
}

/// There is no need to wait: a thread takes its pending signal before it runs any more of its own code.
pub(crate) fn serve_running_threads() {
    /// XNU 11417, bsd/sys/proc_info.h.
    const PROC_FLAG_TRACED: u32 = 2;
    let mut threads = Vec::new();
    mach::each_thread(|port| threads.push(port));
    // A debugger would stop at the signal as if it were a crash.
    let is_alone = crate::reporter::process_info(os::process_id())
        .is_some_and(|info| info.pbi_flags & PROC_FLAG_TRACED == 0);
    if is_alone && dispositions::of(CARRIER).handler() == libc::SIG_DFL {
        let asked: &[_] = Vec::leak(threads.iter().map(|_| AtomicU64::new(0)).collect());
        ASKED.set(asked);
        threads.iter().zip(asked).for_each(|(thread, mark)| ask(thread, mark));
    }
    threads.iter().for_each(Port::release);
}

/// The thread is suspended meanwhile, so this takes no lock: not even that of `pthread_kill`.
fn ask(thread: &Port, mark: &AtomicU64) {
    unsafe extern "C" {
        safe fn __pthread_kill(port: u32, signal: i32) -> i32;
    }
    let Some((id, _)) = thread.identity().filter(|(id, _)| *id != os::thread_id()) else { return };
    let [start, end] = VM_IMAGE.each_ref().map(|word| Address(word.load(SeqCst)));
    if thread.suspend() {
        if thread.registers().is_some_and(|it| can_take_signal(&ByKernel, &it, &(start..end))) {
            mark.store(id, SeqCst);
            if __pthread_kill(thread.0, CARRIER) != 0 {
                mark.store(0, SeqCst);
            }
        }
        thread.resume();
    }
}

/// Our own memory, read by the kernel, which fails where we would fault.
struct ByKernel;

impl Memory for ByKernel {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let (size, to) = (buffer.len() as u64, buffer.as_mut_ptr() as u64);
        // SAFETY: the kernel writes no more than the buffer holds.
        let result =
            unsafe { mach2::vm::mach_vm_read_overwrite(mach::task(), address.0, size, to, &mut 0) };
        if result == 0 { buffer.len() } else { 0 }
    }
}
