//! Stands in for a few functions of the C library, for every module, as `LD_PRELOAD` would have.
//!
//! A library loaded by `dlopen` comes too late for the loader to do it. So the C library's symbol is
//! changed, for the lookups still to come, and so is each import that is already bound to it.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;

use super::{alt_stacks, assertions, imports, loaded};
use crate::handler::modules::Image;
use crate::handler::{dispositions, signal_stacks};
use crate::hooks::exit;
use crate::process::Address;

/// For stand-ins that make the system call themselves.
static UNUSED: AtomicUsize = AtomicUsize::new(0);

/// The loader, `libc`, and `libpthread` where that is apart. Not on the heap, which a fork may find broken.
static RUNTIME: OnceCell<[Option<Image>; 3]> = OnceCell::new();

pub(crate) fn install() {
    let stand_ins: [(&CStr, *const (), &AtomicUsize); 8] = [
        (c"pthread_create", alt_stacks::host_pthread_create as _, &alt_stacks::REAL_PTHREAD_CREATE),
        (c"sigaction", dispositions::host_sigaction as _, &dispositions::REAL_SIGACTION),
        (c"signal", dispositions::host_signal as _, &dispositions::REAL_SIGNAL),
        (c"__sysv_signal", dispositions::host_sysv_signal as _, &dispositions::REAL_SYSV_SIGNAL),
        (c"sigaltstack", signal_stacks::host_sigaltstack as _, &UNUSED),
        (c"exit", exit::host_exit as _, &exit::REAL_EXIT),
        (c"_exit", exit::host_exit_now as _, &UNUSED),
        (c"_Exit", exit::host_exit_now as _, &UNUSED),
    ];
    let c_library = imports::c_library();
    // SAFETY: it only reads the process's auxiliary vector.
    let loader = Some(unsafe { libc::getauxval(libc::AT_BASE) }).filter(|&base| base != 0);
    let loader = loader.and_then(|base| Image::at(&loaded::Mapped, Address(base)));
    RUNTIME.get_or_init(|| [loader, c_library.first().copied(), c_library.get(1).copied()]);
    let mut swaps = Vec::new();
    let assertion: (_, *const (), _) =
        (c"__assert_fail", assertions::host_assert_fail as _, &assertions::REAL_ASSERT_FAIL);
    let assertion = imports::in_c_library(c"__abort_msg").is_none().then_some(assertion);
    for (name, stand_in, real) in stand_ins.into_iter().chain(assertion) {
        let definition =
            c_library.iter().find_map(|image| Some((image, imports::defined_in(image, name)?)));
        if let Some((image, (address, _))) = definition {
            real.store(address.0 as usize, SeqCst);
            imports::redefine(image, name, stand_in as usize);
            swaps.push((address.0 as usize, stand_in as usize));
        }
    }
    // This waits for any `dlopen` under way, whose tables may be bound but not yet sealed.
    // SAFETY: the executable's own handle is never unloaded.
    unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
    loaded::each(|_, image| {
        imports::rebind(image, |bound, _| {
            swaps.iter().find(|(real, _)| *real == bound).map(|swap| swap.1)
        });
    });
}

/// Stores what `replace` gives for the name of each of our module's imports. It allocates nothing.
///
/// In a fork it does the C library's too, since `opendir` and the like call `malloc`. So does the loader,
/// on the first use of a thread's locals: through pointers of its own from glibc 2.32 on.
pub(crate) fn rebind_own_imports(replace: impl Fn(&CStr) -> Option<usize>) {
    let runtime @ [loader, ..] = RUNTIME.get().unwrap_or(&[None; 3]);
    for image in loaded::own_image().iter().chain(runtime.iter().flatten()) {
        imports::rebind(image, |bound, name| {
            let replacement = replace(name())?;
            // musl's loader is its C library, whose imports this very loop replaces.
            if let Some(loader) = loader.as_ref().filter(|it| bound != 0 && it.base != image.base) {
                imports::repoint(loader, bound, replacement);
            }
            Some(replacement)
        });
    }
}

/// The first module that exports `name`.
pub(crate) fn module_defining(name: &CStr) -> Option<Image> {
    let mut found = None;
    loaded::each(|_, image| {
        found = found.or_else(|| imports::defined_in(image, name).map(|_| *image))
    });
    found
}

/// Stores what `replace` gives for the name of each of a module's imports. It allocates nothing.
pub(crate) fn rebind_by_name(image: &Image, replace: impl Fn(&CStr) -> Option<usize>) {
    imports::rebind(image, |_, name| replace(name()));
}
