//! How a command fails, and the exit status that follows.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::process::ExitCode;

pub(super) type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub(super) enum Failure {
    /// Bad input, or something that did not work. The text names the cause.
    Failed(String),
    /// Whoever was reading the output closed it, as `head` does. Not an error.
    ClosedPipe,
}

impl Failure {
    pub fn new(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    pub fn announce(self) -> ExitCode {
        match self {
            Self::Failed(cause) => {
                super::warn(cause);
                ExitCode::FAILURE
            }
            Self::ClosedPipe => ExitCode::SUCCESS,
        }
    }
}

/// For writes to standard output. An error from a file gets its name through [`Context`].
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::new(format_args!("cannot write the output: {error}")),
        }
    }
}

pub(super) trait Context<T> {
    /// Fails with `PATH: CAUSE`.
    fn about(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn about(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Failure::new(format_args!("{}: {cause}", path.display())))
    }
}
