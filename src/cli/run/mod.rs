//! `lastgasp run`

#[cfg(backend = "linux")]
mod environment;
#[cfg(backend = "linux")]
mod heads;
#[cfg(backend = "linux")]
mod job;
#[cfg(backend = "linux")]
mod lookout;
#[cfg(backend = "linux")]
mod plugin;
#[cfg(backend = "linux")]
mod survivors;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use super::Result;

const EXAMPLES: &str = "\
Examples:
  lastgasp run -- mix test                 Report each crash in the tests, or in a dependency's build
  lastgasp run --check -- mix test         Stop at the line that damages memory
  lastgasp run --hang 5min -- lake build   Also report a declaration that takes five minutes

The exit status is the command's; 127 if it is not found, and 126 if it cannot be run.";

/// Run a command, and all that it starts, under lastgasp
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[cfg_attr(not(backend = "linux"), allow(dead_code))]
pub(super) struct Args {
    /// Report a NIF call or Lean declaration that runs this long, and all that still runs when a signal ends the run
    #[arg(long, value_name = "TIME", value_parser = super::input::time)]
    hang: Option<Duration>,
    /// Stop at a memory error or a misuse of the NIF API, as LASTGASP_CHECK=on does
    #[arg(long)]
    check: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[cfg(backend = "linux")]
pub(super) fn run(args: Args) -> Result<ExitCode> {
    use std::io::ErrorKind::NotFound;

    let mut command = std::process::Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let mut reports = environment::prepare(&mut command, &args)?;
    let job = match job::Job::start(command, args.hang.is_some() && reports.is_some()) {
        Ok(job) => job,
        Err(error) => {
            let (name, is_absent) = (args.command[0].display(), error.kind() == NotFound);
            let cause = if is_absent { "command not found".to_owned() } else { error.to_string() };
            super::warn(format_args!("cannot run {name}: {cause}"));
            return Ok(ExitCode::from(if is_absent { 127 } else { 126 }));
        }
    };
    let mut last_look: Option<std::time::Instant> = None;
    let status = job.wait(|signal, group| {
        let is_repeat = last_look.is_some_and(|then| then.elapsed() < survivors::TIME);
        if let Some(reports) = reports.as_mut().filter(|_| !is_repeat) {
            survivors::report(signal, group, reports);
            // A command that is stuck may not end, and then a SIGKILL comes for us.
            reports.print();
            last_look = Some(std::time::Instant::now());
        }
    });
    if let Some(reports) = &mut reports {
        reports.print();
    }
    Ok(job::end_as(status.map_err(super::Failure::new)?))
}

#[cfg(not(backend = "linux"))]
pub(super) fn run(_: Args) -> Result<ExitCode> {
    Err(super::Failure::new("`lastgasp run` works on Linux only"))
}
