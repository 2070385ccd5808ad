//! The modules of this process, while it is healthy.

use std::ffi::{CStr, c_void};

use crate::base::{Address, Memory};
use crate::handler::darwin::image::MachOImage;
use crate::handler::incident::Landmarks;
use crate::handler::mach;
use crate::handler::mapped::Mapped;
use crate::handler::notes::{NOTES, Notes};

/// Each module in load order, the executable first.
fn all() -> impl Iterator<Item = MachOImage> {
    use mach2::dyld::{_dyld_get_image_header, _dyld_image_count};
    // SAFETY: dyld answers null for an index that another thread's `dlclose` has ended.
    let headers = unsafe { (0.._dyld_image_count()).map(|index| _dyld_get_image_header(index)) };
    headers
        .filter(|header| !header.is_null())
        .filter_map(|header| MachOImage::at(&Mapped, Address::of(header)))
}

/// The module that holds this copy of lastgasp. It takes no lock and allocates nothing.
pub(super) fn own_image() -> Option<MachOImage> {
    unsafe extern "C" {
        /// The linker puts this on the Mach-O header.
        static __dso_handle: u8;
    }
    MachOImage::at(&Mapped, Address::of(&raw const __dso_handle))
}

pub(super) fn describe(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are a valid `Dl_info`, and any address may be asked about.
    unsafe {
        let mut info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then_some(info)
    }
}

/// Keeps our code in memory for good: handlers, hooks and threads point into it.
pub(crate) fn keep_in_memory() {
    if let Some(own) = describe(keep_in_memory as *const c_void) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: this only marks a library that is already loaded.
        unsafe { libc::dlopen(own.dli_fname, flags) };
    }
}

pub(crate) fn landmarks() -> Landmarks {
    /// Symbols have no sizes. What follows `abort` in Libc 1725 ends the process too.
    const ABORT_SIZE: u64 = 320;
    let abort = Address::of(libc::abort as *const ());
    Landmarks {
        notes: Address::of(&NOTES),
        own_module: own_image().map(|image| image.base).unwrap_or_default(),
        executable: all().next().map(|image| image.base).unwrap_or_default(),
        // SAFETY: it only returns the address of a global.
        environment: Address::of(unsafe { libc::_NSGetEnviron() }),
        startup_strings: startup_strings().unwrap_or_default(),
        abort_message: mach::image_list(),
        abort: (abort, abort + ABORT_SIZE),
        allocation_error: Address::of(std::alloc::handle_alloc_error as *const ()),
    }
}

/// The kernel puts the strings at the top of the first stack, with the pointers to them just below.
fn startup_strings() -> Option<(Address, Address)> {
    /// `NCARGS`, and as much again for the pointers (XNU 11417, bsd/sys/param.h).
    const MOST_BYTES: u64 = 2 << 20;
    let top = Address(u64::from_le_bytes(super::sysctl(c"kern.usrstack64")?.try_into().ok()?));
    // SAFETY: it only reads a global.
    let pointers = Address::of(unsafe { *libc::_NSGetArgv() });
    let words = (0..Some(top - pointers).filter(|&size| size <= MOST_BYTES)?).step_by(8);
    let is_pointer = |word: Address| word.0 == 0 || (pointers..top).contains(&word);
    let mut places = words.map(|offset| pointers + offset);
    Some((places.find(|&place| !Mapped.read_address(place).is_some_and(is_pointer))?, top))
}

/// How copies of lastgasp find each other.
#[used]
#[unsafe(link_section = "__DATA,__lastgasp")]
static ANCHOR: &Notes = &NOTES;

/// Runs `elect` on the notes of every copy of lastgasp in the process, in load order.
pub(crate) fn with_copies<T>(elect: impl FnOnce(&[&'static Notes]) -> T) -> Option<T> {
    // Using it makes the linker keep it with this code.
    std::hint::black_box(&ANCHOR);
    let images = all().filter(|image| !image.is_in_cache);
    let sections = images.filter_map(|image| image.section(&Mapped, b"__lastgasp"));
    // SAFETY: the section holds the anchor of each version of the crate that the library has.
    let anchors = sections.flat_map(|section| unsafe {
        std::slice::from_raw_parts(section.start.0 as *const &Notes, section.size as usize / 8)
    });
    Some(elect(&anchors.copied().collect::<Vec<_>>()))
}

/// Every copy stays loaded here, so [`with_copies`] finds them all.
pub(crate) fn notes_behind_stand_ins() -> Option<&'static Notes> {
    None
}

/// The address of a function that the host exports. Symbols have no sizes, so a short one's is given.
pub(crate) fn exported(name: &CStr) -> Option<(Address, u64)> {
    // SAFETY: the name is a C string.
    let address = Address::of(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    (address.0 != 0).then_some((address, 128))
}
