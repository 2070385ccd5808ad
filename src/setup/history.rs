//! The reports that are already on disk, and which of them are news.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::error::Error;
use crate::base::Address;
use crate::base::time::Utc;
use crate::handler::guard::OwnMemory;
use crate::handler::notes::{NOTES, NotesAt};
use crate::report::store::is_id;
use crate::report::{Origin, PROJECT, StoredReport, seen};
use crate::reporter::{kills_since, process_instance};

/// Kubernetes waits up to five minutes before a restart, so its slowest loop still counts.
const LOOP_TIME: Duration = Duration::from_secs(15 * 60);
const LOOP_CRASHES: usize = 3;
/// How long the full report is given to replace a raw record.
const WRITING_TIME: Duration = Duration::from_secs(60);

const PRESSURE: &str = "memory_pressure";

/// A directory that this process's reports go to.
pub(super) struct Folder {
    pub path: PathBuf,
    /// It is a default one, where all the user's programs leave their reports.
    pub is_shared: bool,
}

pub(super) static FOLDERS: OnceCell<Vec<Folder>> = OnceCell::new();

#[derive(PartialEq)]
struct Program {
    /// Without the directory, which changes with each deploy.
    name: Option<PathBuf>,
    project: Option<String>,
}

struct Entry<'a> {
    dir: &'a Path,
    id: String,
    program: Program,
    report: StoredReport,
    /// It tells of a death that has not come, and may yet be withdrawn or rewritten.
    is_provisional: bool,
}

pub(crate) fn reports() -> Result<Vec<StoredReport>, Error> {
    let entries = entries(FOLDERS.get().ok_or(Error::NotInstalled)?, |_, _| true)?;
    Ok(entries.into_iter().rev().map(|entry| entry.report).collect())
}

pub(crate) fn unseen_reports() -> Result<Vec<StoredReport>, Error> {
    unseen_in(FOLDERS.get().ok_or(Error::NotInstalled)?)
}

fn unseen_in(folders: &[Folder]) -> Result<Vec<StoredReport>, Error> {
    let is_wanted = |dir: &Path, id: &str| is_younger(id, LOOP_TIME) || !seen::is_marked(dir, id);
    let mut entries = entries(folders, is_wanted)?;
    entries.retain(|Entry { dir, id, report, is_provisional, .. }| {
        !is_provisional && seen::claim(dir, id, report.kind == PRESSURE)
    });
    folders.iter().for_each(|folder| seen::sweep(&folder.path));
    Ok(entries.into_iter().map(|entry| entry.report).collect())
}

/// Oldest first.
fn entries(
    folders: &[Folder],
    is_wanted: impl Fn(&Path, &str) -> bool,
) -> Result<Vec<Entry<'_>>, Error> {
    let own_program = Program::own();
    let mut entries = Vec::new();
    for Folder { path: dir, is_shared } in folders {
        let listing = match fs::read_dir(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            listing => listing.map_err(|source| Error::Directory { path: dir.clone(), source })?,
        };
        let names = listing.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let found = names.filter(|id| is_id(id) && is_wanted(dir, id));
        let found = found.filter_map(|id| Entry::read(dir, id, &own_program));
        entries.extend(found.filter(|entry| !is_shared || entry.program == own_program));
    }
    entries.sort_unstable_by(|a, b| a.id.cmp(&b.id));
    mark_loops(&mut entries);
    Ok(entries)
}

impl<'a> Entry<'a> {
    fn read(dir: &'a Path, id: String, own: &Program) -> Option<Self> {
        let (mut report, origin) = StoredReport::read(dir.join(&id))?;
        let is_provisional = report.crashed && may_still_run(&origin, &id);
        report.crashed &= !is_provisional;
        let kills = kills_since(origin.instance.as_deref(), &origin.kill_counters);
        report.crashed &= report.kind != PRESSURE || kills.is_none_or(|(_, has_risen)| has_risen);
        // A report that does not say whose it is must not go untold for that.
        let name = origin.executable.as_deref().map_or_else(|| own.name.clone(), file_name);
        let project = own.project.clone().map(|own| origin.project.unwrap_or(own));
        let program = Program { name, project };
        Some(Self { dir, id, program, report, is_provisional })
    }
}

impl Program {
    fn own() -> Self {
        let notes = NotesAt { memory: &OwnMemory, address: Address::of(&NOTES) };
        let note = notes.annotations().find(|note| note.key() == PROJECT.as_bytes());
        Self {
            name: std::env::current_exe().ok().as_deref().and_then(file_name),
            project: note.map(|note| String::from_utf8_lossy(note.text()).into_owned()),
        }
    }
}

fn file_name(executable: &Path) -> Option<PathBuf> {
    executable.file_name().map(Into::into)
}

pub(crate) fn may_still_run(origin: &Origin, id: &str) -> bool {
    match (process_instance(origin.id), &origin.instance) {
        (None, _) => false,
        (Some(now), Some(then)) => now == *then,
        // A raw record has no instance. In a container, each start has the same process id.
        (Some(_), None) => origin.id != std::process::id() && is_younger(id, WRITING_TIME),
    }
}

fn mark_loops(entries: &mut [Entry<'_>]) {
    let mut recent: Vec<_> = entries
        .iter_mut()
        .filter(|it| it.report.crashed && is_younger(&it.id, LOOP_TIME))
        .collect();
    while let Some(newest) = recent.pop() {
        let earlier = recent.len();
        recent.retain(|entry| entry.program != newest.program);
        let crashes = 1 + earlier - recent.len();
        newest.report.crash_loop = (crashes >= LOOP_CRASHES).then_some(crashes);
    }
}

/// Ids sort by time.
fn is_younger(id: &str, age: Duration) -> bool {
    let then = Utc(Utc::now().0.saturating_sub(age.as_micros() as u64));
    id.as_bytes() >= then.report_id(0).as_bytes()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::report::store::{self, JSON, SUMMARY};

    fn write(dir: &Path, minutes_ago: u64, kind: &str, process: &Value) -> String {
        let id = Utc(Utc::now().0 - minutes_ago * 60_000_000).report_id(1).to_string();
        let json = json!({ "kind": kind, "message": "m", "signature": "s", "process": process });
        fs::create_dir(dir.join(&id)).unwrap();
        fs::write(dir.join(&id).join(JSON), json.to_string()).unwrap();
        fs::write(dir.join(&id).join(SUMMARY), "Title\n  Cause \x1b\n\nStack").unwrap();
        id
    }

    fn ended(executable: impl AsRef<Path>) -> Value {
        json!({ "id": std::process::id(), "instance": "earlier", "executable": executable.as_ref() })
    }

    fn unseen(dir: &Path, is_shared: bool) -> Vec<StoredReport> {
        unseen_in(&[Folder { path: dir.to_owned(), is_shared }]).unwrap()
    }

    #[test]
    fn of_callers_that_ask_together_one_gets_each_report_and_pruning_leaves_no_mark() {
        let dir = harness::tempdir().unwrap();
        let dir = dir.path();
        let ids: Vec<_> = (0..40).map(|age| write(dir, age, "segfault", &ended("/a"))).collect();
        let told: Vec<_> = std::thread::scope(|scope| {
            let callers = [(); 4].map(|()| scope.spawn(|| unseen(dir, false)));
            callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
        });
        assert_eq!(told.len(), ids.len());
        assert!(ids.iter().all(|id| told.iter().any(|report| report.path.ends_with(id))));
        assert_eq!(told[0].head, "Title\n  Cause \\u{1b}");
        assert_eq!(unseen(dir, false), []);

        store::prune(dir, &ids[0], 1, u64::MAX);
        let mut left: Vec<_> = fs::read_dir(dir).unwrap().map(|it| it.unwrap().path()).collect();
        left.sort();
        assert_eq!(left, [dir.join(format!(".{}.seen", ids[0])), dir.join(&ids[0])]);
    }

    #[test]
    fn a_death_that_has_not_come_is_no_news_and_a_snapshot_is_no_crash() {
        let (dir, pid) = (harness::tempdir().unwrap(), std::process::id());
        let running = json!({ "id": pid, "instance": process_instance(pid) });
        write(dir.path(), 5, "memory_pressure", &running);
        write(dir.path(), 4, "segfault", &running);
        write(dir.path(), 3, "snapshot", &running);
        write(dir.path(), 2, "memory_pressure", &ended("/a"));
        write(dir.path(), 0, "a_later_kind", &json!({ "id": pid }));
        let told = unseen(dir.path(), false);
        let told: Vec<_> = told.iter().map(|report| (&*report.kind, report.crashed)).collect();
        assert_eq!(told, [("snapshot", false), ("memory_pressure", true), ("a_later_kind", true)]);
    }

    #[test]
    fn a_crash_that_takes_the_place_of_a_warning_is_news_again() {
        let dir = harness::tempdir().unwrap();
        let json = dir.path().join(write(dir.path(), 30, PRESSURE, &ended("/a"))).join(JSON);
        assert_eq!([(); 2].map(|()| unseen(dir.path(), false).len()), [1, 0]);
        fs::write(&json, fs::read_to_string(&json).unwrap().replace(PRESSURE, "abort")).unwrap();
        assert_eq!([(); 2].map(|()| unseen(dir.path(), false).len()), [1, 0]);
    }

    #[test]
    fn a_loop_is_three_recent_crashes_of_one_program_seen_or_not() {
        let dir = harness::tempdir().unwrap();
        let loops_after = |minutes_ago, kind, executable| {
            write(dir.path(), minutes_ago, kind, &ended(executable));
            unseen(dir.path(), false).iter().map(|report| report.crash_loop).collect::<Vec<_>>()
        };
        assert_eq!(loops_after(20, "abort", "/v1/a"), [None]);
        assert_eq!(loops_after(9, "abort", "/v1/a"), [None]);
        assert_eq!(loops_after(8, "abort", "/v1/b"), [None]);
        assert_eq!(loops_after(7, "snapshot", "/v1/a"), [None]);
        assert_eq!(loops_after(6, "segfault", "/v1/a"), [None]);
        assert_eq!(loops_after(5, "abort", "/v2/a"), [Some(3)]);
    }

    #[test]
    fn in_a_default_directory_other_programs_keep_their_reports() {
        let dir = harness::tempdir().unwrap();
        write(dir.path(), 2, "abort", &ended("/bin/lean"));
        let own = write(dir.path(), 1, "abort", &ended(std::env::current_exe().unwrap()));
        let told = unseen(dir.path(), true);
        assert!(matches!(&told[..], [only] if only.path.ends_with(own)), "{told:?}");
        assert_eq!(unseen(dir.path(), false).len(), 1);
    }
}
