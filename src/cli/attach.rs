//! `lastgasp attach`

use std::io::Write;
use std::path::{Path, PathBuf};

use super::render::{self, Colour};
use super::{Failure, Result, json, warn};
use crate::report::{Kind, store, summary};

const EXAMPLES: &str = "\
Examples:
  lastgasp attach 4711                  What every thread of a stuck process is doing
  lastgasp attach $(pgrep beam.smp)     An Erlang node, also in a container
  lastgasp attach 4711 --json           The same for a program

The report is stored where `lastgasp list` looks, and the process lives on.";

const REASON: (Kind, &str) = (Kind::Snapshot, "asked for by `lastgasp attach`");

/// Report on a running process that never loaded lastgasp
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The process, as `ps` numbers it here
    #[arg(value_parser = pid)]
    pid: u32,
    /// Print the report as in report.json
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    colour: Colour,
}

/// A pid file's content comes with spaces and line ends.
fn pid(text: &str) -> Result<u32, &'static str> {
    let number = text.trim().parse::<i32>().ok().filter(|&number| number > 0);
    number.map(|number| number as u32).ok_or("a process id is a number above 0")
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    // The child may lack a right that we have: Yama lets only an ancestor trace.
    let dir = in_child(args.pid).map_or_else(|| store_report(args.pid, None, REASON), Ok)?;
    let report = json::read(&dir.join(store::JSON))?;
    let text = match args.json {
        true => render::json(&report),
        false => args.colour.paint(&summary::page(&report, Default::default()), true),
    };
    let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    warn(format_args!("the report is in {}", dir.display()));
    Ok(written?)
}

/// Stores a report of a running process, with `reason` as its kind and message, and returns its directory.
///
/// `dir` is the directory of reports, by default that of the settings. No other thread may wait for
/// children meanwhile, since it would see the pause.
#[cfg(backend = "linux")]
pub(super) fn store_report(pid: u32, dir: Option<&Path>, reason: (Kind, &str)) -> Result<PathBuf> {
    use crate::base::text::Text;
    use crate::handler::incident::Root;

    let lookup = |name: &str| std::env::var_os(name);
    let mut config = crate::setup::config::Config::new().resolve(&lookup).map_err(Failure::new)?;
    config.dir = dir.map(Path::to_owned).or(config.dir);
    let dir = crate::setup::report_dir(&config, &lookup).map_err(Failure::new)?;
    let root = Root { path: Text::of(dir.as_os_str().as_encoded_bytes()), per_user: false };
    crate::reporter::attach(pid, root, config.settings, reason)
        .map_err(|cause| Failure::new(format_args!("cannot attach to process {pid}: {cause}")))
}

/// Has a child in its own session do the work, so that a SIGKILL or SIGSTOP for this command or its
/// job cannot strike in the middle of the pause.
#[cfg(backend = "linux")]
fn in_child(pid: u32) -> Option<PathBuf> {
    use std::io::Read;

    use crate::handler::os;

    (pid != os::process_id()).then_some(())?;
    let (mut reader, mut writer) = std::io::pipe().ok()?;
    // SAFETY: this process has one thread.
    let child = Some(unsafe { libc::fork() }).filter(|&child| child >= 0)?;
    if child == 0 {
        // SAFETY: neither takes a pointer. The pause holds SIGTERM back until it is over.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
            libc::setsid();
        }
        if let Ok(dir) = store_report(pid, None, REASON) {
            writer.write_all(dir.as_os_str().as_encoded_bytes()).ok();
        }
        os::exit(0);
    }
    drop(writer);
    let mut dir = Vec::new();
    reader.read_to_end(&mut dir).ok();
    os::wait_for_child(child, 0).ok();
    (!dir.is_empty()).then(|| crate::process::path_from(&dir))
}

#[cfg(not(backend = "linux"))]
pub(super) fn store_report(_: u32, _: Option<&Path>, _: (Kind, &str)) -> Result<PathBuf> {
    Err(Failure::new("`lastgasp attach` works on Linux only"))
}

#[cfg(not(backend = "linux"))]
fn in_child(_: u32) -> Option<PathBuf> {
    None
}
