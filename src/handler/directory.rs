//! Puts a report's files on disk, private and whole. The handler and the reporter both use this.

use core::ffi::CStr;

use libc::{AT_FDCWD, O_DIRECTORY, O_NOFOLLOW, O_RDONLY};

use super::incident::{Incident, PathText, Plan};
use super::names;
use super::os::{self, File, Outcome};
use crate::base::report::{DUMP, JSON, SUMMARY, is_id};
use crate::base::text::Text;

type Id = Text<48>;
type Name = Text<64>;
/// Each file's name and bytes. The dump is first.
pub(crate) type Files<'a> = [(&'a str, &'a [u8])];

/// Stands for "the directory belongs to another user" among `errno` values.
pub(crate) const FOREIGN: i32 = libc::EREMOTE;

/// Writes the report into the first root that takes it, replacing any earlier version. Returns its
/// directory, and why the first root was passed over if it was.
pub(crate) fn publish(
    plan: &Plan,
    incident: &Incident,
    files: &Files<'_>,
) -> Outcome<(PathText, Option<i32>)> {
    let id = &incident.id();
    // Near the OOM killer, a death between two files could leave parts of two reports.
    let at_once = incident.named_at.is_some() || incident.pressure.is_some();
    let mut first_error = None;
    for path in roots(plan) {
        match make_root(&path).and_then(|root| publish_in(&root, id, files, at_once)) {
            Ok(()) => {
                // One report only: an earlier, smaller version may have fitted somewhere else.
                let others = roots(plan).filter(|root| root.as_bytes() != path.as_bytes());
                let others = others.filter_map(|other| open(AT_FDCWD, other.as_c_str()).ok());
                others.for_each(|root| remove(&root, id.as_c_str()));
                return Ok((join(path, id.as_bytes()), first_error));
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or(libc::ENOENT))
}

/// The directory of the report, wherever it went.
#[inline(never)]
pub(crate) fn find(plan: &Plan, id: &Id) -> Option<PathText> {
    let mut dirs = roots(plan).map(|root| join(root, id.as_bytes()));
    dirs.find(|dir| os::status(AT_FDCWD, dir.as_c_str()).is_ok())
}

/// Deletes a report. It is hidden first, so that no reader finds half of it. A healthy host may be
/// running, so no descriptor is opened.
pub(crate) fn withdraw(plan: &Plan, id: &Id) {
    for root in roots(plan) {
        let [shown, hidden] = [id.as_bytes(), hidden(id).as_bytes()].map(|name| join(root, name));
        if names::rename(AT_FDCWD, shown.as_c_str(), AT_FDCWD, hidden.as_c_str()).is_ok() {
            for file in [JSON, SUMMARY, DUMP] {
                names::unlink(AT_FDCWD, join(hidden, file.as_bytes()).as_c_str(), 0).ok();
            }
            names::unlink(AT_FDCWD, hidden.as_c_str(), libc::AT_REMOVEDIR).ok();
        }
    }
}

/// A value that changes when the report's dump is replaced.
pub(crate) fn version(plan: &Plan, id: &Id) -> Option<(u64, i64)> {
    let dump = os::status(AT_FDCWD, join(find(plan, id)?, DUMP.as_bytes()).as_c_str()).ok()?;
    Some((dump.st_ino, dump.st_size))
}

/// Does what a reporter that failed or never ran did not, so that a crash loop stays bounded.
pub(crate) fn tidy(plan: &Plan, id: &Id) {
    for root in roots(plan).filter_map(|root| open(AT_FDCWD, root.as_c_str()).ok()) {
        remove(&root, hidden(id).as_c_str());
        remove_staged(&root, id);
        if os::status(root.0, id.as_c_str()).is_ok() {
            prune(&root, plan, id);
        }
    }
}

/// Past a bound, one report makes way for `id`: the oldest repeat of a signature, or else the oldest.
fn prune(root: &File, plan: &Plan, id: &Id) {
    /// The choice is among this many.
    const MOST: usize = 256;
    let (mut count, mut bytes, mut others) = (0usize, 0u64, [(Id::EMPTY, None); MOST]);
    let mut slots = others.iter_mut();
    names::each_entry(root, |name| {
        let path = |file: &str| join(PathText::of(name), file.as_bytes());
        let status = |file| os::status(root.0, path(file).as_c_str()).ok();
        let is_ours = || status(DUMP).is_some_and(|dump| dump.st_uid == os::user_id());
        if str::from_utf8(name).is_ok_and(is_id) && is_ours() {
            let files = [DUMP, SUMMARY, JSON].into_iter().filter_map(status);
            bytes = files.fold(bytes, |sum, file| sum.saturating_add(file.st_size as u64));
            count = count.saturating_add(1);
            if name != id.as_bytes()
                && let Some(slot) = slots.next()
            {
                *slot = (Id::of(name), signature(root, path(JSON).as_c_str()));
            }
        }
    });
    let others = others.iter().filter(|(id, _)| !id.is_empty());
    let is_first = |(id, signature): &(Id, _)| {
        !others.clone().any(|(other, same)| same == signature && other.as_bytes() < id.as_bytes())
    };
    if (count > plan.settings.max_reports || bytes > plan.settings.max_total_size)
        && let Some((victim, _)) = others.clone().min_by_key(|it| (is_first(it), it.0.as_bytes()))
    {
        remove(root, victim.as_c_str());
    }
}

/// The text that follows the signature's key, which only the message precedes.
fn signature(root: &File, json: &CStr) -> Option<[u8; 18]> {
    const KEY: &[u8] = b"\"signature\":";
    let mut start = [0; 16 << 10];
    File::open(root.0, json, O_RDONLY | O_NOFOLLOW | libc::O_NONBLOCK)
        .ok()?
        .read(&mut start)
        .ok()?;
    let at = start.windows(KEY.len()).position(|window| window == KEY)?;
    start.get(at..)?.strip_prefix(KEY)?.first_chunk().copied()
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

/// A report's name while it is being written or deleted.
fn hidden(id: &Id) -> Name {
    Name::formatted(format_args!(".{id}"))
}

#[inline(never)]
fn join(mut dir: PathText, name: &[u8]) -> PathText {
    dir.push(b"/");
    dir.push(name);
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

/// The files are written in a hidden directory, which then takes the report's place. An earlier
/// version's files are replaced where they are if that will do, which Landlock does not allow.
fn publish_in(root: &File, id: &Id, files: &Files<'_>, at_once: bool) -> Outcome<()> {
    let earlier = open(root.0, id.as_c_str()).ok();
    let replace = || replace_files(root, earlier.as_ref().ok_or(libc::ENOENT)?, id, files);
    if !at_once && replace().is_ok() {
        return Ok(());
    }
    let hidden = hidden(id);
    remove(root, hidden.as_c_str());
    make_dir(root.0, hidden.as_c_str())?;
    let outcome = open(root.0, hidden.as_c_str()).and_then(|staging| {
        files
            .iter()
            .try_for_each(|(name, bytes)| create(&staging, &Name::of(name.as_bytes()), bytes))?;
        let put = if earlier.is_some() { names::exchange } else { names::rename };
        put(root.0, hidden.as_c_str(), root.0, id.as_c_str()).map(drop)
    });
    if earlier.is_some() || outcome.is_err() {
        remove(root, hidden.as_c_str());
    }
    // Not every file system can exchange.
    outcome.or_else(|error| if at_once { replace().map_err(|_| error) } else { Err(error) })
}

/// All are written before any is replaced, and the dump, which is the report's [`version`], goes last.
/// The directory stays: freeing one makes some disks wait for longer than a whole report takes.
fn replace_files(root: &File, report: &File, id: &Id, files: &Files<'_>) -> Outcome<()> {
    remove_staged(root, id);
    let written = files.iter().try_for_each(|(name, bytes)| create(root, &staged(id, name), bytes));
    let outcome = written.and_then(|()| {
        files.iter().rev().try_for_each(|(name, _)| {
            let (new, old) = (staged(id, name), Name::of(name.as_bytes()));
            // ext4 starts to write a file out when it is renamed over another.
            names::exchange(root.0, new.as_c_str(), report.0, old.as_c_str())
                .or_else(|_| names::rename(root.0, new.as_c_str(), report.0, old.as_c_str()))
                .map(drop)
        })
    });
    remove_staged(root, id);
    outcome
}

fn create(dir: &File, name: &Name, bytes: &[u8]) -> Outcome<()> {
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL | O_NOFOLLOW;
    let file = File::open(dir.0, name.as_c_str(), flags)?;
    names::set_file_mode(&file, 0o600).ok();
    file.write_all(bytes)
}

/// A file's name, beside its report, while it waits to replace the one inside.
fn staged(id: &Id, file: &str) -> Name {
    Name::formatted(format_args!(".{id}.{file}"))
}

fn remove_staged(root: &File, id: &Id) {
    for file in [JSON, SUMMARY, DUMP] {
        names::unlink(root.0, staged(id, file).as_c_str(), 0).ok();
    }
}

/// Deletes a report's files, and its directory if nothing else is in it.
pub(crate) fn remove(root: &File, name: &CStr) {
    let Ok(dir) = open(root.0, name) else { return };
    for file in [JSON, SUMMARY, DUMP] {
        names::unlink(dir.0, Name::of(file.as_bytes()).as_c_str(), 0).ok();
    }
    names::unlink(root.0, name, libc::AT_REMOVEDIR).ok();
}
