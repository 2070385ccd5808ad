//! What a later run learns of a report on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::KillCounter;
use super::store::{JSON, SUMMARY};
use crate::base::text::Plain;

/// The annotation that tells apart programs of one file name, as all Erlang nodes are.
pub(crate) const PROJECT: &str = "otp_project";

const LARGEST_JSON: u64 = 64 << 20;
const LONGEST_HEAD: u64 = 16 << 10;

/// A report on disk, from [`reports`](crate::reports) or [`unseen_reports`](crate::unseen_reports).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredReport {
    /// The directory with `summary.txt`, `report.json` and `crash.dmp`.
    pub path: PathBuf,
    /// As in `report.json`, such as `segfault`. Later versions add kinds.
    pub kind: String,
    /// The cause in plain words.
    pub message: String,
    /// The same for the same bug.
    pub signature: String,
    /// UTC, in RFC 3339 form.
    pub time: String,
    /// The first paragraph of the summary, fit for a log.
    pub head: String,
    /// Whether the process died of it. It did not of a snapshot or a hang, nor if it still runs.
    pub crashed: bool,
    /// On a program's newest crash, if it has crashed three times or more in the last 15 minutes:
    /// how many times.
    pub crash_loop: Option<usize>,
}

/// The process that a report is of.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Origin {
    pub id: u32,
    pub executable: Option<PathBuf>,
    pub instance: Option<String>,
    pub environment: BTreeMap<String, String>,
    #[serde(skip)]
    pub project: Option<String>,
    #[serde(skip)]
    pub kill_counters: Vec<KillCounter>,
}

/// Less strict than the model, so that the reports of later versions are read too.
#[derive(Deserialize)]
struct Fields {
    kind: String,
    message: String,
    signature: String,
    time: Option<String>,
    #[serde(default)]
    process: Origin,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(default)]
    memory: MemoryFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MemoryFields {
    kill_counters: Vec<KillCounter>,
}

impl StoredReport {
    /// `None` if it is damaged or gone. Here `crashed` goes by the kind alone.
    pub(crate) fn read(path: PathBuf) -> Option<(Self, Origin)> {
        let Fields { kind, message, signature, time, mut process, mut annotations, memory } =
            serde_json::from_slice(&start_of(&path.join(JSON), LARGEST_JSON)?).ok()?;
        process.project =
            annotations.remove(PROJECT).or(process.environment.remove("RELEASE_NAME"));
        process.kill_counters = memory.kill_counters;
        let summary = start_of(&path.join(SUMMARY), LONGEST_HEAD).filter(|text| !text.is_empty());
        let lines = summary.as_deref().unwrap_or(message.as_bytes()).split(|&byte| byte == b'\n');
        let head = lines.take_while(|line| !line.is_empty()).map(|line| Plain(line).to_string());
        let head = head.collect::<Vec<_>>().join("\n");
        let (time, crashed) = (time.unwrap_or_default(), !matches!(&*kind, "snapshot" | "hang"));
        let report = Self { path, kind, message, signature, time, head, crashed, crash_loop: None };
        Some((report, process))
    }
}

/// Reads only a regular file, since a pipe would block.
pub(super) fn start_of(path: &Path, most: u64) -> Option<Vec<u8>> {
    fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file)?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(most).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
