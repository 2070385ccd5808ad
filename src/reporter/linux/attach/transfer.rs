//! The code that finishes a write or read which our stop cut short, for a process that lacks it.
//!
//! A thread that was seen running may be half way through one. Staying attached until it ends could
//! take for ever, so the thread is sent through [`finish_call`], as in a process that loaded us.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::handler::machine::finish_call;
use crate::handler::os::syscall;
use crate::process::Mapping;

/// `finish_call` is shorter than this, and refers to nothing outside itself.
const SIZE: usize = 64;

/// Copies it into the zeros that pad the vDSO to a whole page, and returns its address there.
/// `thread` is stopped. The page becomes the process's own, as it does for a debugger's breakpoint.
pub(super) fn install(thread: u32, memory: &File, mappings: &[Mapping]) -> Option<usize> {
    let vdso = mappings.iter().find(|mapping| mapping.name.as_os_str() == "[vdso]")?;
    let address = vdso.range.end.0 as usize - SIZE;
    // SAFETY: our own code is readable, and more of it follows the function.
    let code = unsafe { (finish_call as *const [u8; SIZE]).read() };
    // The vDSO's last section header ends in a few zeros too, so more must come before.
    let mut found = [0; 2 * SIZE];
    memory.read_exact_at(&mut found, (address - SIZE) as u64).ok()?;
    if found[SIZE..] != code {
        (found == [0; 2 * SIZE]).then_some(())?;
        for (at, word) in (address..).step_by(8).zip(code.as_chunks().0) {
            let word = u64::from_ne_bytes(*word);
            // SAFETY: it changes the other process only, where nothing is kept.
            unsafe { syscall!(SYS_ptrace, libc::PTRACE_POKETEXT, thread, at, word) }.ok()?;
        }
    }
    Some(address)
}
