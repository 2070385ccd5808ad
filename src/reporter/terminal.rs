//! The standard error of the process under report, which may be a terminal.

use crate::handler::launch::STDERR_FD;
use crate::handler::{os, standard_error};

/// `iex` and `erl` put the terminal in raw mode, where a newline alone does not go back to the margin.
pub(super) fn announce(text: &str) {
    const RETURNS: libc::tcflag_t = libc::OPOST | libc::ONLCR;
    // On Linux the supervisor has looked already.
    if cfg!(backend = "macos") && !standard_error::is_for_messages() {
        return;
    }
    // SAFETY: zeros are a valid `termios`, and it outlives the call.
    let is_raw = unsafe {
        let mut modes: libc::termios = std::mem::zeroed();
        libc::tcgetattr(STDERR_FD, &mut modes) == 0 && modes.c_oflag & RETURNS != RETURNS
    };
    os::announce(STDERR_FD, text.replace('\n', if is_raw { "\r\n" } else { "\n" }).as_bytes());
}
