//! `lastgasp send`

mod crash;
mod http;
mod mark;
mod otlp;
mod secrets;
mod sentry;
mod sentry_event;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::crash::Crash;
use self::http::{Endpoint, Response};
use self::mark::Mark;
use super::{Context, Failure, Progress, Result, input, locate, warn};
use crate::report::{counted, seen, store};

pub(super) use self::secrets::without_addresses;

const EXAMPLES: &str = "\
Examples:
  lastgasp send --sentry                       Reports not yet sent, to $SENTRY_DSN
  lastgasp send --otlp http://localhost:4318   The same, to an OpenTelemetry collector
  lastgasp send ID --sentry --attach-dump      One report, with its minidump";

/// Deliver reports to Sentry or OpenTelemetry, each once
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("service").required(true))]
pub(super) struct Args {
    /// Reports, as for `show`, or directories of reports [default: $LASTGASP_DIR, else where the library puts them]
    #[arg(value_name = "PATH", value_parser = input::path())]
    paths: Vec<PathBuf>,
    /// Send to Sentry [default: $SENTRY_DSN, which `ps` does not show]
    #[arg(long, value_name = "DSN", group = "service")]
    sentry: Option<Option<String>>,
    /// Send to an OTLP/HTTP endpoint [default: $OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL", group = "service")]
    otlp: Option<Option<String>>,
    /// Also send Sentry the minidump, which holds stack memory
    #[arg(long, conflicts_with = "otlp")]
    attach_dump: bool,
    /// Also send what was sent before, or is held back while its process runs
    #[arg(long)]
    force: bool,
    /// Give up on a request after this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = input::time)]
    timeout: Duration,
}

trait Service {
    fn endpoint(&self) -> &Endpoint;
    fn encode(&self, crash: &Crash) -> Result<Vec<u8>>;
    /// Whether the server took the report.
    fn judge(&self, response: &Response) -> Result<(), Unsent>;
}

/// Why a report was not delivered.
enum Unsent {
    /// The others may fare better.
    This(String),
    /// The others would fare no better, so they are not tried.
    All(String),
}

impl From<Failure> for Unsent {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Failed(cause) => Self::This(cause),
            Failure::ClosedPipe => Self::This("a pipe was closed".to_owned()),
        }
    }
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    let service: Box<dyn Service> = match (args.sentry.clone(), args.otlp.clone()) {
        (Some(dsn), _) => Box::new(sentry::Sentry::new(dsn, args.attach_dump)?),
        (None, url) => Box::new(otlp::Otlp::new(url.flatten())?),
    };
    let (paths, server) = (chosen(&args.paths)?, service.endpoint().name());
    crate::symbols::share_files();
    let (mut sent, mut unsent) = (0, 0);
    for (index, path) in paths.iter().enumerate() {
        match deliver(&*service, path, &args) {
            Ok(false) => {}
            Ok(true) => {
                sent += 1;
                // Nobody need be reading for the rest to go.
                let line = format!("sent {} to {server}", path.display());
                writeln!(out, "{}", crate::report::Plain(&line)).and_then(|()| out.flush()).ok();
            }
            // It was pruned or withdrawn just now.
            Err(Unsent::This(_)) if !path.exists() => {}
            Err(Unsent::This(cause)) => {
                unsent += 1;
                warn(service.endpoint().secrets.hide(&cause));
            }
            Err(Unsent::All(cause)) => {
                let is_due =
                    |path: &&PathBuf| args.force || !Mark::exists(path, service.endpoint());
                unsent += 1 + paths[index + 1..].iter().filter(is_due).count();
                warn(service.endpoint().secrets.hide(&cause));
                break;
            }
        }
    }
    let mut dirs: Vec<_> = paths.iter().filter_map(|path| path.parent()).collect();
    dirs.dedup();
    dirs.into_iter().for_each(seen::sweep);
    if unsent > 0 {
        return Err(Failure::new(format!(
            "{} not sent, and kept",
            counted(unsent as u64, "report")
        )));
    } else if sent == 0 {
        writeln!(out, "nothing new to send to {server}")?;
    }
    Ok(())
}

/// False if the report is not due.
fn deliver(service: &dyn Service, path: &Path, args: &Args) -> Result<bool, Unsent> {
    let mut crash = Crash::read(path)?;
    if crash.is_provisional() && !args.force {
        warn(format_args!("{}: held back, since its process still runs", path.display()));
        return Ok(false);
    }
    let (id, mark) = (crash.id, Mark::lock(path, service.endpoint(), args.timeout)?);
    if mark.has(id) {
        if !args.force {
            return Ok(false);
        }
        // A server drops an event whose id it knows.
        crash.id = sentry_types::random_uuid();
    }
    let body = service.encode(&crash)?;
    let progress = Progress::start("Sending", None);
    let response = service.endpoint().post(&body, args.timeout).map_err(Unsent::All)?;
    drop(progress);
    service.judge(&response).map_err(|unsent| match unsent {
        Unsent::This(cause) => Unsent::This(format!("{}: {cause}", path.display())),
        all => all,
    })?;
    mark.set(id);
    Ok(true)
}

/// Each report once, by a path that does not depend on how it was typed.
fn chosen(typed: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut reports =
        if typed.is_empty() { locate::reports_in(&locate::default_dirs())? } else { Vec::new() };
    for path in typed {
        if path.is_dir() && !store::is_report(path) {
            reports.extend(locate::reports_in(&[path.canonicalize().about(path)?])?);
            continue;
        }
        let shown = PathBuf::from(without_addresses(path.as_os_str()));
        let path = locate::report(Some(path))?.canonicalize().about(&shown)?;
        let is_part =
            [store::JSON, store::DUMP, store::SUMMARY].iter().any(|it| path.ends_with(it));
        let dir = path.parent().filter(|dir| is_part && store::is_id(&name_of(dir)));
        reports.push(dir.unwrap_or(&path).to_owned());
    }
    // Pruning leaves a directory that holds someone's notes.
    reports.retain(|path| !path.is_dir() || store::is_report(path));
    // One that was renamed to keep it has lost its mark.
    reports.retain(|path| !typed.is_empty() || store::is_id(&name_of(path)));
    reports.sort_by_cached_key(|path| (name_of(path), path.clone()));
    reports.dedup();
    Ok(reports)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// An environment variable that is not blank.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
