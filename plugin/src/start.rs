//! Starts lastgasp where there is no caller to take an error, and the host must run all the same.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use lastgasp::{Config, Error};

/// Every program that the host starts meets the same unusable directory.
const QUIET: Duration = Duration::from_secs(3600);

pub(crate) fn start(config: Config) {
    let Err(error) = config.clone().init() else { return };
    let elsewhere = match error {
        Error::Directory { .. } => config.init_in_default_dir().ok(),
        _ => None,
    };
    let warning = match &elsewhere {
        Some(dir) => format!("lastgasp: {error}; they go to {} instead\n", dir.display()),
        None => format!("lastgasp: no crash reports: {error}\n"),
    };
    if elsewhere.is_none_or(|dir| is_news(&warning, &dir.join(".warning"))) {
        io::stderr().write_all(warning.as_bytes()).ok();
    }
}

/// `record` holds the last warning that any process gave.
fn is_news(warning: &str, record: &Path) -> bool {
    let is_recent = fs::symlink_metadata(record).is_ok_and(|file| {
        let age = file.modified().ok().and_then(|time| time.elapsed().ok());
        file.is_file() && age.is_none_or(|age| age < QUIET)
    });
    if is_recent && fs::read(record).is_ok_and(|last| last == warning.as_bytes()) {
        return false;
    }
    // Made afresh, so that no link is followed.
    fs::remove_file(record).ok();
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.write(true).create_new(true).open(record);
    file.and_then(|mut file| file.write_all(warning.as_bytes())).ok();
    true
}
