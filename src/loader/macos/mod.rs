//! Mach-O modules, as dyld loads them.

pub(crate) mod interpose;
pub(crate) mod loaded;

/// The bytes of a value of the kernel's.
pub(crate) fn sysctl(name: &std::ffi::CStr) -> Option<Vec<u8>> {
    let mut value = vec![0; 256];
    let mut len = value.len();
    // SAFETY: the buffer is as long as stated, and nothing is set.
    let result = unsafe {
        let place = value.as_mut_ptr().cast();
        libc::sysctlbyname(name.as_ptr(), place, &mut len, std::ptr::null_mut(), 0)
    };
    value.truncate(len);
    (result == 0).then_some(value)
}
