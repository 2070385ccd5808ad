//! Where `-o` sends a command's result.

use std::path::{Path, PathBuf};

use super::{Context, Result};
use crate::base::report::{DUMP, JSON, SUMMARY};

/// The file to write, or `None` for standard output. `inputs` are as `locate::report` gives them.
pub(super) fn file<'a>(
    typed: Option<PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<Option<PathBuf>> {
    match typed.filter(|path| path != Path::new("-")) {
        Some(path) if inputs.into_iter().any(|input| is_part_of(input, &path)) => {
            Err("the output would overwrite an input").about(&path)
        }
        file => Ok(file),
    }
}

/// Whether `file` is `input`, or another file of the same report.
fn is_part_of(input: &Path, file: &Path) -> bool {
    let Ok(file) = file.canonicalize() else { return false };
    let dir = if input.is_dir() { input.to_owned() } else { input.with_file_name("") };
    let parts = [input.to_owned(), dir.join(DUMP), dir.join(JSON), dir.join(SUMMARY)];
    parts.iter().any(|part| part.canonicalize().is_ok_and(|part| part == file))
}
