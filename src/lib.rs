//! A crash reporter for code that is a guest in someone else's process, such as a Rustler NIF or a
//! Lean 4 plugin.
//!
//! When the process dies of a signal, a stack overflow, an abort or lack of memory, it leaves a
//! minidump and a summary with functions, files and lines, the Erlang or Lean frames among them. It
//! needs no debugger, debug build, daemon or helper program, and the process ends with the status it
//! would have had anyway.
//!
//! ```
//! # let dir = std::env::temp_dir().join(format!("lastgasp-doc-{}", std::process::id()));
//! # unsafe { std::env::set_var("LASTGASP_DIR", &dir) };
//! lastgasp::init()?;
//! lastgasp::annotate("tenant", "acme");
//! lastgasp::breadcrumb("opening index");
//! # std::fs::remove_dir(dir).ok();
//! # Ok::<(), lastgasp::Error>(())
//! ```
//!
//! Reports go to `~/.local/state/lastgasp` unless [`Config`] or `LASTGASP_DIR` says otherwise. Each is a
//! directory with `summary.txt`, `report.json` and `crash.dmp`.
// Without a back end, or off Linux, nothing calls parts of the portable code.
#![cfg_attr(not(backend = "linux"), allow(dead_code, unused_imports))]

mod analysis;
mod base;
#[cfg(checks)]
mod check;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg_attr(not(backend), path = "handler/no_backend.rs")]
mod handler;
mod hosts;
#[cfg(backend)]
mod loader;
mod process;
mod report;
#[cfg(backend)]
mod reporter;
mod setup;
mod symbols;
mod unwind;
mod watch;

use std::path::PathBuf;

pub use base::settings::Check;
use base::time::Utc;
use handler::notes::NOTES;
pub use report::StoredReport;
pub use setup::config::Config;
pub use setup::error::Error;
pub use watch::allocator::Allocator;

/// Installs the crash reporter with the default settings and those of the environment.
///
/// It never panics and never prints. Once it has succeeded, further calls do nothing. If another library
/// in the process has its own copy of lastgasp, the first to call `init` writes the reports, with its
/// settings and the annotations of both. Its handlers go on working after its library is unloaded.
///
/// # Errors
/// The directory cannot be used, a setting is bad, or the platform has no back end.
///
/// # Examples
/// A host should start whether or not it gets crash reports:
/// ```
/// # unsafe { std::env::set_var("LASTGASP_DISABLE", "1") };
/// if let Err(error) = lastgasp::init() {
///     eprintln!("no crash reports: {error}");
/// }
/// ```
pub fn init() -> Result<(), Error> {
    Config::new().init()
}

/// Sets a value for reports to show. The last value of each key stays.
///
/// It neither allocates nor waits. The first 64 keys are kept; a key is cut at 64 bytes and a value at
/// 256.
///
/// ```
/// lastgasp::annotate("tenant", "acme");
/// ```
#[inline]
pub fn annotate(key: impl AsRef<str>, value: impl AsRef<str>) {
    if cfg!(backend) {
        NOTES.annotate(key.as_ref(), value.as_ref());
    }
}

/// Adds a line, with the time, to the trail that reports show.
///
/// It neither allocates nor waits. The last 64 are kept, each cut at 256 bytes.
///
/// ```
/// lastgasp::breadcrumb("opening index");
/// ```
#[inline]
pub fn breadcrumb(message: impl AsRef<str>) {
    if cfg!(backend) {
        NOTES.add_breadcrumb(Utc::now().0, message.as_ref());
    }
}

/// Writes a full report of the running process, and returns its directory.
///
/// The other threads pause while their stacks are read; the calling thread waits for the whole report.
///
/// # Errors
/// [`init`] has not succeeded, `LASTGASP_DISABLE` is on, or the report could not be made or stored.
///
/// # Examples
/// ```
/// # let dir = std::env::temp_dir().join(format!("lastgasp-doc-{}", std::process::id()));
/// # lastgasp::Config::new().dir(&dir).init()?;
/// let report = lastgasp::snapshot("stuck?")?;
/// assert!(report.join("summary.txt").exists());
/// # std::fs::remove_dir_all(dir).ok();
/// # Ok::<(), lastgasp::Error>(())
/// ```
pub fn snapshot(reason: impl AsRef<str>) -> Result<PathBuf, Error> {
    setup::snapshot(reason.as_ref())
}

/// The reports in the directory that this process's go to, newest first.
///
/// All of a user's programs share a default directory, so there only the reports of programs with this
/// one's file name count. A report that cannot be read is left out.
///
/// # Errors
/// [`init`] has not succeeded, `LASTGASP_DISABLE` is on, or the directory cannot be read.
pub fn reports() -> Result<Vec<StoredReport>, Error> {
    setup::reports()
}

/// Those of the [`reports`] that no call, in any process, has returned before, oldest first. Call it at
/// start-up, to tell your logs of the last run's crash.
///
/// A report of a death that has not come, such as `memory_pressure` in a process that still runs, is
/// left for a later call.
///
/// # Errors
/// As for [`reports`].
///
/// # Examples
/// ```
/// # let dir = std::env::temp_dir().join(format!("lastgasp-doc-{}", std::process::id()));
/// # lastgasp::Config::new().dir(&dir).init()?;
/// for report in lastgasp::unseen_reports()? {
///     eprintln!("{}\nThe report is in {}", report.head, report.path.display());
/// }
/// # std::fs::remove_dir_all(dir).ok();
/// # Ok::<(), lastgasp::Error>(())
/// ```
pub fn unseen_reports() -> Result<Vec<StoredReport>, Error> {
    setup::unseen_reports()
}

/// For the BEAM package: whether some copy of lastgasp has started in this process.
#[doc(hidden)]
pub fn is_running() -> bool {
    setup::is_running()
}
