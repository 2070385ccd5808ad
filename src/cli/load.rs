//! Finds a report and reads it, from whatever the user pointed at.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Context, Failure, Result, debuginfod, dump, input, warn};
use crate::config;
use crate::report::{Bytes, FORMAT, Report, Rung, store};

const LARGEST_JSON: u64 = 128 << 20;
/// A frame takes 200 bytes in memory, and may take three in a file.
const MOST_OBJECTS: usize = 1_000_000;

pub(super) struct Loaded {
    pub report: Report,
    /// The process left addresses only, and they were named here.
    pub was_raw: bool,
}

/// Reads a report's directory, one of its files, any minidump, or the newest report in a directory.
/// What the report lacks is filled in from the files on this machine and in `symbol_dirs`.
pub(super) fn open(path: &Path, symbol_dirs: &[PathBuf]) -> Result<Loaded> {
    for dir in symbol_dirs {
        dir.metadata().about(dir)?;
    }
    let asked = !symbol_dirs.is_empty();
    let (stored, dump) = match locate(path)? {
        Source::Dump(dump) => (None, dump),
        Source::Json(json) if asked => {
            return Err("--symbols needs the report's directory or its crash.dmp").about(&json);
        }
        Source::Json(json) => return Ok(Loaded { report: read_json(&json)?, was_raw: false }),
        Source::Dir(dir) => (Some(read_json(&dir.join(store::JSON))), dir.join(store::DUMP)),
    };
    let known = stored.as_ref().and_then(|stored| stored.as_ref().ok()).cloned();
    let report =
        match (dump::report(&dump, known, &debuginfod::symbolizer(symbol_dirs), asked), stored) {
            (Ok(report), Some(Err(Failure::Failed(problem)))) => {
                warn(format_args!("{problem}; showing {} instead", store::DUMP));
                report
            }
            (Ok(report), _) => report,
            (Err(Failure::Failed(problem)), Some(Ok(report))) if !asked => {
                if dump.exists() {
                    warn(format_args!("{problem}; showing {} alone", store::JSON));
                }
                return Ok(Loaded { report, was_raw: false });
            }
            (Err(_), Some(Err(failure))) | (Err(failure), _) => return Err(failure),
        };
    Ok(finished(report))
}

fn finished(mut report: Report) -> Loaded {
    let was_raw = report.written_by == Rung::Handler;
    if was_raw {
        report.written_by = Rung::Dump;
        report.missing.push(format!("a full report: {RAW_RECORD}"));
    }
    Loaded { report, was_raw }
}

pub(super) const RAW_RECORD: &str =
    "the process left only a raw record, whose frames `lastgasp show` named afterwards";

/// A report as it was written, unless that was without names.
pub(super) fn quickly(dir: &Path) -> Result<Report> {
    match read_json(&dir.join(store::JSON)) {
        Ok(report) if report.written_by != Rung::Handler => Ok(report),
        stored => {
            let (known, symbols) = (stored.as_ref().ok().cloned(), debuginfod::symbolizer(&[]));
            let dump = dir.join(store::DUMP);
            let named =
                dump::report(&dump, known, &symbols, false).map(|report| finished(report).report);
            if dir.join(store::JSON).exists() { named.or(stored) } else { named }
        }
    }
}

/// The directory in `LASTGASP_DIR`, or else every place where the library puts reports by default.
pub(super) fn default_dirs() -> Vec<PathBuf> {
    let lookup = |name: &str| std::env::var_os(name);
    let chosen = lookup("LASTGASP_DIR").and_then(config::parse::path);
    let places = config::places::places(chosen.as_deref(), &lookup).into_iter();
    let dirs = places.take(if chosen.is_some() { 1 } else { usize::MAX });
    let mut dirs: Vec<_> = dirs
        .filter_map(|place| if place.per_user { our_own(place.path) } else { Some(place.path) })
        .collect();
    dirs.sort();
    dirs.dedup();
    dirs
}

/// This user's directory below a shared one, unless someone else has taken its name.
#[cfg(backend)]
fn our_own(prefix: PathBuf) -> Option<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    let (mut path, user) = (prefix.into_os_string(), crate::handler::os::user_id());
    path.push(user.to_string());
    let found = std::fs::symlink_metadata(&path).ok()?;
    (found.is_dir() && found.uid() == user).then(|| path.into())
}

#[cfg(not(backend))]
fn our_own(_prefix: PathBuf) -> Option<PathBuf> {
    None
}

/// The reports in those of `dirs` that exist, oldest first.
pub(super) fn reports_in(dirs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut reports = Vec::new();
    for dir in dirs.iter().filter(|dir| !matches!(dir.try_exists(), Ok(false))) {
        reports.extend(store::reports(dir).about(dir)?);
    }
    reports.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    Ok(reports)
}

pub(super) fn no_reports(dirs: &[PathBuf]) -> String {
    let dirs: Vec<_> = dirs.iter().map(|dir| dir.display().to_string()).collect();
    format!("no reports in {}", dirs.join(" or "))
}

pub(super) fn newest() -> Result<PathBuf> {
    newest_in(&default_dirs())
}

fn newest_in(dirs: &[PathBuf]) -> Result<PathBuf> {
    let reports = reports_in(dirs)?;
    // A name of the user's choosing says nothing about time.
    let has_id =
        |report: &&PathBuf| store::is_id(&report.file_name().unwrap_or_default().to_string_lossy());
    let newest = reports.iter().rfind(has_id).or(reports.last());
    newest.cloned().ok_or_else(|| Failure::new(no_reports(dirs)))
}

enum Source {
    /// A directory with `report.json`, and most likely `crash.dmp`.
    Dir(PathBuf),
    Json(PathBuf),
    Dump(PathBuf),
}

fn locate(path: &Path) -> Result<Source> {
    let by_id = || default_dirs().iter().map(|dir| dir.join(path)).find(|report| report.exists());
    let path = if path.exists() { path.to_owned() } else { by_id().unwrap_or(path.to_owned()) };
    if path.is_dir() {
        let is_report = [store::JSON, store::DUMP].iter().any(|file| path.join(file).exists());
        return Ok(in_dir(if is_report { path } else { newest_in(&[path])? }));
    }
    let mut start = Vec::new();
    input::open(&path, u64::MAX)
        .and_then(|file| file.take(256).read_to_end(&mut start))
        .about(&path)?;
    if dump::is_minidump(&start) {
        Ok(Source::Dump(path))
    } else if without_byte_order_mark(&start).trim_ascii_start().starts_with(b"{") {
        Ok(Source::Json(path))
    } else if path.ends_with(store::SUMMARY) && path.with_file_name(store::JSON).exists() {
        Ok(Source::Dir(path.with_file_name("")))
    } else {
        Err(foreign_file(&start)).about(&path)
    }
}

fn in_dir(dir: PathBuf) -> Source {
    if dir.join(store::JSON).exists() {
        Source::Dir(dir)
    } else {
        Source::Dump(dir.join(store::DUMP))
    }
}

fn foreign_file(start: &[u8]) -> &'static str {
    match start {
        [0x7f, b'E', b'L', b'F', rest @ ..] if rest.get(12) == Some(&4) => {
            "this is a kernel core dump, not a minidump; open it with gdb or lldb"
        }
        [0x7f, b'E', b'L', b'F', ..] => "this is a program or library, not a minidump or a report",
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "this is compressed, not a minidump or a report; unpack it first"
        }
        _ if start.starts_with(b"=erl_crash_dump") => {
            "this is the Erlang VM's own dump, not a minidump; open it with crashdump_viewer"
        }
        _ if b"MDMP".starts_with(start) => "the minidump is cut off within its header",
        _ => "not a minidump or a lastgasp report",
    }
}

/// Some editors add one on saving.
fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn read_json(path: &Path) -> Result<Report> {
    parse_report(&input::read(path, LARGEST_JSON).about(path)?).about(path)
}

pub(super) fn parse_report(json: &[u8]) -> Result<Report, String> {
    parse(json, |report: &Report| report.format)
}

/// Parses a report, or the evidence that holds one as `facts`.
pub(super) fn parse<T: DeserializeOwned>(json: &[u8], format: fn(&T) -> u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        format: Option<u64>,
        facts: Option<Box<Versioned>>,
    }
    if json.len() as u64 > LARGEST_JSON
        || json.iter().filter(|&&byte| byte == b'{').count() > MOST_OBJECTS
    {
        let size = Bytes(LARGEST_JSON);
        return Err(format!(
            "the report is too large: the limits are {size} and {MOST_OBJECTS} objects"
        ));
    }
    let json = without_byte_order_mark(json);
    let parsed = serde_json::from_slice(json);
    // A later format may not parse as this one, and is then no damaged report.
    let version = parsed.as_ref().map(|parsed| Some(format(parsed).into())).unwrap_or_else(|_| {
        let outer: Versioned = serde_json::from_slice(json).ok()?;
        outer.format.or_else(|| outer.facts?.format)
    });
    match (parsed, version) {
        (_, Some(version)) if version > FORMAT.into() => Err(format!(
            "the report has format {version}, and lastgasp {} reads up to format {FORMAT}; \
             upgrade with `cargo install lastgasp --features cli`",
            env!("CARGO_PKG_VERSION")
        )),
        (Err(error), _) if error.is_eof() => {
            Err(format!("the report is cut off after {} bytes", json.len()))
        }
        (Err(error), Some(_)) => Err(format!(
            "the report is damaged: {}",
            crate::report::shortened(&error.to_string(), 300)
        )),
        (Err(error), None) => Err(format!(
            "not a lastgasp report: {}",
            crate::report::shortened(&error.to_string(), 300)
        )),
        (Ok(parsed), _) => Ok(parsed),
    }
}
