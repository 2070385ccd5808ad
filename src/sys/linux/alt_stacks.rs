//! Gets every thread an alternate stack: this one, those already running, and those to come.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

pub(crate) use super::running_threads::serve_running_threads;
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
