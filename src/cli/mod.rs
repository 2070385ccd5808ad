//! The command line, one file per command. Not part of the library's API.

/// Runs the command named by the process's arguments.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::from(2)
}
