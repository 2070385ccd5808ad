//! Starts the preloaded plugin after the libraries' constructors, where one of them wraps the C library.
//!
//! A sanitizer or a tracing library may crash if it is called before its own constructor has run.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::preload::start_if_preloaded;

static IS_PUT_OFF: AtomicBool = AtomicBool::new(false);

/// Says whether the start must wait. It allocates nothing.
pub(crate) fn put_off() -> bool {
    macro_rules! addresses {
        ($($function:ident),*) => { [$(libc::$function as *const c_void),*] };
    }
    let in_c_library = libc::gnu_get_libc_version as *const c_void;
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
    let [in_threads, create] = addresses!(pthread_barrierattr_init, pthread_create);
    let is_wrapped =
        !share_a_module(in_threads, &[create]) || !share_a_module(in_c_library, &often_wrapped);
    IS_PUT_OFF.store(is_wrapped, SeqCst);
    is_wrapped
}

/// Whether the segment of code that holds `known` holds all `others`. `dladdr` would search the
/// module's symbols for each.
fn share_a_module(known: *const c_void, others: &[*const c_void]) -> bool {
    type Search = (usize, Range<usize>);
    unsafe extern "C" fn visit(
        module: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes a module, and passes on our `Search`.
        let (module, (known, found), segments) = unsafe {
            let segments =
                std::slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
            (&*module, &mut *search.cast::<Search>(), segments)
        };
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD) {
            let start = module.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
            let range = start..start + segment.p_memsz as usize;
            if range.contains(known) {
                *found = range;
            }
        }
        0
    }
    let mut search: Search = (known.addr(), 0..0);
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    others.iter().all(|other| search.1.contains(&other.addr()))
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
