//! Finds reports, from whatever the user pointed at.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Context, Failure, Result, dump, input, json};
use crate::report::store::{self, is_report};
use crate::setup::{parse, places};

/// The directory in `LASTGASP_DIR`, or else every place where the library puts reports by default.
pub(super) fn default_dirs() -> Vec<PathBuf> {
    let lookup = |name: &str| std::env::var_os(name);
    let chosen = lookup("LASTGASP_DIR").and_then(parse::path);
    let places = places::places(chosen.as_deref(), &lookup).into_iter();
    let dirs = places.take(if chosen.is_some() { 1 } else { usize::MAX });
    let mut dirs: Vec<_> = dirs
        .filter_map(|place| if place.per_user { private_dir(place.path) } else { Some(place.path) })
        .collect();
    dirs.sort();
    dirs.dedup();
    dirs
}

/// This user's directory below a shared one, unless someone else has taken its name.
#[cfg(backend)]
fn private_dir(prefix: PathBuf) -> Option<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    let (mut path, user) = (prefix.into_os_string(), crate::handler::os::user_id());
    path.push(user.to_string());
    let found = std::fs::symlink_metadata(&path).ok()?;
    (found.is_dir() && found.uid() == user).then(|| path.into())
}

#[cfg(not(backend))]
fn private_dir(_prefix: PathBuf) -> Option<PathBuf> {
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

/// The report that the user means: by its path, by its id, or the newest in a directory or of all.
pub(super) fn report(typed: Option<&Path>) -> Result<PathBuf> {
    let Some(typed) = typed else { return newest_in(&default_dirs()) };
    let by_id = || default_dirs().iter().map(|dir| dir.join(typed)).find(|report| report.exists());
    let path = if typed.exists() { typed.to_owned() } else { by_id().unwrap_or(typed.to_owned()) };
    if path.is_dir() && !is_report(&path) { newest_in(&[path]) } else { Ok(path) }
}

fn newest_in(dirs: &[PathBuf]) -> Result<PathBuf> {
    let reports = reports_in(dirs)?;
    // A name of the user's choosing says nothing about time.
    let has_id =
        |report: &&PathBuf| store::is_id(&report.file_name().unwrap_or_default().to_string_lossy());
    // A report that replaced a provisional one has that one's id, and is newer than it says.
    let time = |report: &&PathBuf| {
        let id = report.file_name().unwrap_or_default().to_string_lossy().into_owned();
        id.max(store::leading_field(report, "time").unwrap_or_default().replace(['-', ':'], ""))
    };
    let newest = reports.iter().filter(has_id).max_by_key(time).or(reports.last());
    newest.cloned().ok_or_else(|| Failure::new(no_reports(dirs)))
}

/// Which of a report's files there are to read.
pub(super) enum Source {
    /// A directory with `report.json`, and most likely `crash.dmp`.
    Dir(PathBuf),
    Json(PathBuf),
    Dump(PathBuf),
    /// A core file, or something that is compressed as systemd compresses one.
    Core(PathBuf),
}

#[derive(Clone, Copy)]
pub(super) enum Packing {
    Zstd,
    Xz,
    Lz4,
}

impl Packing {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4),
            _ => None,
        }
    }
}

pub(super) fn is_core(start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") && matches!(start.get(16..18), Some([4, 0] | [0, 4]))
}

impl Source {
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::in_dir(path));
        }
        let mut start = Vec::new();
        input::open(path, u64::MAX)
            .and_then(|file| file.take(256).read_to_end(&mut start))
            .about(path)?;
        if dump::is_minidump(&start) {
            Ok(Self::Dump(path.to_owned()))
        } else if is_core(&start) || Packing::of(&start).is_some() {
            Ok(Self::Core(path.to_owned()))
        } else if json::is_object(&start) {
            Ok(Self::Json(path.to_owned()))
        } else if !path.ends_with(store::SUMMARY) {
            Err(foreign_file(&start)).about(path)
        } else if let Some(dir) = path.parent().filter(|dir| is_report(dir)) {
            Ok(Self::in_dir(dir))
        } else {
            Err("a summary is text to read as it is; for more, get its crash.dmp").about(path)
        }
    }

    fn in_dir(dir: &Path) -> Self {
        if dir.join(store::JSON).exists() {
            Self::Dir(dir.to_owned())
        } else {
            Self::Dump(dir.join(store::DUMP))
        }
    }
}

fn foreign_file(start: &[u8]) -> &'static str {
    match start {
        [0xcf, 0xfa, 0xed, 0xfe, rest @ ..] if rest.get(8) == Some(&4) => {
            "this is a core file of macOS, and only those of Linux are read; open it with lldb"
        }
        [0x7f, b'E', b'L', b'F', ..] => {
            "this is a program or library, not a minidump, a core file or a report"
        }
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => {
            "this is compressed, not a minidump or a report; unpack it first"
        }
        _ if start.starts_with(b"=erl_crash_dump") => {
            "this is the Erlang VM's own dump, not a minidump; open it with crashdump_viewer"
        }
        _ if b"MDMP".starts_with(start) => "the minidump is cut off within its header",
        _ => "not a minidump or a lastgasp report",
    }
}
