//! A report, with what both services want to know of it.

use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use uuid::Uuid;

use super::name_of;
use crate::cli::fate::{self, State};
use crate::cli::{Result, load};
use crate::report::summary::{self, NO_MARKS, Options};
use crate::report::{Kind, Report, Thread};

pub(super) struct Crash {
    pub path: PathBuf,
    pub report: Report,
    /// The same on every try, so that a server can drop a repeat after a timeout.
    pub id: Uuid,
    pub state: State,
    pub time: SystemTime,
    /// The summary's first paragraph.
    pub head: String,
    /// The summary's stacks of the cause.
    pub stacks: String,
}

impl Crash {
    pub fn read(path: &Path) -> Result<Self> {
        let mut report =
            if path.is_dir() { load::as_stored(path)? } else { load::open(path, &[])?.report };
        // A raw record's signature depends on the symbols at hand.
        let when = report.time.as_ref().unwrap_or(&report.signature);
        let identity =
            format!("{} {when} {} {}", name_of(path), report.process.id, report.kind.name());
        let time = report.time.as_deref().and_then(parse_time).unwrap_or_else(|| {
            report.lacks("the time: the report has none, so this is when it was sent");
            SystemTime::now()
        });
        let sections = summary::page(&report, Options::default()).sections;
        let stacks =
            sections.iter().filter(|section| ["Stack", "Related"].contains(&section.topic));
        Ok(Self {
            path: path.to_owned(),
            id: Uuid::new_v5(&Uuid::NAMESPACE_OID, identity.as_bytes()),
            state: fate::of(&report),
            time,
            head: sections.first().map(|head| head.text(NO_MARKS)).unwrap_or_default(),
            stacks: stacks.map(|section| section.text(NO_MARKS)).collect::<Vec<_>>().join("\n"),
            report,
        })
    }

    /// It tells of a death that has not come, and may yet be withdrawn or rewritten.
    pub fn is_provisional(&self) -> bool {
        #[cfg(backend)]
        if !matches!(self.report.kind, Kind::Snapshot | Kind::Hang) {
            let process = &self.report.process;
            let instance = process.instance.clone();
            let origin = crate::report::Origin { id: process.id, instance, ..Default::default() };
            let name = name_of(&self.path);
            return crate::report::store::is_id(&name)
                && crate::setup::may_still_run(&origin, &name);
        }
        false
    }

    /// Whether the process is known to have died of it.
    pub fn is_fatal(&self) -> bool {
        matches!(self.state, State::Crashed | State::Killed)
    }

    pub fn severity(&self) -> Severity {
        match (self.report.kind, self.state) {
            _ if self.is_fatal() => Severity::Fatal,
            (Kind::MemoryPressure, State::ProbablyKilled | State::Unknown) => Severity::Error,
            (Kind::Snapshot, _) => Severity::Info,
            _ => Severity::Warning,
        }
    }

    pub fn blamed_thread(&self) -> Option<&Thread> {
        self.report.crashed_thread().filter(|_| !self.report.memory.thread_in_doubt)
    }

    pub fn program(&self) -> Option<&str> {
        self.report.process.executable.as_deref()?.rsplit('/').next()
    }

    /// What a team would search by.
    pub fn labels(&self) -> [(&'static str, String); 4] {
        let state = match self.state {
            State::Crashed => "crashed",
            State::Running => "running",
            State::Killed => "killed",
            State::ProbablyKilled => "probably_killed",
            State::Ended => "ended",
            State::Unknown => "unknown",
        };
        [
            ("lastgasp.kind", self.report.kind.name().to_owned()),
            ("lastgasp.signature", self.report.signature.clone()),
            ("lastgasp.report", name_of(&self.path)),
            ("lastgasp.state", state.to_owned()),
        ]
    }
}

pub(super) enum Severity {
    Fatal,
    Error,
    Warning,
    Info,
}

pub(super) fn parse_time(text: &str) -> Option<SystemTime> {
    let time = OffsetDateTime::parse(text, &Rfc3339).ok()?;
    Some(SystemTime::from(time)).filter(|time| *time >= UNIX_EPOCH)
}
