//! Alternate stacks, without which a stack overflow cannot be handled.
//!
//! A thread has ours only while the host has given it none, and the host is never told of ours.

use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use libc::{SS_DISABLE, SS_ONSTACK, stack_t};

use super::{os, owner};

/// For our handler and the host's. The rest of a stack is for this CPU's signal frames.
const HANDLER_ROOM: usize = 128 << 10;
/// The start of each mapping. It suits any page size.
const GUARD: usize = 64 << 10;

static MAPPING_SIZE: AtomicUsize = AtomicUsize::new(0);
/// The key whose destructor frees a thread's stack.
pub(super) static KEY: AtomicU32 = AtomicU32::new(u32::MAX);
/// Stacks that no thread has at present.
static SPARES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

/// Serves the calling thread. It must run before anything else here.
pub(crate) fn prepare(frame_size: usize) {
    let size = HANDLER_ROOM.saturating_add(frame_size.saturating_mul(4)).next_multiple_of(GUARD);
    MAPPING_SIZE.store(size.saturating_add(GUARD), SeqCst);
    let mut key = 0;
    // SAFETY: `key` outlives the call, and our code stays in memory for good.
    if unsafe { libc::pthread_key_create(&mut key, Some(release)) } == 0 {
        KEY.store(key as _, SeqCst);
    }
    serve_this_thread();
}

pub(super) fn serve_this_thread() {
    if KEY.load(SeqCst) != u32::MAX
        && let Some(stack) = replacement_for(&os::signal_stack(), true)
    {
        // SAFETY: the stack is this thread's until it ends.
        unsafe { os::sigaltstack(&stack, null_mut()) }.ok();
    }
}

pub(super) fn leave_this_thread() {
    if is_ours(&os::signal_stack()) {
        // SAFETY: it leaves no stack in place.
        unsafe { os::sigaltstack(&os::NO_SIGNAL_STACK, null_mut()) }.ok();
    }
}

/// The usable size of our stacks. It is odd enough to tell ours from any other.
fn stack_size() -> usize {
    MAPPING_SIZE.load(SeqCst).wrapping_sub(GUARD).wrapping_sub(208)
}

pub(super) fn is_ours(stack: &stack_t) -> bool {
    stack.ss_size == stack_size()
}

fn stack_in(mapping: usize) -> stack_t {
    stack_t { ss_sp: mapping.wrapping_add(GUARD) as _, ss_flags: 0, ss_size: stack_size() }
}

/// A stack for the calling thread, if it has none. With `own`, it ends with the thread.
pub(super) fn replacement_for(current: &stack_t, own: bool) -> Option<stack_t> {
    if current.ss_flags & SS_DISABLE == 0 && current.ss_size != 0 {
        return None;
    }
    let spare = SPARES
        .iter()
        .filter(|spare| spare.load(SeqCst) != 0)
        .map(|spare| spare.swap(0, SeqCst))
        .find(|&at| at != 0);
    let mapping = spare.or_else(map_stack)?;
    if own {
        // SAFETY: the key exists, and the caller knows that storing under it will not allocate.
        unsafe { libc::pthread_setspecific(KEY.load(SeqCst) as _, mapping as *const c_void) };
    }
    Some(stack_in(mapping))
}

/// Maps stacks for `count` threads that are about to ask, since they would queue for the memory map.
#[cfg(backend = "linux")]
pub(crate) fn stock(count: usize) {
    let (count, size) = (count.min(SPARES.len()), MAPPING_SIZE.load(SeqCst));
    let Ok(start) = os::map_pages(size.saturating_mul(count)) else { return };
    for mapping in (0..count).map(|index| start.wrapping_add(index.wrapping_mul(size))) {
        // SAFETY: it was just mapped.
        unsafe { os::guard_pages(mapping, GUARD) };
        keep_as_spare(mapping);
    }
}

fn keep_as_spare(mapping: usize) {
    let is_free = |spare: &&AtomicUsize| spare.load(SeqCst) == 0;
    let mut free = SPARES.iter().filter(is_free);
    if !free.any(|spare| spare.compare_exchange(0, mapping, SeqCst, SeqCst).is_ok()) {
        // SAFETY: no thread has this stack.
        unsafe { os::unmap_pages(mapping, MAPPING_SIZE.load(SeqCst)) };
    }
}

fn map_stack() -> Option<usize> {
    let mapping = os::map_pages(MAPPING_SIZE.load(SeqCst)).ok()?;
    // SAFETY: it was just mapped.
    unsafe { os::guard_pages(mapping, GUARD) };
    Some(mapping)
}

/// The destructor of [`KEY`].
extern "C" fn release(mapping: *mut c_void) {
    let mut current = os::NO_SIGNAL_STACK;
    // SAFETY: `current` outlives the first call, and the second leaves no stack in place.
    let is_free = unsafe {
        os::sigaltstack(core::ptr::null(), &mut current).is_ok()
            && (current.ss_sp != stack_in(mapping as usize).ss_sp
                || os::sigaltstack(&os::NO_SIGNAL_STACK, null_mut()).is_ok())
    };
    if is_free {
        keep_as_spare(mapping as usize);
    }
}

/// musl's refuses more than the kernel does.
pub(super) static REAL_SIGALTSTACK: AtomicUsize = AtomicUsize::new(0);

/// Stands in for `sigaltstack`.
///
/// # Safety
/// That of `sigaltstack`.
pub(crate) unsafe extern "C" fn host_sigaltstack(new: *const stack_t, old: *mut stack_t) -> i32 {
    // SAFETY: the host's own call. Once the kernel has taken both pointers, they are null or valid.
    unsafe {
        let errno = os::errno();
        let real: unsafe extern "C" fn(_, _) -> i32 = super::stand_ins::real(&REAL_SIGALTSTACK);
        let outcome = match if real(new, old) == 0 { Ok(0) } else { Err(os::errno()) } {
            // The thread is on our stack. The return from the signal would undo the change anyway.
            Err(libc::EPERM) if is_ours(&os::signal_stack()) => {
                os::set_errno(errno);
                os::sigaltstack(core::ptr::null(), old)
            }
            outcome => outcome,
        };
        if let Err(errno) = outcome {
            os::set_errno(errno);
            return -1;
        }
        if let Some(old) = old.as_mut().filter(|old| is_ours(old)) {
            *old = stack_t { ss_sp: null_mut(), ss_flags: SS_DISABLE, ss_size: 0 };
        }
        let key = Some(KEY.load(SeqCst))
            .filter(|&key| key != u32::MAX && !new.is_null() && owner::is_this_process());
        let mapping = key.map_or(0, |key| libc::pthread_getspecific(key as _) as usize);
        if mapping != 0 && os::signal_stack().ss_flags & (SS_DISABLE | SS_ONSTACK) == SS_DISABLE {
            os::sigaltstack(&stack_in(mapping), null_mut()).ok();
        }
    }
    0
}
