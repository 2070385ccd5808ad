//! A report on disk, read as an outside program would.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// One report directory.
#[derive(Debug)]
pub struct Report {
    /// Where it is.
    pub dir: PathBuf,
    /// `report.json`.
    pub json: Value,
    /// `summary.txt`.
    pub summary: String,
}

impl Report {
    /// Panics unless all three files are whole and exactly one thread is marked as crashed.
    pub fn open(dir: &Path) -> Self {
        let read = |name| {
            fs::read(dir.join(name))
                .unwrap_or_else(|error| panic!("{name} in {}: {error}", dir.display()))
        };
        assert!(read("crash.dmp").starts_with(b"MDMP"));
        let report = Self {
            dir: dir.to_owned(),
            json: serde_json::from_slice(&read("report.json")).expect("report.json is JSON"),
            summary: String::from_utf8(read("summary.txt")).expect("summary.txt is UTF-8"),
        };
        assert_eq!(report.threads().iter().filter(|thread| thread["crashed"] == true).count(), 1);
        report
    }

    /// Every report in `dir`, oldest first.
    pub fn all_in(dir: &Path) -> Vec<Self> {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let visible =
            entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let mut dirs: Vec<_> =
            visible.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
        dirs.sort();
        dirs.iter().map(|dir| Self::open(dir)).collect()
    }

    /// The path of `crash.dmp`.
    pub fn dump(&self) -> PathBuf {
        self.dir.join("crash.dmp")
    }

    /// The `kind` field.
    pub fn kind(&self) -> &str {
        self.json["kind"].as_str().expect("a kind")
    }

    /// The `message` field.
    pub fn message(&self) -> &str {
        self.json["message"].as_str().expect("a message")
    }

    /// The `missing` field, one entry a line.
    pub fn missing(&self) -> String {
        let entries = self.json["missing"].as_array().expect("a missing list");
        entries.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n")
    }

    /// Every thread.
    pub fn threads(&self) -> &[Value] {
        self.json["threads"].as_array().expect("threads")
    }

    /// How many threads there are, beside lastgasp's own.
    pub fn host_threads(&self) -> usize {
        self.threads()
            .iter()
            .filter(|thread| !thread["name"].as_str().is_some_and(|it| it.starts_with("lastgasp-")))
            .count()
    }

    /// The crashed thread.
    pub fn crashed(&self) -> &Value {
        self.threads().iter().find(|thread| thread["crashed"] == true).expect("a crashed thread")
    }

    /// The crashed thread's frames.
    pub fn frames(&self) -> &[Value] {
        self.crashed()["frames"].as_array().expect("frames")
    }

    /// The names of the crashed thread's frames; an unknown one is empty.
    pub fn functions(&self) -> Vec<&str> {
        self.frames().iter().map(|frame| frame["function"].as_str().unwrap_or_default()).collect()
    }

    /// The bytes in the heap profile whose stacks have a function that contains `name`.
    pub fn held_by(&self, name: &str) -> u64 {
        let names = |frame: &Value| frame["function"].as_str().is_some_and(|it| it.contains(name));
        let stacks = self.json["memory"]["heap"].as_array().expect("a heap profile").iter();
        let named =
            stacks.filter(|stack| stack["frames"].as_array().expect("frames").iter().any(names));
        named.filter_map(|stack| stack["bytes"].as_u64()).sum()
    }

    /// The crashed thread's first frame whose function contains `name`.
    #[track_caller]
    pub fn frame(&self, name: &str) -> &Value {
        match self.functions().iter().position(|function| function.contains(name)) {
            Some(index) => &self.frames()[index],
            None => panic!("no frame of {name}:\n{}", self.summary),
        }
    }

    /// Panics unless the crashed thread has frames containing these names, in this order.
    #[track_caller]
    pub fn assert_calls(&self, names: &[&str]) {
        let mut functions = self.functions().into_iter();
        for name in names {
            assert!(
                functions.any(|function| function.contains(name)),
                "no {name} of {names:?} in:\n{}",
                self.summary
            );
        }
    }
}
