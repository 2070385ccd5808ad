//! The one error type of the public API.

use std::path::PathBuf;
use std::{fmt, io};

/// Why [`init`](crate::init) or [`snapshot`](crate::snapshot) failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// This platform has no back end.
    Unsupported,
    /// A setting has a value that cannot be used.
    #[non_exhaustive]
    Setting {
        /// The setting's environment variable.
        name: &'static str,
        /// What is wrong with the value.
        problem: String,
    },
    /// The report directory cannot be used.
    #[non_exhaustive]
    Directory {
        /// The directory.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// The system refused something that the crash path needs.
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The refusal.
        source: io::Error,
    },
    /// A snapshot or a list of reports was asked for before `init`, or with `LASTGASP_DISABLE` set.
    NotInstalled,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsupported => write!(f, "lastgasp does not support {}", env!("LASTGASP_TARGET")),
            Self::Setting { name, problem } => write!(f, "{name}: {problem}"),
            Self::Directory { path, source } => {
                write!(f, "cannot keep reports in {}: {source}", path.display())
            }
            Self::System { action, source } => write!(f, "cannot {action}: {source}"),
            Self::NotInstalled => f.write_str("lastgasp is disabled, or init was not called"),
        }
    }
}

impl std::error::Error for Error {}
