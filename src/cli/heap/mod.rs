//! `lastgasp heap`

mod flame;
mod jemalloc;
mod libraries;
mod pprof;
mod profile;
mod top;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{Context, Failure, Result, input, load, locate, output, warn};
use crate::report::{HeapStack, Missing};
use profile::{Profile, Side};

const EXAMPLES: &str = "\
Examples:
  lastgasp heap                                   Who holds the memory in the newest report
  lastgasp heap REPORT -o heap.svg                A flame graph
  lastgasp heap jeprof.47.9.i9.heap -o heap.svg   The same for a jemalloc heap dump
  lastgasp heap late.heap --base early.heap       What grew in between
  lastgasp heap late.heap -o heap.pb.gz           For pprof";

/// Show who holds the memory, from a report or a jemalloc heap dump
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A report, its crash.dmp or report.json, or a jemalloc heap dump [default: the newest report]
    #[arg(value_parser = input::path())]
    file: Option<PathBuf>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT", value_parser = input::path())]
    output: Option<PathBuf>,
    /// What to write [default: by the ending of OUT, else top]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Subtract an earlier profile, to show the growth since
    #[arg(long, value_name = "FILE", value_parser = input::path())]
    base: Option<PathBuf>,
    /// Look for binaries and debug files here too; may be repeated
    #[arg(long, value_name = "DIR", value_parser = input::path())]
    symbols: Vec<PathBuf>,
    /// How many holders the top list shows
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The largest holders, as text (.txt)
    Top,
    /// A flame graph (.svg, or any other ending)
    Svg,
    /// One stack a line, for other flame graph tools (.folded)
    Folded,
    /// A compressed pprof profile (.pb.gz, .pb, .pprof)
    Pprof,
}

impl Format {
    fn of_file(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("txt") => Self::Top,
            Some("folded") => Self::Folded,
            Some("gz" | "pb" | "pprof") => Self::Pprof,
            _ => Self::Svg,
        }
    }
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    let file = locate::report(args.file.as_deref())?;
    let base = args.base.map(|base| locate::report(Some(&base))).transpose()?;
    let output = output::file(args.output, base.iter().chain([&file]))?;
    let mut profile = Profile::default();
    read(&file, &args.symbols, Side::Now, &mut profile)?;
    if let Some(base) = &base {
        profile.is_growth = true;
        read(base, &args.symbols, Side::Base, &mut profile)?;
    }

    let format = args.format.or(output.as_deref().map(Format::of_file)).unwrap_or(Format::Top);
    let write = |out: &mut dyn Write| match format {
        Format::Top => top::write(&profile, args.top, out),
        Format::Svg => flame::write_svg(&profile, out),
        Format::Folded => flame::write_folded(&profile, out),
        Format::Pprof => pprof::write(&profile, out),
    };
    let Some(path) = output else { return Ok(write(out)?) };
    let mut file = BufWriter::new(File::create(&path).about(&path)?);
    write(&mut file).and_then(|()| file.flush()).about(&path)
}

/// A flame graph for a web page: one `svg` element, with no script and no style sheet.
pub(super) fn report_svg(stacks: &[HeapStack]) -> Result<String> {
    let mut profile = Profile::default();
    profile.add_report(stacks, Side::Now).map_err(Failure::new)?;
    flame::inline_svg(&profile).map_err(Failure::new)
}

fn read(path: &Path, symbols: &[PathBuf], side: Side, profile: &mut Profile) -> Result {
    if jemalloc::is_dump(path) {
        return jemalloc::read(path, symbols, side, profile);
    }
    let report = load::open(path, symbols)?.report;
    if report.memory.heap.is_empty() {
        let advice = "the report has no heap profile; for one, make lastgasp::Allocator the global allocator";
        return Err(advice).about(path);
    }
    let gaps = report.missing.iter().filter(|gap| matches!(gap, Missing::HeapProfile { .. }));
    gaps.for_each(|gap| warn(format_args!("missing {gap}")));
    profile.add_report(&report.memory.heap, side).about(path)
}
