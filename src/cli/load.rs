//! Reads a report from the best of its files.

use std::path::{Path, PathBuf};

use super::locate::Source;
use super::{Context, Failure, Result, debuginfod, dump, json, warn};
use crate::report::{Report, WrittenBy, store};

pub(super) struct Loaded {
    pub report: Report,
    /// The process left addresses only, and they were named here.
    pub was_raw: bool,
}

/// `path` is a report's directory, one of its files, any minidump, or a core file.
/// What the report lacks is filled in from the files on this machine and in `symbol_dirs`.
pub(super) fn open(path: &Path, symbol_dirs: &[PathBuf]) -> Result<Loaded> {
    let (symbols, has_symbol_dirs) =
        (debuginfod::symbolizer(symbol_dirs)?, !symbol_dirs.is_empty());
    let (stored, dump) = match Source::of(path)? {
        Source::Dump(dump) => (None, dump),
        #[cfg(backend = "linux")]
        Source::Core(core) => {
            return Ok(Loaded {
                report: super::core_file::report(&core, &symbols)?,
                was_raw: false,
            });
        }
        #[cfg(not(backend = "linux"))]
        Source::Core(core) => return Err("core files are read on Linux only").about(&core),
        Source::Json(file) if has_symbol_dirs => {
            return Err("--symbols needs the report's directory or its crash.dmp").about(&file);
        }
        Source::Json(file) => return Ok(Loaded { report: json::read(&file)?, was_raw: false }),
        Source::Dir(dir) => (Some(json::read(&dir.join(store::JSON))), dir.join(store::DUMP)),
    };
    let known = stored.as_ref().and_then(|stored| stored.as_ref().ok()).cloned();
    let report = match (dump::report(&dump, known, &symbols, has_symbol_dirs), stored) {
        (Ok(report), Some(Err(Failure::Failed(problem)))) => {
            warn(format_args!("{problem}; showing {} instead", store::DUMP));
            report
        }
        (Ok(report), _) => report,
        (Err(Failure::Failed(problem)), Some(Ok(report))) if !has_symbol_dirs => {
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
    let was_raw = report.written_by == WrittenBy::Handler;
    if was_raw {
        report.written_by = WrittenBy::Dump;
        report.lacks(format!("a full report: {RAW_RECORD}"));
    }
    Loaded { report, was_raw }
}

pub(super) const RAW_RECORD: &str =
    "the process left only a raw record, whose frames `lastgasp show` named afterwards";

/// The stored `report.json`. Only if that is a raw record, or is unreadable, are the dump's frames named.
pub(super) fn as_stored(dir: &Path) -> Result<Report> {
    match json::read(&dir.join(store::JSON)) {
        Ok(report) if report.written_by != WrittenBy::Handler => Ok(report),
        stored => {
            let (known, symbols) = (stored.as_ref().ok().cloned(), debuginfod::symbolizer(&[])?);
            let dump = dir.join(store::DUMP);
            let named =
                dump::report(&dump, known, &symbols, false).map(|report| finished(report).report);
            if dir.join(store::JSON).exists() { named.or(stored) } else { named }
        }
    }
}
