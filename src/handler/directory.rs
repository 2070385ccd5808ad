//! Puts a report's files on disk, private and whole. Both stages use this.

use std::ffi::CStr;

use libc::{AT_FDCWD, O_DIRECTORY, O_NOFOLLOW, O_RDONLY};

use super::incident::{PathText, Plan};
use super::names;
use super::os::{self, File, Outcome};
use super::text::Text;
use crate::report::store::{DUMP, JSON, SUMMARY};

type Id = Text<48>;
type Name = Text<64>;
/// Each file's name and bytes, in the order in which they are replaced.
pub(crate) type Files<'a> = [(&'a str, &'a [u8])];

/// Stands for "the directory belongs to another user" among `errno` values.
pub(crate) const FOREIGN: i32 = libc::EREMOTE;

/// Writes the report into the first root that takes it, replacing any earlier version. Returns its
/// directory, and why the first root was passed over if it was.
pub(crate) fn publish(plan: &Plan, id: &Id, files: &Files<'_>) -> Outcome<(PathText, Option<i32>)> {
    let mut first_error = None;
    for (index, path) in roots(plan).enumerate() {
        match make_root(&path).and_then(|root| publish_in(&root, id, files)) {
            Ok(()) => {
                // One report only: an earlier, smaller version may have fitted somewhere else.
                let others = roots(plan)
                    .enumerate()
                    .filter(|(other, root)| *other != index && root.as_bytes() != path.as_bytes());
                others
                    .filter_map(|(_, other)| open(AT_FDCWD, other.as_c_str()).ok())
                    .for_each(|root| remove(&root, id.as_c_str()));
                return Ok((join(path, id), first_error));
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or(libc::ENOENT))
}

/// The directory of the report, wherever it went.
pub(crate) fn find(plan: &Plan, id: &Id) -> Option<PathText> {
    roots(plan).map(|root| join(root, id)).find(|dir| os::status(AT_FDCWD, dir.as_c_str()).is_ok())
}

/// Deletes a report. It is hidden first, so that no reader finds half of it.
pub(crate) fn withdraw(plan: &Plan, id: &Id) {
    let hidden = Name::formatted(format_args!(".{id}"));
    for root in roots(plan).filter_map(|root| open(AT_FDCWD, root.as_c_str()).ok()) {
        remove(&root, hidden.as_c_str());
        if names::rename(&root, id.as_c_str(), &root, hidden.as_c_str()).is_ok() {
            remove(&root, hidden.as_c_str());
        }
    }
}

/// A value that changes when the report's dump is replaced.
pub(crate) fn version(plan: &Plan, id: &Id) -> Option<(u64, i64)> {
    let dump =
        os::status(AT_FDCWD, join(find(plan, id)?, &Id::of(DUMP.as_bytes())).as_c_str()).ok()?;
    Some((dump.st_ino, dump.st_size))
}

/// Bounds a crash loop in which no reporter ever runs to prune: past the count, the newest earlier
/// report makes way for `id`, so that the first ones stay.
pub(crate) fn prune_sketches(plan: &Plan, id: &Id) {
    for root in roots(plan).filter_map(|root| open(AT_FDCWD, root.as_c_str()).ok()) {
        let (mut count, mut bytes, mut newest) = (0usize, 0u64, Id::EMPTY);
        names::each_entry(&root, |name| {
            let dump = join(PathText::of(name), &Id::of(DUMP.as_bytes()));
            // Ids start with a date and a time, as in 20261225T051446.123456Z-.
            let is_id = name.get(8) == Some(&b'T') && name.get(22..24) == Some(b"Z-");
            if let Some(dump) = os::status(root.0, dump.as_c_str())
                .ok()
                .filter(|dump| is_id && dump.st_uid == os::user_id())
            {
                (count, bytes) =
                    (count.saturating_add(1), bytes.saturating_add(dump.st_size as u64));
                if name != id.as_bytes() && name > newest.as_bytes() {
                    newest = Id::of(name);
                }
            }
        });
        let is_over = count > plan.settings.max_reports || bytes > plan.settings.max_total_size;
        if is_over && !newest.is_empty() && os::status(root.0, id.as_c_str()).is_ok() {
            remove(&root, newest.as_c_str());
        }
    }
}

/// Creates `path` and its parents where they are missing, and opens it.
pub(crate) fn make_root(path: &PathText) -> Outcome<File> {
    match open(AT_FDCWD, path.as_c_str()) {
        Err(libc::ENOENT) => {}
        opened => return opened,
    }
    let parents =
        path.as_bytes().iter().enumerate().filter(|&(index, &byte)| index > 0 && byte == b'/');
    let mut outcome = Ok(());
    for end in parents.map(|(index, _)| index).chain([path.len()]) {
        let mut dir = *path;
        dir.truncate(end);
        if os::status(AT_FDCWD, dir.as_c_str()).is_err() {
            outcome = outcome.and_then(|()| make_dir(AT_FDCWD, dir.as_c_str()));
        }
    }
    outcome.and_then(|()| open(AT_FDCWD, path.as_c_str()))
}

fn roots(plan: &Plan) -> impl Iterator<Item = PathText> {
    plan.roots.iter().filter(|root| !root.path.is_empty()).map(|root| root.resolve())
}

fn join(mut dir: PathText, name: &Id) -> PathText {
    dir.push(b"/");
    dir.push(name.as_bytes());
    dir
}

/// Refuses a symlink and another user's directory. Root's will do, as `/var/crash` and volumes are.
fn open(parent: i32, path: &CStr) -> Outcome<File> {
    let dir = File::open(parent, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW)?;
    let owner = os::status(dir.0, c"")?.st_uid;
    if owner == 0 || owner == os::user_id() { Ok(dir) } else { Err(FOREIGN) }
}

fn make_dir(parent: i32, path: &CStr) -> Outcome<()> {
    match names::make_dir(parent, path, 0o700) {
        Err(libc::EEXIST) => Ok(()),
        Err(error) => Err(error),
        // The host's umask may have taken bits that we need.
        Ok(_) if os::status(parent, path)?.st_mode & 0o700 == 0o700 => Ok(()),
        Ok(_) => names::set_mode(parent, path, 0o700).map(drop),
    }
}

/// The files are written in a hidden directory, which then becomes the report or replaces its files.
fn publish_in(root: &File, id: &Id, files: &Files<'_>) -> Outcome<()> {
    let hidden = Name::formatted(format_args!(".{id}"));
    remove(root, hidden.as_c_str());
    make_dir(root.0, hidden.as_c_str())?;
    let outcome = open(root.0, hidden.as_c_str()).and_then(|staging| {
        for (name, bytes) in files {
            let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL | O_NOFOLLOW;
            let file = File::open(staging.0, Name::of(name.as_bytes()).as_c_str(), flags)?;
            names::set_file_mode(&file, 0o600).ok();
            file.write_all(bytes)?;
        }
        let Ok(earlier) = open(root.0, id.as_c_str()) else {
            return names::rename(root, hidden.as_c_str(), root, id.as_c_str()).map(drop);
        };
        names::exchange(root, hidden.as_c_str(), id.as_c_str()).map(drop).or_else(|_| {
            files.iter().map(|(name, _)| Name::of(name.as_bytes())).try_for_each(|name| {
                names::rename(&staging, name.as_c_str(), &earlier, name.as_c_str()).map(drop)
            })
        })
    });
    remove(root, hidden.as_c_str());
    outcome
}

/// Deletes a report's files, and its directory if nothing else is in it.
pub(crate) fn remove(root: &File, name: &CStr) {
    let Ok(dir) = open(root.0, name) else { return };
    for file in [JSON, SUMMARY, DUMP] {
        names::unlink(&dir, Name::of(file.as_bytes()).as_c_str(), 0).ok();
    }
    names::unlink(root, name, libc::AT_REMOVEDIR).ok();
}
