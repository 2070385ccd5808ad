//! Small reports for unit tests.

use super::{Frame, Kind, Language, ProcessFacts, Report, Thread, WrittenBy};
use crate::base::report::FORMAT;
use crate::process::Address;

pub fn native(function: &str, module: &str) -> Frame {
    Frame { function: Some(function.into()), module: Some(module.into()), ..Frame::default() }
}

pub fn unnamed(module: &str, offset: u64) -> Frame {
    Frame { module: Some(module.into()), offset: Some(Address(offset)), ..Frame::default() }
}

pub fn erlang(function: &str, line: u32) -> Frame {
    let frame = Frame { function: Some(function.into()), ..Frame::default() };
    at(Frame { language: Language::Erlang, ..frame }, "lib/index.ex", line)
}

pub fn at(frame: Frame, file: &str, line: u32) -> Frame {
    Frame { file: Some(file.into()), line: Some(line), ..frame }
}

/// A finished report with one thread.
pub fn crash(kind: Kind, message: &str, frames: Vec<Frame>) -> Report {
    let name = Some("erts_sched_1".into());
    let executable = Some("/usr/lib/erlang/bin/beam.smp".into());
    let mut report = Report {
        format: FORMAT,
        kind,
        message: message.into(),
        time: Some("2026-03-04T05:06:07.123456Z".into()),
        written_by: WrittenBy::Exec,
        process: ProcessFacts { id: 4700, executable, ..ProcessFacts::default() },
        threads: vec![Thread { id: 4711, name, crashed: true, frames, ..Thread::default() }],
        ..Report::default()
    };
    super::finish(&mut report);
    report
}
