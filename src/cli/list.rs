//! `lastgasp list`

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::fate::{self, State};
use super::render::{self, Colour};
use super::{Context, Failure, Progress, Result, input, load, locate, warn};
use crate::report::summary::{self, Page, Style};
use crate::report::{Frame, Kind, Report, clock, counted, lead_index, shortened};

const REPORTS_OF_A_GROUP: usize = 3;

const EXAMPLES: &str = "\
Examples:
  lastgasp list                    Each bug once, with how often and when it struck
  lastgasp list /var/crash --all   Every report in another directory
  lastgasp list --json             One object for each report, newest first";

/// List reports, newest first and grouped by signature
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The directory of reports [default: $LASTGASP_DIR, else where the library puts them]
    #[arg(value_parser = input::path())]
    dir: Option<PathBuf>,
    /// Print one object for each report
    #[arg(long)]
    json: bool,
    /// Name every report of a group, not only the newest three
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    colour: Colour,
}

#[derive(Serialize)]
struct Entry {
    id: String,
    path: String,
    time: Option<String>,
    kind: Kind,
    message: String,
    /// The frame that the summary leads with.
    frame: Option<Frame>,
    executable: Option<String>,
    pid: u32,
    state: State,
    signature: String,
    #[serde(flatten)]
    group: Group,
}

/// Figures for all the reports that share a signature.
#[derive(Clone, Default, Serialize)]
struct Group {
    count: u64,
    first_seen: Option<String>,
    last_seen: Option<String>,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    if let Some(dir) = &args.dir {
        dir.read_dir().about(dir)?;
    }
    let dirs = args.dir.map_or_else(locate::default_dirs, |dir| vec![dir]);
    let entries = entries(&match (locate::reports_in(&dirs)?, &dirs[..]) {
        (none, [dir]) if none.is_empty() && crate::report::store::is_report(dir) => {
            vec![dir.canonicalize().about(dir)?]
        }
        (reports, _) => reports,
    });
    if args.json {
        out.write_all(render::json(&entries).as_bytes())?;
    } else if entries.is_empty() {
        warn(locate::no_reports(&dirs));
    } else {
        let most = if args.all { usize::MAX } else { REPORTS_OF_A_GROUP };
        out.write_all(args.colour.paint(&page(&entries, most), true).as_bytes())?;
    }
    Ok(())
}

/// Newest first. A report that cannot be read is named on standard error.
fn entries(paths: &[PathBuf]) -> Vec<Entry> {
    crate::symbols::share_files();
    let progress = Progress::start("Reading reports", Some(paths.len() as u64));
    let (mut entries, mut problems) = (Vec::new(), Vec::new());
    for path in paths {
        match load::as_stored(path) {
            Ok(report) => entries.push(entry(path, report)),
            // One that was pruned or withdrawn just now is no problem.
            Err(Failure::Failed(problem)) if path.exists() => problems.push(problem),
            Err(_) => {}
        }
        progress.advance(1);
    }
    drop(progress);
    problems.into_iter().for_each(warn);

    entries.sort_by(|a, b| (&b.time, &b.id).cmp(&(&a.time, &a.id)));
    let mut groups = BTreeMap::<String, Group>::new();
    for entry in &entries {
        let group = groups.entry(entry.signature.clone()).or_default();
        group.count += 1;
        group.last_seen = group.last_seen.take().or_else(|| entry.time.clone());
        group.first_seen = entry.time.clone().or(group.first_seen.take());
    }
    entries
        .into_iter()
        .map(|entry| Entry { group: groups[&entry.signature].clone(), ..entry })
        .collect()
}

fn entry(path: &Path, report: Report) -> Entry {
    let frames = report.blamed_frames();
    Entry {
        id: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        path: path.to_string_lossy().into_owned(),
        frame: lead_index(frames).map(|lead| frames[lead].clone()),
        state: fate::of(&report),
        time: report.time,
        kind: report.kind,
        message: report.message,
        executable: report.process.executable,
        pid: report.process.id,
        signature: report.signature,
        group: Group::default(),
    }
}

fn page(entries: &[Entry], most: usize) -> Page {
    let mut groups = BTreeMap::<&str, Vec<&Entry>>::new();
    for entry in entries {
        groups.entry(&entry.signature).or_default().push(entry);
    }
    let mut page = Page::default();
    for newest in entries {
        if let Some(group) = groups.remove(newest.signature.as_str()) {
            describe(&mut page, newest);
            for entry in group.iter().take(most) {
                name(&mut page, entry);
            }
            if group.len() > most {
                page.line(Style::Faint, &format!("({} older: see --all)", group.len() - most));
            }
        }
    }
    page
}

fn describe(page: &mut Page, newest: &Entry) {
    let cause = newest.message.split_whitespace().collect::<Vec<_>>().join(" ");
    page.section("", &format!("{}: {}", newest.kind.name(), shortened(&cause, 200)));
    if let Some(frame) = &newest.frame {
        let frame = Frame { inlined: false, ..frame.clone() };
        summary::describe(page.line(Style::Faint, "in "), &frame, false);
    }
    let Group { count, first_seen, last_seen } = &newest.group;
    let seen = match (first_seen.as_deref().map(clock), last_seen.as_deref().map(clock)) {
        (Some(first), Some(last)) if *count > 1 => format!(", first {first}, last {last} UTC"),
        (_, Some(only)) => format!(", at {only} UTC"),
        _ => String::new(),
    };
    page.line(Style::Cause, &counted(*count, "report")).add(Style::Normal, &seen);
    page.add(Style::Faint, &format!(", signature {}", newest.signature));
}

fn name(page: &mut Page, entry: &Entry) {
    let program = entry.executable.as_deref().and_then(|path| path.rsplit('/').next());
    page.line(Style::Place, &entry.id)
        .add(Style::Normal, &format!("  {}", program.unwrap_or_default()));
    let state = match entry.state {
        State::Running => "  still running",
        State::Killed => "  killed",
        State::ProbablyKilled => "  probably killed",
        State::Ended => "  has ended since",
        State::Crashed | State::Unknown => "",
    };
    page.add(Style::Doubt, state);
}
