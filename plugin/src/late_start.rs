//! Starts the preloaded plugin after the libraries' constructors, where one of them wraps the C library.
//!
//! A sanitizer or a tracing library may crash if it is called before its own constructor has run.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::preload::{module_at, start_if_preloaded};

static IS_PUT_OFF: AtomicBool = AtomicBool::new(false);

/// Says whether the start must wait. It allocates nothing.
pub(crate) fn put_off() -> bool {
    macro_rules! addresses {
        ($($function:ident),*) => { [$(libc::$function as *const c_void),*] };
    }
    let module_of = |function| module_at(function).dli_fbase;
    let c_library = module_of(libc::gnu_get_libc_version as *const c_void);
    let often_wrapped = addresses!(
        malloc,
        calloc,
        realloc,
        free,
        mmap,
        open64,
        read,
        write,
        close,
        access,
        getenv,
        sigaction,
        clock_gettime,
        strlen
    );
    // Before glibc 2.34 this one is in a library of its own.
    let [threads, wrapper] = addresses!(pthread_barrierattr_init, pthread_create).map(module_of);
    let is_wrapped =
        wrapper != threads || often_wrapped.into_iter().any(|it| module_of(it) != c_library);
    IS_PUT_OFF.store(is_wrapped, SeqCst);
    is_wrapped
}

/// The executable's entry point calls this once the libraries are ready.
///
/// # Safety
/// That of the C library's function, to which it passes its arguments.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __libc_start_main(
    main: usize,
    count: c_int,
    arguments: usize,
    init: usize,
    fini: usize,
    loaders_fini: usize,
    stack_end: usize,
) -> c_int {
    type Function =
        unsafe extern "C-unwind" fn(usize, c_int, usize, usize, usize, usize, usize) -> c_int;
    if IS_PUT_OFF.load(SeqCst) {
        start_if_preloaded();
    }
    // SAFETY: every glibc has the function, with this signature.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"__libc_start_main".as_ptr());
        std::mem::transmute::<*mut c_void, Function>(real)(
            main,
            count,
            arguments,
            init,
            fini,
            loaders_fini,
            stack_end,
        )
    }
}
