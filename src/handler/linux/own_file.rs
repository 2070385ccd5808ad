//! The file of the module that holds lastgasp. The reporter is made from it, so a deploy must not be
//! able to take it away; and we hold no descriptor, which the host could see or close.

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use libc::{AT_FDCWD, O_RDONLY, PF_W, PT_LOAD};

use super::modules::{self, ElfImage};
use super::os::{self, File, Outcome, syscall};
use crate::handler::incident::PathText;
use crate::handler::mapped::Mapped;

/// It opens the executable whatever has become of its name.
pub(crate) const EXECUTABLE: &CStr = c"/proc/thread-self/exe";

/// Once the library is unloaded, a copy of its writable segments as they were in the file, each at its
/// offset there.
pub(crate) static SAVED_DATA: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub(crate) struct OwnFile {
    path: PathText,
    /// What the file was at `init`: its device, inode, size and time of the last write.
    identity: Option<[u64; 5]>,
    /// A mapping of its first page, which can be grown to all of it after its name is gone; or 0.
    first_page: usize,
}

impl OwnFile {
    /// `path` is where the module was loaded from. A deploy may have replaced that file already.
    pub fn find(path: &CStr) -> Self {
        let file = File::open(AT_FDCWD, path, O_RDONLY).ok().filter(starts_as_loaded);
        // SAFETY: the kernel picks an address that is free.
        let map = |file: &File| unsafe {
            syscall!(SYS_mmap, 0, 1, libc::PROT_NONE, libc::MAP_SHARED, file.0, 0).ok()
        };
        let first_page = file.as_ref().filter(|_| path != EXECUTABLE).and_then(map).unwrap_or(0);
        Self {
            path: PathText::of(path.to_bytes()),
            identity: file.as_ref().and_then(identity),
            first_page,
        }
    }

    /// The file, or a copy in memory of no more than `budget` bytes.
    pub(super) fn open(&self, budget: u64) -> Option<File> {
        if let saved @ 1.. = SAVED_DATA.load(SeqCst) {
            return rebuild(&modules::own()?, saved, budget);
        }
        let named = File::open(AT_FDCWD, self.path.as_c_str(), O_RDONLY | libc::O_NONBLOCK).ok();
        let is_same = |file: &File| self.identity.is_some() && identity(file) == self.identity;
        named.filter(is_same).or_else(|| {
            let copy = in_memory().ok().filter(|_| self.size() <= budget)?;
            self.with_contents(|start, size| write_at(&copy, start, size, 0))?.ok()?;
            Some(copy).filter(starts_as_loaded)
        })
    }

    /// Gives `read` the address and size of the whole file, as it is now.
    pub fn with_contents<T>(&self, read: impl FnOnce(usize, usize) -> T) -> Option<T> {
        let (page, size) = (Some(self.first_page).filter(|&page| page != 0)?, self.size() as usize);
        // SAFETY: with an old size of 0, this makes a new mapping of the same file, which is ours alone.
        unsafe {
            let start = syscall!(SYS_mremap, page, 0, size, libc::MREMAP_MAYMOVE).ok()?;
            let is_readable = syscall!(SYS_mprotect, start, size, libc::PROT_READ).is_ok();
            let result = is_readable.then(|| read(start, size));
            os::unmap_pages(start, size);
            result
        }
    }

    fn size(&self) -> u64 {
        self.identity.map_or(0, |[_, _, size, ..]| size)
    }
}

fn identity(file: &File) -> Option<[u64; 5]> {
    let it = os::status(file.0, c"").ok()?;
    Some([it.st_dev, it.st_ino, it.st_size as u64, it.st_mtime as u64, it.st_mtime_nsec as u64])
}

/// The first page has the build id.
fn starts_as_loaded(file: &File) -> bool {
    use crate::base::Memory;
    let (mut in_file, mut loaded) = ([0; 1024], [0; 1024]);
    modules::own().is_some_and(|image| Mapped.read(image.base, &mut loaded).is_some())
        && file.read_at(&mut in_file, 0) == Ok(in_file.len())
        && in_file == loaded
}

/// The loaded part of the file, from what is left of an unloaded library.
fn rebuild(image: &ElfImage, saved_data: usize, budget: u64) -> Option<File> {
    let copy = in_memory().ok().filter(|_| image.size <= budget)?;
    for load in image.segments(&Mapped, PT_LOAD) {
        let from = match load.p_flags & PF_W {
            0 => image.start_of(&load).0 as usize,
            _ => saved_data.wrapping_add(load.p_offset as usize),
        };
        write_at(&copy, from, load.p_filesz as usize, load.p_offset).ok()?;
    }
    Some(copy)
}

pub(super) fn in_memory() -> Outcome<File> {
    // SAFETY: the name is a C string.
    unsafe { syscall!(SYS_memfd_create, c"lastgasp".as_ptr(), 0) }.map(|fd| File(fd as i32))
}

/// Where the bytes cannot be read, the kernel fails the call and nothing faults.
pub(super) fn write_at(file: &File, start: usize, size: usize, offset: u64) -> Outcome<()> {
    // SAFETY: the kernel only reads the range.
    let written = unsafe { syscall!(SYS_pwrite64, file.0, start, size, offset) }?;
    if written == size { Ok(()) } else { Err(libc::EIO) }
}
