//! `lastgasp show`

use std::io::Write;
use std::path::PathBuf;

use super::render::{self, Colour};
use super::{Context, Result, disassemble, input, load, locate, output, warn};
use crate::report::summary::{self, Options};

const SOURCE_CONTEXT: u32 = 3;

const EXAMPLES: &str = "\
Examples:
  lastgasp show                              The newest report
  lastgasp show crash.dmp --symbols debug/   Name the frames of a stripped build
  lastgasp show core.4711                    A core file, plain or as systemd compresses it
  lastgasp show --markdown                   For pasting into a bug report
  lastgasp show --html -o crash.html         One page, with the memory curve and the heap graph";

/// Show a report, any Linux or macOS minidump, or a Linux core file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A report's directory, id or file, a minidump, a core file, or a directory of reports [default: the newest report]
    #[arg(value_parser = input::path())]
    path: Option<PathBuf>,
    /// Look here for binaries and debug files, by build id; may be repeated
    #[arg(long, value_name = "DIR", value_parser = input::path())]
    symbols: Vec<PathBuf>,
    /// Print the report as in report.json
    #[arg(long, group = "form")]
    json: bool,
    /// Print Markdown, for a bug report
    #[arg(long, group = "form")]
    markdown: bool,
    /// Print one self-contained HTML page
    #[arg(long, group = "form")]
    html: bool,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE", value_parser = input::path())]
    output: Option<PathBuf>,
    /// Show each thread by itself and in full, not grouped by stack
    #[arg(long)]
    all_threads: bool,
    /// Fold no frames away
    #[arg(long)]
    all_frames: bool,
    #[command(flatten)]
    colour: Colour,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    let path = locate::report(args.path.as_deref())?;
    let output = output::file(args.output, [&path])?;
    let load::Loaded { mut report, was_raw } = load::open(&path, &args.symbols)?;
    if !args.json {
        disassemble::add(&mut report);
    }
    if was_raw {
        warn(load::RAW_RECORD);
    }
    let (all_threads, all_frames) = (args.all_threads, args.all_frames);
    let options =
        Options { all_threads, all_groups: args.html, all_frames, source_context: SOURCE_CONTEXT };
    let page = || summary::page(&report, options);
    let text = match () {
        () if args.json => render::json(&report),
        () if args.markdown => render::markdown(&page()),
        () if args.html => render::html(&report, options)?,
        () => args.colour.paint(&page(), output.is_none()),
    };
    match output {
        Some(file) => std::fs::write(&file, text).about(&file),
        None => Ok(out.write_all(text.as_bytes())?),
    }
}
