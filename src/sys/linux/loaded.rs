//! The modules of this process, while it is healthy.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use findshlibs::{SharedLibrary, TargetSharedLibrary};

use super::imports;
use crate::handler::incident::Landmarks;
use crate::handler::modules::Image;
use crate::handler::notes::{NOTES, Notes};
use crate::handler::tables::Tables;
use crate::process::{Address, Memory};
pub(super) use crate::sys::mapped::Mapped;

/// Visits each module in load order. No library is unloaded meanwhile.
pub(super) fn each(mut visit: impl FnMut(&OsStr, &Image)) {
    TargetSharedLibrary::each(|library| {
        if let Some(image) = Image::at(&Mapped, Address(library.actual_load_addr().0 as u64)) {
            visit(library.name(), &image);
        }
    });
}

/// The module that holds this copy of lastgasp. It takes no lock and allocates nothing.
pub(super) fn own_image() -> Option<Image> {
    unsafe extern "C" {
        /// The linker puts this on the ELF header.
        static __ehdr_start: u8;
    }
    Image::at(&Mapped, Address::of(&raw const __ehdr_start))
}

/// The path that the loader knows our library by; `None` when we are part of the executable.
pub(super) fn own_library() -> Option<&'static CStr> {
    let image = own_image().filter(|image| auxiliary(libc::AT_PHDR) - image.base >= image.size)?;
    // SAFETY: `dladdr` fills in `info`, whose name lives as long as our library does.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found =
            libc::dladdr(image.base.0 as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))
    }
}

pub(super) fn own_library_path() -> Option<PathBuf> {
    std::path::absolute(OsStr::from_bytes(own_library()?.to_bytes())).ok()
}

/// Keeps our code in memory for good: handlers, hooks and threads point into it.
pub(crate) fn pin() {
    if let Some(name) = own_library() {
        // SAFETY: this only marks a library that is already loaded.
        unsafe {
            libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)
        };
    }
}

pub(crate) fn unwind_tables() -> Vec<Tables> {
    let mut all = Vec::new();
    each(|_, image| all.extend(tables_of(image)));
    all
}

fn tables_of(image: &Image) -> Option<Tables> {
    let segment = image.segments(&Mapped, libc::PT_GNU_EH_FRAME).next()?;
    // SAFETY: both slices lie inside a loaded segment. After a `dlclose` they fault, which their one
    // reader survives.
    let slice = |start: Address, len: u64| unsafe {
        std::slice::from_raw_parts(start.0 as *const u8, len as usize)
    };
    let eh_frame_hdr = slice(image.start_of(&segment), segment.p_memsz);
    let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(image.start_of(&segment).0);
    let header = gimli::EhFrameHdr::new(eh_frame_hdr, gimli::LittleEndian).parse(&bases, 8).ok()?;
    let start = Address(header.eh_frame_ptr().direct().ok()?);
    let mut loads = image.segments(&Mapped, libc::PT_LOAD);
    let len = loads.find_map(|load| load.p_memsz.checked_sub(start - image.start_of(&load)))?;
    Some(Tables {
        code: image.base.0..image.base.0 + image.size,
        eh_frame_hdr,
        eh_frame: slice(start, len),
    })
}

pub(crate) fn landmarks() -> Landmarks {
    unsafe extern "C" {
        static environ: *const *const u8;
    }
    let mut executable = None;
    each(|_, image| executable = executable.or(Some(image.base)));
    let range = |(start, size): (Address, u64)| (start, start + size);
    // A static executable has no symbol to give the size of `abort`, which is under this in glibc and musl.
    let static_abort = (Address::of(libc::abort as *const ()), 512);
    Landmarks {
        notes: Address::of(&NOTES),
        own_module: own_image().map(|image| image.base).unwrap_or_default(),
        executable: executable.unwrap_or_default(),
        environment: Address::of(&raw const environ),
        startup_strings: startup_strings(),
        abort_message: imports::in_c_library(c"__abort_msg")
            .map_or(Address::of(&super::assertions::ABORT_MESSAGE), |(start, _)| start),
        abort: range(imports::in_c_library(c"abort").unwrap_or(static_abort)),
        allocation_error: Address::of(std::alloc::handle_alloc_error as *const ()),
    }
}

/// The kernel puts the random bytes just below the strings, and the executable's name last.
fn startup_strings() -> (Address, Address) {
    let (start, name) = (auxiliary(libc::AT_RANDOM), auxiliary(libc::AT_EXECFN));
    (start, name.max(start))
}

pub(super) fn page_size() -> u64 {
    auxiliary(libc::AT_PAGESZ).0
}

pub(super) fn auxiliary(key: libc::c_ulong) -> Address {
    // SAFETY: it only reads the process's auxiliary vector.
    Address(unsafe { libc::getauxval(key) })
}

/// The type of the ELF note, named `LGP`, that holds the distance from itself to [`NOTES`].
const NOTE_TYPE: u32 = 1;

/// Runs `elect` on the notes of every copy of lastgasp in the process, in load order.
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
    let (mut elect, mut elected) = (Some(elect), None);
    // glibc holds the loader's lock, which is recursive, through the outer visit.
    each(|_, _| {
        let Some(elect) = elect.take() else { return };
        let mut copies = Vec::new();
        each(|_, image| {
            let notes = image.notes(&Mapped, b"LGP\0", NOTE_TYPE);
            let addresses =
                notes.filter_map(|(at, _)| Some(at + Mapped.read_u32(at)? as i32 as u64));
            // SAFETY: the note leads to a copy's `Notes`, whose layout is the same in every version.
            copies.extend(addresses.map(|address| unsafe { &*(address.0 as *const Notes) }));
        });
        elected = Some(elect(&copies));
    });
    elected
}

/// The address of a function that the host exports.
pub(crate) fn exported(name: &CStr) -> Option<usize> {
    let mut found = None;
    each(|_, image| found = found.or_else(|| imports::defined_in(image, name)));
    found.map(|(address, _)| address.0 as usize)
}

/// Where a frame's function starts.
pub(crate) fn function_of(frame: &backtrace::Frame) -> usize {
    frame.symbol_address() as usize
}

/// Whether the executable's own symbol table calls `function` by `name`. It allocates nothing.
pub(crate) fn is_named_in_executable(function: usize, name: &CStr) -> Option<bool> {
    use object::read::elf::{FileHeader, Sym};
    use object::{LittleEndian, elf};

    // The program headers follow the ELF header, on its page.
    let image = Image::at(&Mapped, Address(auxiliary(libc::AT_PHDR).0 & !0xfff))?;
    let function = Some(Address(function as u64)).filter(|&at| at - image.base < image.size)?;
    let load = image.segments(&Mapped, libc::PT_LOAD).next()?;
    let in_file = function - image.start_of(&load) + load.p_vaddr;
    // SAFETY: the kernel lets nobody write to a running executable.
    let file = unsafe { memmap2::Mmap::map(&std::fs::File::open("/proc/self/exe").ok()?) }.ok()?;
    let sections = elf::FileHeader64::parse(&*file).ok()?.sections(LittleEndian, &*file).ok()?;
    let symbols = sections.symbols(LittleEndian, &*file, elf::SHT_SYMTAB).ok()?;
    let mut aliases = symbols.iter().filter(|symbol| symbol.st_value(LittleEndian) == in_file);
    Some(aliases.any(|symbol| symbols.symbol_name(LittleEndian, symbol) == Ok(name.to_bytes())))
}
