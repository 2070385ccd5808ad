//! Stands in for a few functions of libSystem, in every module but the system's own.
//!
//! dyld only interposes for libraries that were there at launch. So each import that is bound to one
//! of them is changed, in the modules that are loaded now and in each later one before it starts.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::loaded;
use crate::base::Address;
use crate::handler::darwin::image::MachOImage;
use crate::handler::darwin::symbols::Symbols;
use crate::handler::mach;
use crate::handler::mapped::Mapped;
use crate::handler::stand_ins::ON_EVERY_SYSTEM;

pub(crate) fn install(_abort: (Address, Address)) {
    unsafe extern "C" {
        fn _dyld_register_func_for_add_image(callback: extern "C" fn(Address, isize));
    }
    for stand_in in &ON_EVERY_SYSTEM {
        let (real, _) = loaded::exported(stand_in.name).unwrap_or_default();
        stand_in.real.store(real.0 as usize, SeqCst);
    }
    // SAFETY: our library is never unloaded. dyld calls this for the images that it has already, too.
    unsafe { _dyld_register_func_for_add_image(on_image) };
}

extern "C" fn on_image(header: Address, _slide: isize) {
    if let Some(image) = MachOImage::at(&Mapped, header).filter(|image| !image.is_in_cache) {
        // The address alone will not do. A private twin, which our stand-in calls, can be another
        // name for the same code (XNU, libsyscall/xcodescripts/create-syscalls.pl).
        rebind(&image, |name, bound| {
            let stand_in = ON_EVERY_SYSTEM.iter().find(|it| it.name == name)?;
            (bound != 0 && bound == stand_in.real.load(SeqCst))
                .then_some(stand_in.function as usize)
        });
    }
}

/// [`rebind_by_name`], for our own module.
pub(crate) fn rebind_own_imports(replace: impl Fn(&CStr) -> Option<usize>) {
    if let Some(image) = loaded::own_image() {
        rebind_by_name(&image, replace);
    }
}

/// The first module that exports `name`.
pub(crate) fn module_defining(name: &CStr) -> Option<MachOImage> {
    let info = loaded::describe(loaded::exported(name)?.0.0 as *const _)?;
    MachOImage::at(&Mapped, Address::of(info.dli_fbase))
}

/// Stores what `replace` gives for the name of each of a module's imports. It allocates nothing.
pub(crate) fn rebind_by_name(image: &MachOImage, replace: impl Fn(&CStr) -> Option<usize>) {
    rebind(image, |name, _| replace(name));
}

/// Offers the name of each import, and the address that it is bound to, to `replace`.
fn rebind(image: &MachOImage, replace: impl Fn(&CStr, usize) -> Option<usize>) {
    for (slot, name) in Symbols::of(&Mapped, image).into_iter().flat_map(Symbols::imports) {
        // SAFETY: the slot is an aligned pointer in a loaded segment, and the name is a C string in
        // the image's own table, so one that starts with an underscore has more.
        let replacement = unsafe {
            let (name, bound) = (name.0 as *const c_char, (slot.0 as *const usize).read_volatile());
            (*name as u8 == b'_').then(|| replace(CStr::from_ptr(name.add(1)), bound))
        };
        if let Some(replacement) = replacement.flatten() {
            overwrite(slot, replacement);
        }
    }
}

/// Stores a word, and leaves its page's protection as it was. If the system refuses, the word stays.
fn overwrite(address: Address, word: usize) {
    let Some(usual) = mach::protection(address) else { return };
    // SAFETY: the page is a module's data, stays readable throughout, and gets one aligned store.
    unsafe {
        let page = mach2::vm_page_size::mach_vm_trunc_page(address.0) as *mut _;
        let protect = |flags| usual & libc::PROT_WRITE != 0 || libc::mprotect(page, 1, flags) == 0;
        if protect(usual | libc::PROT_WRITE) {
            AtomicUsize::from_ptr(address.0 as *mut usize).store(word, SeqCst);
            protect(usual);
        }
    }
}
