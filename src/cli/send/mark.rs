//! Which reports a destination has. The mark is a file beside the report, `.ID.sent-DESTINATION`.
//!
//! A sender locks it, and writes the event's id only once the server has taken the event. So a sender
//! that fails or is killed leaves the report due, and two at once do not both send it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::Endpoint;
use crate::cli::{Context, Result, warn};
use crate::report::seen::SENT;

const LONGEST: u64 = 1 << 20;

pub(super) struct Mark {
    path: PathBuf,
    file: io::Result<File>,
    /// One to a line: a crash takes the place of its process's provisional report.
    ids: String,
}

impl Mark {
    pub fn exists(report: &Path, endpoint: &Endpoint) -> bool {
        path(report, endpoint).metadata().is_ok_and(|mark| mark.len() > 0)
    }

    /// Waits up to `patience` for another sender.
    pub fn lock(report: &Path, endpoint: &Endpoint, patience: Duration) -> Result<Self> {
        let (path, started) = (path(report, endpoint), Instant::now());
        let file = options().append(true).create(true).open(&path);
        while file.as_ref().is_ok_and(is_locked_by_another) {
            if started.elapsed() > patience {
                return Err("another `lastgasp send` is still sending it").about(report);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut ids = String::new();
        options().open(&path).and_then(|file| file.take(LONGEST).read_to_string(&mut ids)).ok();
        Ok(Self { path, file, ids })
    }

    pub fn has(&self, id: Uuid) -> bool {
        self.ids.contains(&id.to_string())
    }

    /// Where no mark can be made, it is better to hear of a crash twice than never.
    pub fn set(self, id: Uuid) {
        let line = format!("{id}\n");
        if let Err(error) = self.file.and_then(|mut file| file.write_all(line.as_bytes())) {
            warn(format_args!("{}: {error}; the report will be sent again", self.path.display()));
        }
    }
}

fn path(report: &Path, endpoint: &Endpoint) -> PathBuf {
    report.with_file_name(format!(".{}{SENT}{}", super::name_of(report), endpoint.digest()))
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(backend)]
    {
        use std::os::unix::fs::OpenOptionsExt;
        // Root may be sending from another user's directory.
        options.mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    }
    options.read(true);
    options
}

/// Takes the lock if it is free. `File::try_lock` needs Rust 1.89.
#[cfg(backend)]
fn is_locked_by_another(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open, and the call touches no memory.
    let status = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) };
    status != 0 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

#[cfg(not(backend))]
fn is_locked_by_another(_: &File) -> bool {
    false
}
