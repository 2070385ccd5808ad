//! Both ends of starting the reporter: what `init` prepares, and where the new process begins.

use crate::handler::{Launcher, standard_error};
use crate::report::Rung;
use crate::reporter::{steps, terminal};

pub(crate) fn launcher() -> Launcher {
    Launcher { run_forked: |incident, plan| steps::run(incident, plan, Rung::Fork) }
}

/// Writes to the standard error of the process under report.
pub(crate) fn announce(text: &str) {
    if standard_error::is_for_messages() {
        terminal::announce(libc::STDERR_FILENO, text);
    }
}
