//! The directory of reports.
//!
//! Several processes may prune at once. Each picks the same reports to delete, and a file that is already
//! gone is no error, so they need no lock.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::ledger::{self, Entry};
pub(crate) use crate::base::report::{DUMP, JSON, SUMMARY, is_id};

/// Twice the longest deadline, so nobody is still writing.
const STALE_AFTER: Duration = Duration::from_secs(2 * 3600);
/// With more reports than this, one call reads only so many.
const CROWD: usize = 256;
const MOST_READ: usize = 64;
/// It deletes two, so that the crowd shrinks, and more for this long. Some disks take longer for one.
const TIME_TO_DELETE: Duration = Duration::from_millis(2);
/// The latest reports may be replaced by fuller ones, so they are read each time.
const STILL_CHANGING: usize = 8;

#[cfg(feature = "cli")]
pub(crate) fn is_report(dir: &Path) -> bool {
    [JSON, DUMP].iter().any(|file| dir.join(file).exists())
}

/// The directories of the reports in `dir`, oldest first.
#[cfg(feature = "cli")]
pub(crate) fn reports(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    // A report that someone has renamed is still one, though pruning leaves it alone.
    let is_listed = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.') && (is_id(&name) || is_report(path))
    };
    let mut paths: Vec<_> = fs::read_dir(dir)?.flatten().map(|entry| entry.path()).collect();
    paths.retain(is_listed);
    paths.sort();
    Ok(paths)
}

/// Deletes old reports of ours in `dir` until the bounds hold. The report `newest` always stays.
///
/// Repeats of a signature go first, oldest first; the first report of each goes only after them.
/// A process is waiting, so in a crowded directory each call does only a part of the work.
pub(crate) fn prune(dir: &Path, newest: &str, max_reports: usize, max_total_size: u64) {
    let (ids, hidden) = list_and_tidy(dir);
    let is_crowded = ids.len() > CROWD;
    let ledger = if is_crowded { ledger::read(dir) } else { Vec::new() };
    let mut remembered = ledger::entries(&ledger).peekable();
    let (mut reports, mut unread, mut first_unread) = (Vec::with_capacity(ids.len()), 0, None);
    let mut to_read = if is_crowded { MOST_READ } else { CROWD };
    for (index, id) in ids.iter().map(String::as_str).enumerate() {
        while remembered.next_if(|it| it.id < id).is_some() {}
        match remembered.next_if(|it| it.id == id) {
            _ if id == newest || index + STILL_CHANGING >= ids.len() => {
                reports.extend(examine(dir, id))
            }
            Some(entry) => reports.push(entry),
            None if to_read == 0 => {
                first_unread.get_or_insert(id);
                unread += 1;
            }
            None => {
                let entry = examine(dir, id);
                to_read -= usize::from(entry.is_some());
                reports.extend(entry);
            }
        }
    }
    ledger::replace(dir, if is_crowded { &reports } else { &[] });

    let mut count = reports.len() + unread;
    let mut total = reports.iter().fold(0, |total: u64, it| total.saturating_add(it.size));
    let fits = |count, total| count <= max_reports && total <= max_total_size;
    if fits(count, total) {
        return;
    }
    // The latest stays too, or two processes that crash together could delete each other's.
    reports.pop();
    let (mut seen, mut repeats, mut firsts) = (BTreeSet::new(), Vec::new(), Vec::new());
    for report in reports.iter().take_while(|it| first_unread.is_none_or(|id| it.id < id)) {
        let is_first = !report.signature.is_empty() && seen.insert(&*report.signature);
        if is_first { &mut firsts } else { &mut repeats }.push(report);
    }
    // An unread report may be a repeat, and would then go before any of these.
    repeats.extend(firsts.into_iter().filter(|_| unread == 0));
    let (started, mut gone) = (Instant::now(), Vec::new());
    for report in repeats.into_iter().filter(|it| it.id != newest) {
        if fits(count, total)
            || (is_crowded && gone.len() >= 2 && started.elapsed() > TIME_TO_DELETE)
        {
            break;
        }
        remove(&dir.join(report.id));
        gone.push(report.id);
        count -= 1;
        total = total.saturating_sub(report.size);
    }
    let may_be_stale = |name: &&String| !is_crowded || gone.iter().any(|id| name.starts_with(id));
    hidden.iter().filter(may_be_stale).for_each(|name| super::seen::remove_if_stale(dir, name));
}

/// The directories that may be reports, oldest first, and the hidden names without their dots. Stale work
/// is removed on the way.
fn list_and_tidy(dir: &Path) -> (Vec<String>, Vec<String>) {
    let (mut ids, mut hidden) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        match name.strip_prefix('.') {
            Some(name) if is_work_in_progress(name) => remove_if_stale(&entry),
            Some(name) => hidden.push(name.to_owned()),
            None if is_id(&name) && entry.file_type().is_ok_and(|it| it.is_dir()) => ids.push(name),
            None => {}
        }
    }
    ids.sort_unstable();
    (ids, hidden)
}

/// `None` if the directory holds nothing of ours.
fn examine<'a>(dir: &Path, id: &'a str) -> Option<Entry<'a>> {
    let report = dir.join(id);
    let size = our_files(&report).map(|(_, size)| size).reduce(u64::saturating_add)?;
    Some(Entry {
        id,
        size,
        signature: leading_field(&report, "signature").unwrap_or_default().into(),
    })
}

/// The regular files that we wrote in a report's directory, with their sizes.
fn our_files(report: &Path) -> impl Iterator<Item = (PathBuf, u64)> {
    [JSON, SUMMARY, DUMP].into_iter().filter_map(|name| {
        let path = report.join(name);
        let size = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file)?.len();
        Some((path, size))
    })
}

/// The directory stays if it holds anything that someone else put there.
fn remove(report: &Path) {
    for (path, _) in our_files(report) {
        fs::remove_file(path).ok();
    }
    fs::remove_dir(report).ok();
}

/// Fails if anything has the name, a symlink included.
pub(super) fn create_private(path: &Path) -> std::io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

/// A new report's directory, or a file for one that is there: its id, a dot and the file's name.
fn is_work_in_progress(name: &str) -> bool {
    let of_file = |file| name.strip_suffix(file)?.strip_suffix('.');
    is_id([DUMP, SUMMARY, JSON].into_iter().find_map(of_file).unwrap_or(name))
}

/// Removes what a killed writer left.
fn remove_if_stale(entry: &DirEntry) {
    let Ok(metadata) = entry.metadata() else { return };
    let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    match metadata.is_dir() {
        _ if age <= Some(STALE_AFTER) => {}
        true => remove(&entry.path()),
        false => _ = fs::remove_file(entry.path()),
    }
}

/// A text from the start of `report.json`, read without parsing the threads that follow.
pub(crate) fn leading_field(report: &Path, name: &str) -> Option<String> {
    let path = report.join(JSON);
    fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file)?;
    let (file, mut start) = (File::open(path).ok()?, Vec::new());
    [1 << 10, 1 << 16].into_iter().find_map(|more| {
        (&file).take(more).read_to_end(&mut start).ok()?;
        let text = String::from_utf8_lossy(&start);
        let value = text.split_once(&format!("\"{name}\":"))?.1.trim_start().strip_prefix('"')?;
        Some(value.split_once('"')?.0.to_owned())
    })
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;
    use std::time::SystemTime;

    use super::*;

    fn id(number: usize) -> String {
        format!("20260101T000000.{number:06}Z-4711")
    }

    /// Writes a report of 10,000 bytes for each letter, which is its signature.
    fn crash_loop(dir: &Path, signatures: &str, max_reports: usize, max_size: u64) -> Vec<usize> {
        for (number, signature) in signatures.chars().enumerate() {
            write(dir, number, signature);
            prune(dir, &id(number), max_reports, max_size);
        }
        (0..signatures.len()).filter(|&number| dir.join(id(number)).exists()).collect()
    }

    fn write(dir: &Path, number: usize, signature: char) {
        let work = dir.join(format!(".{}", id(number)));
        fs::create_dir(&work).unwrap();
        let message = format!(r#"{:2000}\"signature\":\"{number}\""#, "");
        let json = format!(r#"{{"message":"{message}","signature":"{signature}"}}"#);
        fs::write(work.join(DUMP), vec![0; 10_000 - json.len()]).unwrap();
        fs::write(work.join(JSON), json).unwrap();
        fs::rename(work, dir.join(id(number))).unwrap();
    }

    #[test]
    fn the_bounds_hold_and_the_first_of_each_signature_goes_last() {
        let kept = |signatures, count, size| {
            crash_loop(harness::tempdir().unwrap().path(), signatures, count, size)
        };
        assert_eq!(kept("aabaaaaa", 4, u64::MAX), [0, 2, 6, 7]);
        assert_eq!(kept("aabaaaaa", 50, 39_999), [0, 2, 7]);
        assert_eq!(kept("abcdef", 3, u64::MAX), [3, 4, 5]);
        assert_eq!(kept("aaa", 50, 1), [2]);
    }

    #[test]
    fn a_crowd_is_thinned_a_little_at_a_time_and_keeps_each_first() {
        let dir = harness::tempdir().unwrap();
        let dir = dir.path();
        let signature = |number| if number == 200 { 'b' } else { 'a' };
        (0..400).for_each(|number| write(dir, number, signature(number)));
        let kept = || (0..400).filter(|&it| dir.join(id(it)).exists()).collect::<Vec<_>>();

        // No one call reads enough to see that the size is over.
        (0..8).for_each(|_| prune(dir, &id(399), 400, 3_980_000));
        assert_eq!(kept(), [0].into_iter().chain(3..400).collect::<Vec<_>>());
        (0..80).for_each(|_| prune(dir, &id(399), 3, u64::MAX));
        assert_eq!(kept(), [0, 200, 399]);
        assert_eq!(fs::read_dir(dir).unwrap().count(), 3, "the ledger has gone");
    }

    #[test]
    fn only_what_we_wrote_is_deleted() {
        let (dir, elsewhere) = (harness::tempdir().unwrap(), harness::tempdir().unwrap());
        let (dir, elsewhere) = (dir.path(), elsewhere.path());
        write(elsewhere, 0, 'a');
        let outside = elsewhere.join(id(0));
        symlink(&outside, dir.join(id(0))).unwrap();
        (1..5).for_each(|number| write(dir, number, 'a'));
        fs::write(dir.join(id(1)).join("notes.txt"), "mine").unwrap();
        symlink(outside.join(DUMP), dir.join(id(2)).join(SUMMARY)).unwrap();
        fs::rename(dir.join(id(3)), dir.join(id(3) + "-keep")).unwrap();

        prune(dir, &id(4), 1, u64::MAX);
        assert!(outside.join(DUMP).exists() && outside.join(JSON).exists());
        assert!(dir.join(id(1)).join("notes.txt").exists());
        assert!(dir.join(id(3) + "-keep").join(DUMP).exists());
        assert!(!dir.join(id(1)).join(DUMP).exists() && !dir.join(id(2)).join(DUMP).exists());
    }

    #[test]
    fn work_in_progress_goes_once_it_is_stale() {
        let dir = harness::tempdir().unwrap();
        let long_ago = SystemTime::now() - 2 * STALE_AFTER;
        let names = [format!(".{}", id(0)), format!(".{}", id(1)), ".cache".to_owned()];
        let paths = names.map(|name| dir.path().join(name));
        for (path, time) in paths.iter().zip([long_ago, SystemTime::now(), long_ago]) {
            fs::create_dir(path).unwrap();
            fs::write(path.join(DUMP), "MDMP").unwrap();
            File::open(path).unwrap().set_modified(time).unwrap();
        }
        let file = dir.path().join(format!(".{}.{JSON}", id(3)));
        File::create(&file).unwrap().set_modified(long_ago).unwrap();
        prune(dir.path(), &id(2), 50, u64::MAX);
        assert!(!file.exists());
        assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    }

    #[test]
    fn processes_that_prune_together_keep_the_first_and_the_latest() {
        let dir = harness::tempdir().unwrap();
        let dir = dir.path();
        (0..64).for_each(|number| write(dir, number, 'a'));
        std::thread::scope(|scope| {
            for number in 60..64 {
                scope.spawn(move || prune(dir, &id(number), 8, u64::MAX));
            }
        });
        let kept: Vec<_> = (0..64).filter(|&number| dir.join(id(number)).exists()).collect();
        assert!(kept.len() <= 8 && kept.starts_with(&[0]) && kept.ends_with(&[63]), "{kept:?}");
    }
}
