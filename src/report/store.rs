//! The directory of reports.
//!
//! Several processes may prune at once. Each picks the same reports to delete, and a file that is already
//! gone is no error, so they need no lock.

use std::fs::{self, DirEntry, File};
use std::io::Read;
use std::path::Path;
use std::time::Duration;

pub(crate) use crate::base::report::{DUMP, JSON, SUMMARY, is_id};

/// Twice the longest deadline, so nobody is still writing.
const STALE_AFTER: Duration = Duration::from_secs(2 * 3600);

#[cfg(feature = "cli")]
pub(crate) fn is_report(dir: &Path) -> bool {
    [JSON, DUMP].iter().any(|file| dir.join(file).exists())
}

/// The directories of the reports in `dir`, oldest first.
#[cfg(feature = "cli")]
pub(crate) fn reports(dir: &Path) -> std::io::Result<Vec<std::path::PathBuf>> {
    // A report that someone has renamed is still one, though pruning leaves it alone.
    let is_listed = |path: &std::path::PathBuf| {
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
pub(crate) fn prune(dir: &Path, newest: &str, max_reports: usize, max_total_size: u64) {
    let mut reports = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.strip_prefix('.').is_some_and(is_id) {
            remove_if_stale(&entry);
        } else if is_id(&name) && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let sizes =
                our_files(&entry.path()).filter_map(|file| Some(file.metadata().ok()?.len()));
            reports.extend(sizes.reduce(u64::saturating_add).map(|size| (name, size)));
        }
    }
    let mut count = reports.len();
    let mut total = reports.iter().fold(0, |total: u64, (_, size)| total.saturating_add(*size));
    let fits = |count, total| count <= max_reports && total <= max_total_size;
    if fits(count, total) {
        return;
    }

    reports.sort_unstable();
    // The latest stays too, or two processes that crash together could delete each other's.
    reports.pop();
    let (mut seen, mut repeats, mut firsts) = (Vec::new(), Vec::new(), Vec::new());
    for report in &reports {
        match leading_field(&dir.join(&report.0), "signature")
            .filter(|signature| !seen.contains(signature))
        {
            Some(signature) => {
                seen.push(signature);
                firsts.push(report);
            }
            None => repeats.push(report),
        }
    }
    for (id, size) in repeats.into_iter().chain(firsts).filter(|(id, _)| id != newest) {
        if fits(count, total) {
            break;
        }
        remove(&dir.join(id));
        count -= 1;
        total = total.saturating_sub(*size);
    }
    super::seen::sweep(dir);
}

/// The regular files that we wrote in a report's directory.
fn our_files(report: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(report).into_iter().flatten().flatten().filter(|entry| {
        [DUMP, SUMMARY, JSON].iter().any(|ours| entry.file_name() == *ours)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
    })
}

/// The directory stays if it holds anything that someone else put there.
fn remove(report: &Path) {
    for file in our_files(report) {
        fs::remove_file(file.path()).ok();
    }
    fs::remove_dir(report).ok();
}

/// Removes the hidden directory that a killed writer left.
fn remove_if_stale(entry: &DirEntry) {
    let Ok(metadata) = entry.metadata() else { return };
    let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    if metadata.is_dir() && age > Some(STALE_AFTER) {
        remove(&entry.path());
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
        prune(dir.path(), &id(2), 50, u64::MAX);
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
