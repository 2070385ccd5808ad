//! Listens to what the Erlang VM prints on standard error, by standing in for two of its imports.
//!
//! `erts_exit` prints with `write`, and a failed assertion with `fprintf`. Each call is passed on first.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicUsize;

use libc::FILE;

use super::{endings, real};
use crate::base::hosts::announced_death;
use crate::handler::{cpu, os, vm_stderr};

/// The compiler chooses between the last two.
pub(crate) const STAND_INS: [(&CStr, *const ()); 3] = [
    (c"write", write as _),
    (c"fprintf", fprintf::<1, 0> as _),
    (c"__fprintf_chk", fprintf::<2, 1> as _),
];
pub(crate) static REAL: [AtomicUsize; STAND_INS.len()] =
    [const { AtomicUsize::new(0) }; STAND_INS.len()];

/// The VM prints a message piece by piece, and its fatal ones end in a piece no longer than this.
/// A line that Erlang code prints comes whole.
const LONGEST_LAST_PIECE: usize = 4;

/// The VM's signal handlers call this too, for other descriptors. A cancelled thread unwinds through it.
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const c_void, count: usize) -> isize {
    // SAFETY: the caller's arguments, to the function that it meant.
    let written: isize =
        unsafe { real::<crate::handler::host_fn!((_, _, _) -> _)>(&REAL[0])(fd, bytes, count) };
    if fd == libc::STDERR_FILENO && written > 0 {
        // SAFETY: the kernel has just read these bytes.
        heard(unsafe { core::slice::from_raw_parts(bytes.cast(), written as usize) });
    }
    written
}

/// A death that ends in `_exit` is reported as soon as it is announced. The crash dump that comes next
/// may take minutes, and `heart` may kill the VM meanwhile.
fn heard(text: &[u8]) {
    let errno = os::errno();
    if let Some(line) = vm_stderr::note(text).filter(|_| text.len() <= LONGEST_LAST_PIECE)
        && let Some(kind) = announced_death(line.as_bytes())
    {
        endings::report(kind, line.as_bytes(), &cpu::current_registers());
    }
    os::set_errno(errno);
}

/// Stable Rust cannot define a variadic function. Variadic arguments travel as fixed ones do, so this
/// takes more of each class than the VM ever passes. On Apple's arm64 they skip the registers.
macro_rules! define_fprintf {
    ($($skipped:ident)*; $($word:ident)*; $($float:ident)*) => {
        /// `FLAGS` words come between the stream and the format.
        #[allow(clippy::too_many_arguments, clippy::indexing_slicing, reason = "`N` is a constant")]
        unsafe extern "C" fn fprintf<const N: usize, const FLAGS: usize>(
            stream: *mut FILE, first: usize, $($skipped: usize,)* $($word: usize,)* $($float: f64,)*
        ) -> c_int {
            // SAFETY: the caller's arguments, to the function that it meant. Those that it did not
            // pass are read from registers or from its own frame, and are never used.
            unsafe {
                let result = real::<unsafe extern "C" fn(_, _, ...) -> _>(&REAL[N])(stream, first, $($word,)* $($float,)*);
                if let Some(&[format, file, line, function, test, ..]) = [first, $($word),*].get(FLAGS..) {
                    heard_assertion(format as _, [file, line, function, test]);
                }
                result
            }
        }
    };
}
#[cfg(not(all(backend = "macos", target_arch = "aarch64")))]
define_fprintf!(; b c d e f g h i j k l m n o; p q r s t u v w);
#[cfg(all(backend = "macos", target_arch = "aarch64"))]
define_fprintf!(_x2 _x3 _x4 _x5 _x6 _x7; b c d e f g h i j k l m n o;);

/// Of the VM's few uses of `fprintf`, only `erl_assert_error`'s matters (`sys.c`, OTP 25 to 29).
///
/// # Safety
/// `format` is a C string, and the arguments are the first that it takes.
unsafe fn heard_assertion(format: *const c_char, [file, line, function, test]: [usize; 4]) {
    // SAFETY: the format says what the arguments are, and the buffer ends in a NUL.
    unsafe {
        if CStr::from_ptr(format) == c"%s:%d:%s() Assertion failed: %s\n" {
            let mut text = [0; 600];
            libc::snprintf(
                text.as_mut_ptr(),
                text.len(),
                format,
                file,
                line as c_int,
                function,
                test,
            );
            heard(b"\n");
            heard(CStr::from_ptr(text.as_ptr()).to_bytes());
        }
    }
}
