//! Paths as people type them, and files of any size or kind.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};

use crate::report::Bytes;
use crate::setup::parse;

/// The parser for every path argument: `#[arg(value_parser = input::path())]`.
pub(super) fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(expand_home)
}

/// The parser for a length of time.
pub(super) fn time(text: &str) -> Result<Duration, String> {
    match parse::duration(&text.trim().to_ascii_lowercase()) {
        Ok(Duration::ZERO) => Err("it must be above zero".to_owned()),
        time => time.map_err(|expected| format!("it is not {expected}")),
    }
}

/// A shell leaves `~` alone inside quotes and after `--option=`.
fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// The bytes of a regular file that is neither empty nor longer than `limit`.
pub(super) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path, limit)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Opens a regular file that is neither empty nor longer than `limit`.
pub(super) fn open(path: &Path, limit: u64) -> io::Result<File> {
    // Checked first, because opening a named pipe would wait for a writer.
    let metadata = fs::metadata(path)?;
    let problem = match metadata.len() {
        _ if metadata.is_dir() => "is a directory, not a file".to_owned(),
        _ if !metadata.is_file() => "is not a regular file".to_owned(),
        0 => "the file is empty".to_owned(),
        size if size > limit => {
            format!("the file is too large: {}, and the limit is {}", Bytes(size), Bytes(limit))
        }
        _ => return File::open(path),
    };
    Err(io::Error::other(problem))
}
