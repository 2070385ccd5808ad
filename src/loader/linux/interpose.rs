//! Puts the stand-ins in place, for every module, as `LD_PRELOAD` would have.
//!
//! A library loaded by `dlopen` comes too late for the loader to do it. So the C library's symbol is
//! changed, for the lookups still to come, and so is each import that is already bound to it.

use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;

use super::{imports, loaded};
use crate::base::{Address, Memory};
use crate::handler::mapped::Mapped;
use crate::handler::modules::{self, ElfImage};
use crate::handler::stand_ins::{self, ON_EVERY_SYSTEM, ON_LINUX};
use crate::handler::{machine, os};

/// The loader, `libc`, and `libpthread` where that is apart. Not on the heap, which a fork may find broken.
static RUNTIME: OnceCell<[Option<ElfImage>; 3]> = OnceCell::new();

/// `abort` is where the C library's function lies.
pub(crate) fn install(abort: (Address, Address)) {
    let c_library = imports::c_library();
    let loader = Some(os::auxiliary(libc::AT_BASE)).filter(|base| base.0 != 0);
    let loader = loader.and_then(|base| ElfImage::at(&Mapped, base));
    RUNTIME.get_or_init(|| [loader, c_library.first().copied(), c_library.get(1).copied()]);

    let abort = enter_abort(abort).is_none().then_some(&stand_ins::ABORT);
    let has_message = imports::in_c_library(c"__abort_msg").is_some();
    let assertion = (!has_message).then_some(&stand_ins::ASSERT_FAIL);
    let all = ON_EVERY_SYSTEM.iter().chain(&ON_LINUX).chain(abort).chain(assertion);
    let mut swaps = Vec::new();
    // Before glibc 2.34, `libpthread` has its own versions of a few. Each name gets the first library's.
    for stand_in in all {
        if let Some((real, _)) = imports::in_c_library(stand_in.name) {
            stand_in.real.store(real.0 as usize, SeqCst);
            swaps.push((stand_in.name, real, stand_in.function as usize));
        }
    }
    c_library.iter().for_each(|image| imports::redefine(image, &swaps));
    loaded::wait_for_loading();
    loaded::each(|_, image| {
        imports::rebind(image, |bound, _| {
            swaps.iter().find(|(_, real, _)| real.0 == bound as u64).map(|swap| swap.2)
        });
    });
}

/// Sends the call of `raise` inside `abort` through our preamble. No import table is on that way, and the
/// C library's own checks take it. `None` where the system keeps code from being written.
fn enter_abort((start, end): (Address, Address)) -> Option<()> {
    let image = imports::c_library().first().copied().or_else(modules::own)?;
    let raise = imports::defined_in(&image, c"raise");
    let raise = raise.map_or(Address::of(libc::raise as *const ()), |(address, _)| address);
    let call = (start.0..end.0).map(Address).find(|&at| {
        let mut found = machine::encode_call(at, at);
        Mapped.read(at, &mut found).is_some() && found == machine::encode_call(at, raise)
    })?;
    // Our module may be too far for the instruction, so it goes by the spare room after the code.
    let mut loads = image.segments(&Mapped, libc::PT_LOAD);
    let code = loads.find(|load| call - image.start_of(load) < load.p_memsz)?;
    let code_end = (image.start_of(&code) + code.p_memsz).0;
    let relay = Some(Address(code_end.next_multiple_of(16)))
        .filter(|relay| os::page_of(relay.0) == os::page_of(code_end - 1))?;

    let stand_in = &stand_ins::RAISE_IN_ABORT;
    stand_in.real.store(raise.0 as usize, SeqCst);
    let jump = machine::encode_jump(Address::of(stand_in.function as *const ()));
    // SAFETY: nothing runs the spare room, and the new call has the old one's length and effect.
    unsafe {
        imports::write_code(relay, jump)?;
        imports::write_code(call, machine::encode_call(call, relay))
    }
}

/// Stores what `replace` gives for the name of each of our module's imports. It allocates nothing.
///
/// In a fork it does the C library's too, since `opendir` and the like call `malloc`. So does the loader,
/// on the first use of a thread's locals: through pointers of its own from glibc 2.32 on.
pub(crate) fn rebind_own_imports(replace: impl Fn(&CStr) -> Option<usize>) {
    let runtime @ [loader, ..] = RUNTIME.get().unwrap_or(&[None; 3]);
    for image in modules::own().iter().chain(runtime.iter().flatten()) {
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
pub(crate) fn module_defining(name: &CStr) -> Option<ElfImage> {
    loaded::find_map(|_, image| imports::defined_in(image, name).map(|_| *image))
}

/// Stores what `replace` gives for the name of each of a module's imports. It allocates nothing.
pub(crate) fn rebind_by_name(image: &ElfImage, replace: impl Fn(&CStr) -> Option<usize>) {
    imports::rebind(image, |_, name| replace(name()));
}
