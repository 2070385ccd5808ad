//! Starts lastgasp where there is no caller to take an error, and the host must run all the same.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use lastgasp::{Config, Error};

/// Every program that the host starts meets the same unusable directory.
const QUIET: Duration = Duration::from_secs(3600);

pub(crate) fn start(config: Config) {
    let warning = match with_fallback(config) {
        Ok(None) => return,
        Ok(Some((warning, dir))) if !is_news(&warning, &dir.join(".warning")) => return,
        Ok(Some((warning, _))) => warning,
        Err(error) => format!("no crash reports: {error}"),
    };
    io::stderr().write_all(format!("lastgasp: {warning}\n").as_bytes()).ok();
}

/// If the directory cannot be used, takes the default one, and returns that with a warning.
pub(crate) fn with_fallback(config: Config) -> Result<Option<(String, PathBuf)>, Error> {
    match config.clone().init() {
        Err(error @ Error::Directory { .. }) => match config.init_in_default_dir() {
            Ok(dir) => Ok(Some((format!("{error}; they go to {} instead", dir.display()), dir))),
            Err(_) => Err(error),
        },
        other => other.map(|()| None),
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
