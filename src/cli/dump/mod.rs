//! A report from a minidump, ours or anyone's.

mod exception;
mod file;
mod foreign;
pub(super) mod memory;
mod merge;
mod stacks;

use std::path::Path;

use self::file::Dump;
use super::{Context, Progress, Result, json};
use crate::analysis::Evidence;
use crate::handler::minidump::stream;
use crate::report::{Missing, Report, WrittenBy};
use crate::symbols::{Detail, Symbolizer};

pub(super) use self::file::is_minidump;

/// Names the dump's frames with the files at hand, and never loses a name that the report had.
///
/// `beside` is the `report.json` beside the dump. `has_symbol_dirs` is whether `--symbols` was given.
pub(super) fn report(
    path: &Path,
    beside: Option<Report>,
    symbols: &Symbolizer,
    has_symbol_dirs: bool,
) -> Result<Report> {
    let bytes = file::map(path).about(path)?;
    let dump = Dump::read(&bytes).about(path)?;
    let (raw, stored) = match beside {
        Some(report) if report.written_by != WrittenBy::Handler => (None, Some(report)),
        raw => (raw, dump.stream(stream::REPORT).map(json::parse_report).transpose().about(path)?),
    };
    let mut evidence = match (dump.stream(stream::EVIDENCE), &stored) {
        (Some(text), _) => json::parse::<Evidence>(text, |it| it.facts.format).about(path)?,
        (None, Some(stored)) => evidence_in(stored),
        (None, None) => Evidence { facts: foreign::facts(&dump), ..Evidence::default() },
    };
    if evidence.facts.modules.is_empty() {
        evidence.facts.modules = dump.modules.iter().map(Into::into).collect();
    }
    evidence.facts.process.executable =
        evidence.facts.process.executable.or(dump.executable.clone());

    let walks = stacks::unwind(&dump, &mut evidence, raw.as_ref(), symbols);
    let _progress = Progress::start("Naming frames", None);
    let fresh = evidence.report(&dump.modules, symbols, Detail::Lines);
    let mut report = match stored {
        Some(stored) => merge::reports(stored, fresh, &walks.threads, has_symbol_dirs),
        None => fresh,
    };
    report.missing.retain(|entry| match entry {
        Missing::OuterFrames { why, .. } => !walks.outdated.contains(why),
        _ => true,
    });
    report.missing.extend(walks.missing);
    Ok(report)
}

/// For a dump whose cap on size left no room for the evidence.
fn evidence_in(stored: &Report) -> Evidence {
    let mut evidence = Evidence { facts: stored.clone(), ..Evidence::default() };
    for thread in &mut evidence.facts.threads {
        evidence.stacks.insert(thread.id, stacks::as_walked(&std::mem::take(&mut thread.frames)));
    }
    evidence.facts.related.clear();
    evidence.facts.memory.heap.clear();
    evidence.facts.missing.clear();
    evidence
}
