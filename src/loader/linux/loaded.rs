//! The modules of this process, while it is healthy.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use object::elf::{DF_1_INITFIRST, DT_FLAGS_1};

use super::imports;
use crate::base::{Address, Memory};
use crate::handler::incident::Landmarks;
use crate::handler::mapped::Mapped;
use crate::handler::modules::{self, ElfImage};
use crate::handler::notes::{NOTES, Notes};
use crate::handler::os::auxiliary;
use crate::handler::stand_ins::{ASK_FOR_NOTES, assertions};

/// Visits each module in load order. No library is unloaded meanwhile. The executable's path may be empty.
pub(crate) fn each(mut visit: impl FnMut(&OsStr, &ElfImage)) {
    each_by_reference(&mut visit);
}

#[inline(never)]
fn each_by_reference(visit: &mut dyn FnMut(&OsStr, &ElfImage)) {
    /// The visitor, and its panic, which must not unwind through the loader.
    type State<'a> = (&'a mut dyn FnMut(&OsStr, &ElfImage), std::thread::Result<()>);

    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, state: *mut c_void) -> i32 {
        // SAFETY: the loader describes a module for the length of this call, and passes on our `state`.
        let (info, (visit, outcome)) = unsafe { (&*info, &mut *state.cast::<State<'_>>()) };
        if info.dlpi_phdr.is_null() {
            return 0;
        }
        // SAFETY: it points to that many program headers.
        let segments =
            unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        // SAFETY: the name is null or a C string.
        let path =
            unsafe { info.dlpi_name.as_ref().map_or(c"", |_| CStr::from_ptr(info.dlpi_name)) };
        let first = segments.iter().find(|segment| segment.p_type == libc::PT_LOAD);
        let image =
            first.and_then(|it| ElfImage::at(&Mapped, Address(info.dlpi_addr) + it.p_vaddr));
        if let Some(image) = image {
            let path = OsStr::from_bytes(path.to_bytes());
            *outcome = catch_unwind(AssertUnwindSafe(|| visit(path, &image)));
        }
        outcome.is_err().into()
    }

    let mut state: State<'_> = (visit, Ok(()));
    // SAFETY: `state` is of the type that `step` expects, and outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut state).cast()) };
    state.1.unwrap_or_else(|panic| resume_unwind(panic));
}

/// The first answer that `pick` gives, in load order.
pub(crate) fn find_map<T>(mut pick: impl FnMut(&OsStr, &ElfImage) -> Option<T>) -> Option<T> {
    let mut found = None;
    each(|path, image| found = found.take().or_else(|| pick(path, image)));
    found
}

/// The path that the loader knows our library by; `None` when we are part of the executable.
pub(crate) fn own_library() -> Option<OsString> {
    let own = modules::own().filter(|image| image.base != executable())?;
    find_map(|path, image| (image.base == own.base).then(|| path.into()))
}

pub(crate) fn executable() -> Address {
    find_map(|_, image| Some(image.base)).unwrap_or_default()
}

/// Keeps our code in memory for good: handlers, hooks and threads point into it.
pub(crate) fn keep_in_memory() {
    #[cfg(target_env = "gnu")]
    if let Some(name) = own_library().filter(|_| !super::unload::prepare(executable())) {
        let name = std::ffi::CString::new(name.into_encoded_bytes()).unwrap_or_default();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: this only marks a library that is already loaded.
        unsafe { libc::dlopen(name.as_ptr(), flags) };
    }
}

/// Waits for any `dlopen` under way, whose tables may be bound but not yet sealed. Before the C library's
/// own constructor has run there is none, and the call would run that.
pub(crate) fn wait_for_loading() {
    if !is_before_constructors() {
        // SAFETY: the executable's own handle is never unloaded.
        unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
    }
}

/// Whether our module's constructors run ahead of all others, and so may be running now.
pub(crate) fn is_before_constructors() -> bool {
    unsafe extern "C" {
        /// The C library's constructor sets it.
        static program_invocation_name: *const libc::c_char;
    }
    let flags = modules::own().and_then(|image| image.value(DT_FLAGS_1)).unwrap_or(0);
    // SAFETY: it is null or a C string.
    flags & DF_1_INITFIRST.0 != 0
        && unsafe { program_invocation_name.as_ref() }.is_none_or(|&it| it == 0)
}

pub(crate) fn landmarks() -> Landmarks {
    unsafe extern "C" {
        static environ: *const *const u8;
    }
    let range = |(start, size): (Address, u64)| (start, start + size);
    // A static executable has no symbol to give the size of `abort`, which is under this in glibc and musl.
    let static_abort = (Address::of(libc::abort as *const ()), 512);
    Landmarks {
        notes: Address::of(&NOTES),
        own_module: modules::own().map(|image| image.base).unwrap_or_default(),
        executable: executable(),
        environment: Address::of(&raw const environ),
        startup_strings: startup_strings(),
        abort_message: imports::in_c_library(c"__abort_msg")
            .map_or(Address::of(&assertions::ABORT_MESSAGE), |(start, _)| start),
        abort: range(imports::in_c_library(c"abort").unwrap_or(static_abort)),
        allocation_error: Address::of(std::alloc::handle_alloc_error as *const ()),
    }
}

/// The kernel puts the random bytes just below the strings, and the executable's name last.
fn startup_strings() -> (Address, Address) {
    let (start, name) = (auxiliary(libc::AT_RANDOM), auxiliary(libc::AT_EXECFN));
    (start, name.max(start))
}

/// The type of the ELF note, named `LGP`, that holds the distance from itself to [`NOTES`].
const NOTE_TYPE: u32 = 1;

/// The notes of the copy whose stand-ins are in place, even if its library has been unloaded.
pub(crate) fn notes_behind_stand_ins() -> Option<&'static Notes> {
    type Function = unsafe extern "C" fn(i32, *const libc::sigaction, *mut libc::sigaction) -> i32;
    let (function, _) = imports::in_c_library(c"sigaction")?;
    // SAFETY: the real function refuses the number, and a stand-in answers with notes that stay in memory.
    unsafe {
        let function = std::mem::transmute::<usize, Function>(function.0 as usize);
        let mut answer: libc::sigaction = std::mem::zeroed();
        function(ASK_FOR_NOTES, std::ptr::null(), &mut answer);
        (answer.sa_sigaction as *const Notes).as_ref()
    }
}

/// Runs `elect` on the notes of every copy of lastgasp that is loaded, in load order.
pub(crate) fn with_copies<T>(elect: impl FnOnce(&[&'static Notes]) -> T) -> Option<T> {
    // SAFETY: it emits data and no instruction. It is here so that the linker keeps it with this code.
    unsafe {
        std::arch::asm!(
            ".pushsection .note.lastgasp, \"a\", %note",
            ".balign 4",
            ".long 4, 4, {kind}",
            ".asciz \"LGP\"",
            ".long {anchor} - .",
            ".popsection",
            kind = const NOTE_TYPE,
            anchor = sym NOTES,
            options(nomem, nostack, preserves_flags),
        );
    }
    let mut elect = Some(elect);
    // glibc holds the loader's lock, which is recursive, through the outer visit.
    find_map(|_, _| {
        let mut copies = Vec::new();
        each(|_, image| {
            let notes = image.notes(&Mapped, b"LGP\0", NOTE_TYPE);
            let addresses =
                notes.filter_map(|(at, _)| Some(at + Mapped.read_u32(at)? as i32 as u64));
            // SAFETY: the note leads to a copy's `Notes`, whose layout is the same in every version.
            copies.extend(addresses.map(|address| unsafe { &*(address.0 as *const Notes) }));
        });
        elect.take().map(|elect| elect(&copies))
    })
}

/// The address and size of a function that the host exports.
pub(crate) fn exported(name: &CStr) -> Option<(Address, u64)> {
    find_map(|_, image| imports::defined_in(image, name))
}
