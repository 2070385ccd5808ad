//! The size and signature of each report in a crowded directory, so that a crash need not read them all.
//!
//! It is one hidden file with a line for each report, oldest first. What it lacks is read again.

use std::borrow::Cow;
use std::fs;
use std::io::Write;
use std::path::Path;

const NAME: &str = ".ledger";
const LARGEST: u64 = 16 << 20;

pub(super) struct Entry<'a> {
    pub id: &'a str,
    pub size: u64,
    /// Empty if it could not be read.
    pub signature: Cow<'a, str>,
}

pub(super) fn read(dir: &Path) -> Vec<u8> {
    super::stored::start_of(&dir.join(NAME), LARGEST).unwrap_or_default()
}

/// Only whole lines count, since another process may have been writing.
pub(super) fn entries(ledger: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    str::from_utf8(ledger).unwrap_or_default().split_inclusive('\n').filter_map(|line| {
        let (id, rest) = line.strip_suffix('\n')?.split_once(' ')?;
        let (size, signature) = rest.split_once(' ')?;
        Some(Entry { id, size: size.parse().ok()?, signature: signature.into() })
    })
}

/// With no entries, no file is left.
pub(super) fn replace(dir: &Path, entries: &[Entry<'_>]) {
    let (path, mut text) = (dir.join(NAME), Vec::new());
    for Entry { id, size, signature } in entries {
        writeln!(text, "{id} {size} {signature}").ok();
    }
    if entries.is_empty() {
        fs::remove_file(&path).ok();
        return;
    }
    // The old one stays if the disk is full. Of two writers at once, one renames a part, which does no harm.
    let new = path.with_extension("new");
    fs::remove_file(&new).ok();
    if super::store::create_private(&new).and_then(|mut file| file.write_all(&text)).is_ok() {
        // ext4 starts to write a file out when it is renamed over another.
        fs::remove_file(&path).ok();
        fs::rename(&new, &path).ok();
    }
}
