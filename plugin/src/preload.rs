//! Starts lastgasp before `main` when the library is named in `LD_PRELOAD`.
//!
//! Every program that the host starts inherits the variable, and must run as it would without it.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Shells and wrappers, which die of their child's signal or hand out descriptors by number; the
/// BEAM's helpers; and what Lake runs. None of them holds the user's code.
const HELPERS: &str = "sh ash dash bash ksh mksh zsh fish busybox env timeout nohup \
    erlexec erl_child_setup inet_gethost epmd heart run_erl to_erl escript erlc dyn_erl memsup cpu_sup \
    lake elan leanc leantar cc gcc clang cc1 collect2 as ar llvm-ar ld ld.bfd ld.lld lld git";

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn(c_int, *const *const c_char, *mut *mut c_char) = on_load;

/// It runs before every other library's constructors (see `build.rs`), so that their crashes are
/// reported. Only glibc passes the arguments.
extern "C" fn on_load(
    _count: c_int,
    _arguments: *const *const c_char,
    _variables: *mut *mut c_char,
) {
    #[cfg(target_env = "gnu")]
    // SAFETY: there is no other thread yet, and the C library's own constructor will store the same.
    unsafe {
        unsafe extern "C" {
            static mut environ: *mut *mut c_char;
        }
        if environ.is_null() {
            environ = _variables;
        }
    }
    #[cfg(target_env = "gnu")]
    if crate::late_start::put_off() {
        return;
    }
    start_if_preloaded();
}

pub(crate) fn start_if_preloaded() {
    // SAFETY: `errno` is this thread's own. A program may count on it being zero in `main`.
    let errno = unsafe { libc::__errno_location().read() };
    if is_preloaded() && !is_helper() {
        crate::start(lastgasp::Config::new().watch_memory(starts_threads()));
    }
    // SAFETY: as above.
    unsafe { libc::__errno_location().write(errno) };
}

/// What the loader knows of an address: all nulls if it is in no module. It allocates nothing.
fn module_at(address: *const c_void) -> libc::Dl_info {
    // SAFETY: zeros are a valid `Dl_info`, and the address is only compared.
    unsafe {
        let mut info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info
    }
}

/// A program that links the library starts it by calling `lastgasp_init`.
fn is_preloaded() -> bool {
    let own_path = module_at(on_load as *const c_void).dli_fname;
    if own_path.is_null() {
        return false;
    }
    // SAFETY: it is the loader's own string.
    let own_path = unsafe { CStr::from_ptr(own_path) };
    let file_name = |path| Path::new(OsStr::from_bytes(path)).file_name();
    let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut preloads = preloads.as_bytes().split(|byte| b": ".contains(byte));
    preloads.any(|path| file_name(path) == file_name(own_path.to_bytes()))
}

/// By the name it was called by as well as by its file's, which may carry a version or a target.
fn is_helper() -> bool {
    let paths = [std::env::current_exe().ok(), std::env::args_os().next().map(Into::into)];
    let mut names = paths.iter().flatten().filter_map(|path| path.file_name());
    names.any(|name| HELPERS.split_ascii_whitespace().any(|helper| name == helper))
}

/// The memory watcher is a thread, and a second thread breaks a program that counts on having one:
/// `unshare` and `setns` fail, for instance.
fn starts_threads() -> bool {
    // SAFETY: the name is a C string.
    let is_lean = !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"lean_main".as_ptr()) }.is_null();
    // SAFETY: this only clears the error that a failed look-up left for the program to find.
    unsafe { libc::dlerror() };
    let mut is_executable = true;
    // SAFETY: the callback takes its data for that flag.
    is_lean
        || unsafe { libc::dl_iterate_phdr(Some(imports_threads), (&raw mut is_executable).cast()) }
            > 0
}

/// Ends the iteration with 1 for yes and -1 for no. The executable, which comes first, decides unless it
/// only launches a library, as many builds of Python do.
unsafe extern "C" fn imports_threads(
    module: *mut libc::dl_phdr_info,
    _: usize,
    is_executable: *mut c_void,
) -> c_int {
    const LARGEST_LAUNCHER: usize = 4096;
    // SAFETY: the loader passes a valid description, and our own flag.
    let (names, headers, is_executable) = unsafe {
        let headers = std::slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
        (
            dynamic_strings(&*module).unwrap_or_default(),
            headers,
            is_executable.cast::<bool>().replace(false),
        )
    };
    let has = |wanted: &[u8]| names.split(|&byte| byte == 0).any(|name| name == wanted);
    let is_c_library_or_us =
        !is_executable && (has(b"pthread_barrierattr_init") || has(b"lastgasp_init"));
    let mut code = headers.iter().filter(|header| header.p_flags & libc::PF_X != 0);
    match () {
        () if has(b"pthread_create") && !is_c_library_or_us => 1,
        () if is_executable && code.any(|it| it.p_memsz as usize > LARGEST_LAUNCHER) => -1,
        () => 0,
    }
}

/// # Safety
/// `module` describes a module that stays loaded.
unsafe fn dynamic_strings(module: &libc::dl_phdr_info) -> Option<&[u8]> {
    const DT_STRTAB: usize = 5;
    const DT_STRSZ: usize = 10;
    let base = module.dlpi_addr as usize;
    // SAFETY: the headers, the dynamic section and its strings are mapped with the module.
    unsafe {
        let headers = std::slice::from_raw_parts(module.dlpi_phdr, module.dlpi_phnum.into());
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let start = (base + dynamic.p_vaddr as usize) as *const [usize; 2];
        let entries =
            std::slice::from_raw_parts(start, dynamic.p_memsz as usize / size_of::<[usize; 2]>());
        let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // glibc has added the base to this address, and musl has not.
        let strings = value(DT_STRTAB)
            .map(|address| if address < base { base + address } else { address })?;
        Some(std::slice::from_raw_parts(strings as *const u8, value(DT_STRSZ)?))
    }
}
