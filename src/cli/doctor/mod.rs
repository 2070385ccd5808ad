//! `lastgasp doctor`

mod library;
#[cfg(backend = "linux")]
mod linkage;
#[cfg(backend = "linux")]
mod loading;
#[cfg(backend = "linux")]
mod machine;

use std::io::Write;
use std::path::PathBuf;

use super::{Context, Failure, Progress, Result, debuginfod, input};
use crate::report::Plain;

const EXAMPLES: &str = "\
Run it as the user, and in the container, that the program will have. The exit status is 1 if any
line says FIX.

Examples:
  lastgasp doctor priv/native/libmy_nif.so
  lastgasp doctor stripped.so --symbols debug/
  lastgasp doctor                                  This machine alone";

/// Check whether a crash in a library would give a good report
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A NIF, plugin or executable
    #[arg(value_parser = input::path())]
    library: Option<PathBuf>,
    /// Also look for debug files here; may be repeated
    #[arg(long, value_name = "DIR", value_parser = input::path())]
    symbols: Vec<PathBuf>,
    /// The part of a universal Mach-O file: arm64 or x86_64
    #[arg(long)]
    arch: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Good,
    /// Reports will be written, and this is worth knowing.
    Note,
    Bad,
}

struct Finding {
    verdict: Verdict,
    subject: &'static str,
    state: String,
    /// What to do, a line at a time.
    fix: &'static [&'static str],
}

impl Finding {
    fn good(subject: &'static str, state: impl Into<String>) -> Self {
        Self { verdict: Verdict::Good, subject, state: state.into(), fix: &[] }
    }

    fn note(subject: &'static str, state: impl Into<String>, fix: &'static [&str]) -> Self {
        Self { verdict: Verdict::Note, subject, state: state.into(), fix }
    }

    fn bad(subject: &'static str, state: impl Into<String>, fix: &'static [&str]) -> Self {
        Self { verdict: Verdict::Bad, subject, state: state.into(), fix }
    }
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    let symbolizer = debuginfod::symbolizer(&args.symbols)?;
    let mut parts = Vec::new();
    if let Some(path) = &args.library {
        let _progress = Progress::start("Reading the library", None);
        let file = symbolizer.open(path, args.arch.as_deref());
        let findings = library::examine(path, &file.about(path)?).about(path)?;
        #[cfg(backend = "linux")]
        let findings = findings.into_iter().chain(loading::examine(path)).collect::<Vec<_>>();
        parts.push((path.display().to_string(), findings));
    }
    #[cfg(backend = "linux")]
    parts.push(("This machine".to_owned(), machine::examine()));

    let mut problems = Vec::new();
    for (title, findings) in &parts {
        writeln!(out, "{}", Plain(title))?;
        for Finding { verdict, subject, state, fix } in findings {
            let label = match verdict {
                Verdict::Good => "ok",
                Verdict::Note => "note",
                Verdict::Bad => "FIX",
            };
            writeln!(out, "  {label:<5}{subject:<15}{}", Plain(state))?;
            fix.iter().try_for_each(|line| writeln!(out, "{:22}{line}", ""))?;
            problems.extend((*verdict == Verdict::Bad).then_some(*subject));
        }
    }
    match problems.is_empty() {
        true => Ok(()),
        false => Err(Failure::new(format_args!("to fix: {}", problems.join(", ")))),
    }
}
