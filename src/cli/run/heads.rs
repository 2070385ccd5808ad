//! Finds the reports of one run, and prints their heads.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use crate::cli::{Failure, load, warn};
use crate::report::summary::{self, NO_MARKS};
use crate::report::{Report, counted, store};

/// Lists the runs that a process is part of. Reports keep it, as they do all our variables.
pub(super) const RUN: &str = "LASTGASP_RUN";

pub(super) struct NewReports {
    pub dir: PathBuf,
    /// Tells this run from others that use the directory meanwhile.
    pub mark: String,
    /// Sorted.
    earlier: Vec<PathBuf>,
    printed: Vec<PathBuf>,
}

impl NewReports {
    pub fn watch(dir: PathBuf) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let earlier = store::reports(&dir).unwrap_or_default();
        Self { dir, mark: format!("{}-{now}", std::process::id()), earlier, printed: Vec::new() }
    }

    /// Oldest first.
    pub fn read(&self) -> Vec<(PathBuf, Report)> {
        let paths = store::reports(&self.dir).unwrap_or_default().into_iter();
        let read = |path: PathBuf| match load::as_stored(&path) {
            Ok(report) => self.may_be_ours(&report).then_some((path, report)),
            Err(Failure::Failed(cause)) if path.exists() => {
                warn(cause);
                None
            }
            Err(_) => None,
        };
        paths.filter(|path| self.earlier.binary_search(path).is_err()).filter_map(read).collect()
    }

    /// A raw record has no variables to tell by.
    fn may_be_ours(&self, report: &Report) -> bool {
        let variables = &report.process.environment;
        let names_us = |runs: &String| runs.split(':').any(|mark| mark == self.mark);
        variables.is_empty() || variables.get(RUN).is_some_and(names_us)
    }

    pub fn print(&mut self) {
        let mut reports = self.read();
        reports.retain(|(path, _)| !self.printed.contains(path));
        self.printed.extend(reports.iter().map(|(path, _)| path.clone()));
        if reports.is_empty() {
            return;
        }
        let mut text =
            format!("\nlastgasp: this run left {}\n", counted(reports.len() as u64, "report"));
        for (path, report) in &reports {
            text += &format!("\n{}", summary::head_with_path(report, path).text(NO_MARKS));
        }
        io::stderr().write_all(text.as_bytes()).ok();
    }
}
