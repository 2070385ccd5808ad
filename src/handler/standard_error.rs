//! Whether descriptor 2 may be written to. A daemon that closed it may have a data file or a client there.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use libc::STDERR_FILENO;

use super::os;

/// Its device and inode at `init`.
static AT_INIT: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub(crate) fn remember() {
    AT_INIT
        .iter()
        .zip(identity().unwrap_or_default())
        .for_each(|(word, it)| word.store(it, SeqCst));
}

/// It is what it was at `init`, or it was opened as a log is.
pub(crate) fn is_for_messages() -> bool {
    let mode = || {
        let flags = os::open_flags(STDERR_FILENO).ok()? as i32;
        Some(flags & (libc::O_ACCMODE | libc::O_APPEND))
    };
    match identity() {
        Some(now) if now == AT_INIT.each_ref().map(|word| word.load(SeqCst)) => true,
        Some(_) => mode() == Some(libc::O_WRONLY | libc::O_APPEND),
        // A filter refuses to say, and then no file can be written either.
        None => mode().is_some_and(|mode| mode & libc::O_ACCMODE == libc::O_WRONLY),
    }
}

#[inline(never)]
pub(crate) fn announce(text: &[u8]) {
    if is_for_messages() {
        os::announce(STDERR_FILENO, text);
    }
}

fn identity() -> Option<[u64; 2]> {
    os::status(STDERR_FILENO, c"").ok().map(|status| [status.st_dev as _, status.st_ino])
}
