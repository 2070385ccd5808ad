//! Which reports a later run has been told of. The mark is an empty file, `.ID.seen`.
//!
//! It is beside the report and not inside, where it would keep an older version from deleting the
//! directory.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::store::{JSON, create_private, is_id};

/// Follows the id in the marks of `lastgasp send`, which are swept with these.
pub(crate) const SENT: &str = ".sent-";

/// A crash may yet take the id of a warning of memory pressure, so that has a mark of its own.
const MARKS: [&str; 2] = ["seen", "warned"];

fn mark(dir: &Path, id: &str, is_warning: bool) -> PathBuf {
    dir.join(format!(".{id}.{}", MARKS[usize::from(is_warning)]))
}

pub(crate) fn is_marked(dir: &Path, id: &str) -> bool {
    mark(dir, id, false).exists()
}

/// Marks a report, and says whether this call was the first to, in any process. Where no mark can be
/// made, as on a full disk, every call is: better to hear of a crash twice than never.
pub(crate) fn claim(dir: &Path, id: &str, is_warning: bool) -> bool {
    let made = create_private(&mark(dir, id, is_warning));
    // The report may have been withdrawn since it was read, or pruned with its mark.
    !made.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) && !is_gone(dir, id)
}

/// Deletes the marks of reports that are gone.
pub(crate) fn sweep(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_prefix('.')) {
            remove_if_stale(dir, name);
        }
    }
}

/// Deletes the file with a dot before this name, if it is the mark of a report that is gone.
pub(super) fn remove_if_stale(dir: &Path, name: &str) {
    let is_stale = match name.split_once(SENT) {
        // A report that has only its dump can be sent too.
        Some((id, _)) => is_id(id) && matches!(dir.join(id).try_exists(), Ok(false)),
        None => name
            .rsplit_once('.')
            .is_some_and(|(id, mark)| MARKS.contains(&mark) && is_id(id) && is_gone(dir, id)),
    };
    if is_stale {
        fs::remove_file(dir.join(format!(".{name}"))).ok();
    }
}

fn is_gone(dir: &Path, id: &str) -> bool {
    matches!(dir.join(id).join(JSON).try_exists(), Ok(false))
}
