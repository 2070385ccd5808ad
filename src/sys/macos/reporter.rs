//! Both ends of starting the reporter: what `init` prepares, and where the new process begins.

use crate::config::Lookup;
use crate::handler::{Launcher, os};
use crate::report::Rung;
use crate::sys::steps;
pub(crate) use crate::sys::steps::isolate;

pub(crate) fn launcher(_lookup: Lookup<'_>) -> Launcher {
    Launcher { run_forked: |incident, plan| steps::run(incident, plan, Rung::Fork) }
}

/// Writes to the standard error of the process under report.
pub(crate) fn announce(text: &str) {
    os::announce(libc::STDERR_FILENO, text.as_bytes());
}
