//! The directory of reports.

use std::path::{Path, PathBuf};

pub(crate) const DUMP: &str = "crash.dmp";
pub(crate) const SUMMARY: &str = "summary.txt";
pub(crate) const JSON: &str = "report.json";

/// Deletes old reports of ours in `dir` until the bounds hold. The report `newest` always stays.
pub(crate) fn prune(_dir: &Path, _newest: &str, _max_reports: usize, _max_total_size: u64) {}
