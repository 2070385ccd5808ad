//! The functions of `include/lastgasp.h`, which documents them.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};

thread_local! {
    /// Why the last call that failed on this thread did.
    static ERROR: RefCell<CString> = RefCell::default();
}

fn fail(error: lastgasp::Error) -> c_int {
    ERROR.try_with(|last| last.replace(c_string(error.to_string().as_bytes()))).ok();
    -1
}

fn c_string(bytes: &[u8]) -> CString {
    let without_nuls: Vec<_> = bytes.iter().copied().filter(|&byte| byte != 0).collect();
    CString::new(without_nuls).unwrap_or_default()
}

/// # Safety
/// `string` is null or a C string that outlives the result.
unsafe fn bytes<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}

/// # Safety
/// That of [`bytes`].
unsafe fn text<'a>(string: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { bytes(string) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lastgasp_init(dir: *const c_char) -> c_int {
    // SAFETY: the header asks for null or a C string, and on Unix any bytes are a path.
    let dir = unsafe { OsStr::from_encoded_bytes_unchecked(bytes(dir)) };
    let config = lastgasp::Config::new();
    let config = if dir.is_empty() { config } else { config.dir(dir) };
    config.init().map_or_else(fail, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lastgasp_annotate(key: *const c_char, value: *const c_char) {
    // SAFETY: the header asks for null or C strings.
    unsafe { lastgasp::annotate(text(key), text(value)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lastgasp_breadcrumb(message: *const c_char) {
    // SAFETY: the header asks for null or a C string.
    unsafe { lastgasp::breadcrumb(text(message)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lastgasp_snapshot(
    reason: *const c_char,
    path: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the header asks for null or a C string.
    let dir = match lastgasp::snapshot(unsafe { text(reason) }) {
        Ok(dir) => dir,
        Err(error) => return fail(error),
    };
    let dir = dir.as_os_str().as_encoded_bytes();
    if !path.is_null() && size > 0 {
        let length = dir.len().min(size - 1);
        // SAFETY: the header asks for `size` writable bytes at `path`.
        unsafe {
            path.copy_from_nonoverlapping(dir.as_ptr().cast(), length);
            path.add(length).write(0);
        }
    }
    dir.len() as c_int
}

/// `struct lastgasp_report`.
#[repr(C)]
struct Report {
    texts: [*const c_char; 6],
    crashed: c_int,
    crash_loop: c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lastgasp_unseen_reports(
    visit: Option<unsafe extern "C" fn(&Report, *mut c_void)>,
    context: *mut c_void,
) -> c_int {
    let reports = match lastgasp::unseen_reports() {
        Ok(reports) => reports,
        Err(error) => return fail(error),
    };
    for report in &reports {
        let lastgasp::StoredReport { path, kind, message, signature, time, head, .. } = report;
        let texts: [&OsStr; 6] = [
            path.as_ref(),
            kind.as_ref(),
            message.as_ref(),
            signature.as_ref(),
            time.as_ref(),
            head.as_ref(),
        ];
        let texts = texts.map(|text| c_string(text.as_encoded_bytes()));
        let report = Report {
            texts: texts.each_ref().map(|text| text.as_ptr()),
            crashed: report.crashed.into(),
            crash_loop: report.crash_loop.unwrap_or(0) as c_int,
        };
        if let Some(visit) = visit {
            // SAFETY: the header asks for such a function, and the texts outlive the call.
            unsafe { visit(&report, context) };
        }
    }
    reports.len() as c_int
}

#[unsafe(no_mangle)]
extern "C" fn lastgasp_error() -> *const c_char {
    ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
