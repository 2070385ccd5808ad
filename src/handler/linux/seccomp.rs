//! The seccomp filters that the host installs after `init`.
//!
//! A filter is written for the host's own calls, and may kill for one of ours. So we keep a copy of
//! each, and run it on every call of ours before the kernel does. A filter for one thread counts for all.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use libc::sock_filter;

/// The kernel's own bound on a thread's filters (Linux 6.1, kernel/seccomp.c).
const MOST_INSTRUCTIONS: usize = 32 << 10;
/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

struct Programs(UnsafeCell<[sock_filter; MOST_INSTRUCTIONS]>);

// SAFETY: each part is written by the one thread that reserved it, before `PLACES` points to it.
unsafe impl Sync for Programs {}

// SAFETY: instructions are integers only.
static PROGRAMS: Programs = unsafe { core::mem::zeroed() };
static USED: AtomicUsize = AtomicUsize::new(0);
/// Each filter's start in the high half and its length in the low one, or 0.
static PLACES: [AtomicU32; 256] = [const { AtomicU32::new(0) }; 256];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Keeps a filter that the host is about to install.
pub(crate) fn remember(program: &[sock_filter]) {
    // Hosts often give each of their threads the same one.
    if program.is_empty() || all().any(|known| as_words(known).eq(as_words(program))) {
        return;
    }
    let start = USED.fetch_add(program.len(), SeqCst);
    let place = PLACES.get(COUNT.fetch_add(1, SeqCst));
    if let Some(place) = place.filter(|_| start.saturating_add(program.len()) <= MOST_INSTRUCTIONS)
    {
        // SAFETY: the range is inside the array, and was just reserved for this thread.
        unsafe {
            let to = PROGRAMS.0.get().cast::<sock_filter>().add(start);
            to.copy_from_nonoverlapping(program.as_ptr(), program.len());
        }
        place.store((start << 16 | program.len()) as u32, SeqCst);
    }
}

/// Whether the call would be made, or would merely fail.
#[inline]
pub(crate) fn allows(number: libc::c_long, arguments: &[usize; 6]) -> bool {
    COUNT.load(SeqCst) == 0 || all_allow(number, arguments)
}

#[cold]
#[inline(never)]
fn all_allow(number: libc::c_long, arguments: &[usize; 6]) -> bool {
    let is_harmless = |program| {
        let action = run(program, number as u32, arguments).map(|result| result >> 16);
        // Not KILL_THREAD, TRAP or KILL_PROCESS. A program that cannot be run was never installed.
        !matches!(action, Some(0 | 3 | 0x8000))
    };
    all().all(is_harmless)
}

fn all() -> impl Iterator<Item = &'static [sock_filter]> {
    PLACES.iter().take(COUNT.load(SeqCst)).map(|place| {
        let (first, place) = (PROGRAMS.0.get().cast::<sock_filter>(), place.load(SeqCst) as usize);
        // SAFETY: a place is only stored once its instructions are written, and they never change.
        unsafe { core::slice::from_raw_parts(first.add(place >> 16), place & 0xffff) }
    })
}

fn as_words(program: &[sock_filter]) -> impl Iterator<Item = (u16, u8, u8, u32)> {
    program.iter().map(|it| (it.code, it.jt, it.jf, it.k))
}

/// Classic BPF, as far as seccomp accepts it (Linux 6.1, include/uapi/linux/filter.h).
fn run(program: &[sock_filter], number: u32, arguments: &[usize; 6]) -> Option<u32> {
    let field = |offset: u32| match offset {
        0 => Some(number),
        4 => Some(ARCHITECTURE),
        8 | 12 => Some(0),
        _ => {
            let argument = *arguments.get((offset.checked_sub(16)? / 8) as usize)?;
            Some(if offset & 4 == 0 { argument } else { argument >> 32 } as u32)
        }
    };
    let (mut a, mut x, mut scratch, mut rest) = (0u32, 0u32, [0u32; 16], program);
    loop {
        let (&sock_filter { code, jt, jf, k }, after) = rest.split_first()?;
        let operand = if code & 8 == 0 { k } else { x };
        let branch = |is_taken: bool| usize::from(if is_taken { jt } else { jf });
        let mut skip = 0;
        match (code & 7, code & 0xf0) {
            (class @ (0 | 1), mode) => {
                let value = match mode {
                    0x00 => k,
                    0x20 => field(k)?,
                    0x60 => *scratch.get(k as usize)?,
                    _ => 64, // The length of `seccomp_data`.
                };
                *(if class == 0 { &mut a } else { &mut x }) = value;
            }
            (2, _) => *scratch.get_mut(k as usize)? = a,
            (3, _) => *scratch.get_mut(k as usize)? = x,
            (4, operation) => a = calculate(operation, a, operand)?,
            (5, 0x00) => skip = k as usize,
            (5, 0x10) => skip = branch(a == operand),
            (5, 0x20) => skip = branch(a > operand),
            (5, 0x30) => skip = branch(a >= operand),
            (5, 0x40) => skip = branch(a & operand != 0),
            (6, source) => return Some(if source == 0 { k } else { a }),
            (7, 0x00) => x = a,
            (7, 0x80) => a = x,
            _ => return None,
        }
        rest = after.get(skip..)?;
    }
}

fn calculate(operation: u16, a: u32, operand: u32) -> Option<u32> {
    Some(match operation {
        0x00 => a.wrapping_add(operand),
        0x10 => a.wrapping_sub(operand),
        0x20 => a.wrapping_mul(operand),
        0x30 => a.checked_div(operand)?,
        0x40 => a | operand,
        0x50 => a & operand,
        0x60 => a.wrapping_shl(operand),
        0x70 => a.wrapping_shr(operand),
        0x80 => a.wrapping_neg(),
        0xa0 => a ^ operand,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_on_an_argument_is_followed() {
        // Call 7 is killed if its second argument has bit 2 set in its high half.
        let program = [
            (0x20, 0, 0, 0),
            (0x15, 0, 4, 7),
            (0x20, 0, 0, 28),
            (0x54, 0, 0, 4),
            (0x25, 0, 1, 0),
            (0x06, 0, 0, 0x8000_0000),
            (0x06, 0, 0, 0x7fff_0000),
        ]
        .map(|(code, jt, jf, k)| sock_filter { code, jt, jf, k });
        let verdict = |number, second| run(&program, number, &[0, second, 0, 0, 0, 0]);
        assert_eq!(verdict(7, 4 << 32), Some(0x8000_0000));
        assert_eq!([verdict(7, 4), verdict(8, 4 << 32)], [Some(0x7fff_0000); 2]);
        assert_eq!(run(&program[..5], 7, &[0; 6]), None);
    }
}
