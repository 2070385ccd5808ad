//! Descriptors that stay open for months in a process that may close or reuse any number.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

use nix::fcntl::OFlag;

use super::text::FixedPath;

// From include/uapi/asm-generic/fcntl.h, Linux 6.1.
const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
/// Set as each file's I/O signal, which is never sent. Every eventfd has the same inode, so only
/// this tells ours from the host's. The C library keeps this number from programs.
const MARK: i32 = 32;
/// Above the numbers that shell scripts and socket activation count on, and low enough that the
/// kernel need not grow the table, which stalls every thread that opens a file meanwhile.
const LOWEST: RawFd = 32;

/// A descriptor that is used or closed only while it is still the one we opened.
#[derive(Default)]
pub(super) struct Kept(Option<(RawFd, Identity)>);

type Identity = (libc::dev_t, libc::ino_t);

impl Kept {
    pub fn new(file: &impl AsRawFd) -> Self {
        // SAFETY: these commands take integers, and the second acts on our own duplicate.
        let fd = unsafe {
            let fd = libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, LOWEST);
            libc::fcntl(fd, F_SETSIG, MARK);
            fd
        };
        Self(inode(fd).map(|inode| (fd, inode)))
    }

    /// `None` once the host has closed it.
    #[inline(never)]
    pub fn get(&self) -> Option<ManuallyDrop<File>> {
        let (fd, identity) = self.0?;
        // SAFETY: the command takes no argument and changes nothing.
        let ours = unsafe { libc::fcntl(fd, F_GETSIG) } == MARK && inode(fd) == Some(identity);
        // SAFETY: the descriptor is open and ours, and the `File` will not close it.
        ours.then(|| ManuallyDrop::new(unsafe { File::from_raw_fd(fd) }))
    }

    /// Reads the file from its start, opening it first if need be.
    pub fn read<'a>(
        &mut self,
        path: impl FnOnce() -> FixedPath,
        buffer: &'a mut [u8],
    ) -> Option<&'a [u8]> {
        let length = match self.get() {
            Some(file) => file.read_at(buffer, 0),
            None => {
                self.0 = None;
                let file = path().open(OFlag::O_RDONLY)?;
                *self = Self::new(&file);
                file.read_at(buffer, 0)
            }
        };
        buffer.get(..length.ok()?)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        drop(self.get().map(ManuallyDrop::into_inner));
    }
}

fn inode(fd: RawFd) -> Option<Identity> {
    // SAFETY: `stat` is plain data, and `fstat` only fills it in.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}
