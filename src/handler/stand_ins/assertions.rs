//! The text of a failed `assert`, for a C library that keeps none, as musl does not.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::base::text::Text;

pub(super) static REAL_ASSERT_FAIL: AtomicUsize = AtomicUsize::new(0);
/// In place of glibc's `__abort_msg`: it points four bytes before the text.
pub(crate) static ABORT_MESSAGE: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());

/// Stands in for `__assert_fail`, which never returns, so the text can stay in this frame.
pub(super) unsafe extern "C" fn host_assert_fail(
    test: *const c_char,
    file: *const c_char,
    line: i32,
    function: *const c_char,
) {
    type Function = unsafe extern "C" fn(*const c_char, *const c_char, i32, *const c_char);
    // SAFETY: `assert` passes C strings, and the real function was stored before we stood in for it.
    unsafe {
        let [test_text, file_name, function_name] = [test, file, function]
            .map(|text| if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_bytes());
        let place = Text::<16>::formatted(format_args!(":{line}: "));
        let mut text = Text::<1024>::of(b"size");
        [file_name, place.as_bytes(), function_name, b": Assertion `", test_text, b"' failed."]
            .into_iter()
            .for_each(|part| text.push(part));
        ABORT_MESSAGE.store(text.as_bytes_mut().as_mut_ptr(), SeqCst);
        super::real::<Function>(&REAL_ASSERT_FAIL)(test, file, line, function);
    }
    ABORT_MESSAGE.store(core::ptr::null_mut(), SeqCst);
}
