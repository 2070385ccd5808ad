//! Alternate stacks, without which a stack overflow cannot be handled.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::os;

/// The size of each mapping. Its first 64 KiB are a guard, which suits any page size.
pub(crate) static MAPPING_SIZE: AtomicUsize = AtomicUsize::new(0);
pub(crate) const GUARD: usize = 64 << 10;
/// The key whose destructor frees a thread's stack.
pub(crate) static KEY: AtomicU32 = AtomicU32::new(u32::MAX);
/// Stacks that no thread has at present.
static SPARES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

/// The usable size of our stacks. It is odd enough to tell ours from any other.
pub(crate) fn stack_size() -> usize {
    MAPPING_SIZE.load(SeqCst).wrapping_sub(GUARD).wrapping_sub(208)
}

/// A stack for the calling thread, unless `current` will do. With `own`, it ends with the thread.
pub(crate) fn replacement_for(current: &libc::stack_t, own: bool) -> Option<libc::stack_t> {
    let is_set = current.ss_flags & libc::SS_DISABLE == 0;
    if current.ss_flags & libc::SS_ONSTACK != 0 || (is_set && current.ss_size >= stack_size()) {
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
    Some(libc::stack_t {
        ss_sp: mapping.wrapping_add(GUARD) as *mut c_void,
        ss_flags: 0,
        ss_size: stack_size(),
    })
}

/// Maps stacks for `count` threads that are about to ask, since they would queue for the memory map.
pub(crate) fn stock(count: usize) {
    (0..count.min(SPARES.len())).map_while(|_| map_stack()).for_each(keep_as_spare);
}

fn keep_as_spare(mapping: usize) {
    let is_free = |spare: &&AtomicUsize| spare.load(SeqCst) == 0;
    let mut free = SPARES.iter().filter(is_free);
    if !free.any(|spare| spare.compare_exchange(0, mapping, SeqCst, SeqCst).is_ok()) {
        os::unmap_pages(mapping, MAPPING_SIZE.load(SeqCst));
    }
}

fn map_stack() -> Option<usize> {
    let mapping = os::map_pages(MAPPING_SIZE.load(SeqCst)).ok()?;
    os::guard_pages(mapping, GUARD);
    Some(mapping)
}

/// The destructor of [`KEY`].
pub(crate) extern "C" fn release(mapping: *mut c_void) {
    let (mapping, current) = (mapping as usize, os::signal_stack());
    if current.ss_sp as usize == mapping.wrapping_add(GUARD) {
        if current.ss_flags & libc::SS_ONSTACK != 0 {
            return;
        }
        os::restore_signal_stack(&os::NO_SIGNAL_STACK);
    }
    keep_as_spare(mapping);
}

/// Stands in for `sigaltstack`. Hosts size their stacks for one handler, not for theirs and ours, so a
/// thread keeps our stack when the host offers a smaller one.
///
/// # Safety
/// That of `sigaltstack`.
pub(crate) unsafe extern "C" fn host_sigaltstack(
    new: *const libc::stack_t,
    old: *mut libc::stack_t,
) -> i32 {
    // SAFETY: the host passes null or a valid pointer.
    let is_smaller = unsafe { new.as_ref() }
        .is_some_and(|new| new.ss_flags == 0 && (2048..stack_size()).contains(&new.ss_size));
    let new = if is_smaller && os::signal_stack().ss_size == stack_size() {
        std::ptr::null()
    } else {
        new
    };
    os::sigaltstack(new, old).map_err(os::set_errno).map_or(-1, |_| 0)
}
