//! The facts in a minidump that Breakpad, Crashpad or minidump-writer wrote.

use std::collections::BTreeMap;

use minidump::{
    MinidumpAnnotation, MinidumpCrashpadInfo, MinidumpException, MinidumpLinuxProcStatus,
    MinidumpMacCrashInfo, MinidumpMiscInfo,
};

use super::exception::{self, Event};
use super::file::Dump;
use crate::report::{FORMAT, Kind, Module, ProcessFacts, Report, Thread};

/// The command line and environment stay in the dump: nobody has taken the secrets out of them.
pub(super) fn facts(dump: &Dump<'_>) -> Report {
    let exception = dump.file.get_stream::<MinidumpException>().ok();
    let blamed = exception.as_ref().map(|exception| u64::from(exception.thread_id));
    let crashed = dump.threads.iter().position(|thread| Some(thread.id) == blamed);
    let (version, build) = dump.system.os_parts();
    let os = format!("{} {version} {}", dump.system.os.long_name(), build.unwrap_or_default());
    let mut report = Report {
        format: FORMAT,
        message: "a minidump was asked for, and the process had not crashed".to_owned(),
        process: ProcessFacts {
            id: process_id(dump).unwrap_or(0),
            executable: dump.executable.clone(),
            ..ProcessFacts::default()
        },
        threads: threads(dump, crashed.unwrap_or(0)),
        annotations: annotations(dump),
        versions: [("os", os.trim()), ("cpu", dump.arch.name())]
            .map(|(k, v)| (k.into(), v.into()))
            .into(),
        ..Report::default()
    };
    if crashed.is_none() {
        report
            .missing
            .push("the thread to blame: the minidump names none, so the first is shown".into());
    }
    let blank = dump.threads.iter().filter(|thread| thread.registers.is_none()).count();
    if blank > 0 {
        report
            .missing
            .push(format!("the stacks of {blank} threads: the minidump lacks their registers"));
    }
    if let Some(exception) = exception {
        explain(&mut report, dump, &exception);
    }
    report
}

fn explain(report: &mut Report, dump: &Dump<'_>, exception: &MinidumpException<'_>) {
    let reason = exception.get_crash_reason(dump.system.os, dump.system.cpu).to_string();
    match exception::event(dump.os, &exception.raw.exception_record) {
        Event::Requested => return,
        Event::Other => (report.kind, report.message) = (Kind::Abort, reason),
        Event::Signal(kind, signal) => {
            (report.kind, report.message) = (kind, reason);
            report.signal = Some(signal);
        }
    }
    // Where `abort` and `assert` leave their text on macOS.
    let notes =
        dump.file.get_stream::<MinidumpMacCrashInfo>().map(|info| info.raw).unwrap_or_default();
    for text in notes.iter().filter_map(|note| note.message()) {
        report.message += &format!("\n{}", text.trim_end());
    }
}

fn threads(dump: &Dump<'_>, crashed: usize) -> Vec<Thread> {
    let threads = dump.threads.iter();
    let mut threads: Vec<_> = threads
        .map(|thread| Thread { id: thread.id, name: thread.name.clone(), ..Thread::default() })
        .collect();
    let registers = dump.threads[crashed].registers;
    let named = registers.iter().flat_map(|registers| registers.named());
    threads[crashed].registers =
        named.map(|(name, value)| (name.into(), crate::process::Address(value))).collect();
    threads[crashed].crashed = true;
    threads[..=crashed].rotate_right(1);
    threads
}

pub(super) fn modules(dump: &Dump<'_>) -> Vec<Module> {
    dump.modules.iter().map(Module::from).collect()
}

fn process_id(dump: &Dump<'_>) -> Option<u32> {
    let misc = dump.file.get_stream::<MinidumpMiscInfo>().ok();
    misc.and_then(|misc| misc.raw.process_id().copied()).or_else(|| {
        let status = dump.file.get_stream::<MinidumpLinuxProcStatus>().ok()?;
        let (_, id) = status.iter().find(|(key, _)| key.as_bytes() == b"Pid")?;
        id.to_string_lossy().parse().ok()
    })
}

fn annotations(dump: &Dump<'_>) -> BTreeMap<String, String> {
    let Ok(info) = dump.file.get_stream::<MinidumpCrashpadInfo>() else { return BTreeMap::new() };
    let mut all = info.simple_annotations;
    for module in info.module_list {
        all.extend(module.simple_annotations);
        all.extend(module.annotation_objects.into_iter().filter_map(|(key, value)| match value {
            MinidumpAnnotation::String(text) => Some((key, text)),
            _ => None,
        }));
    }
    all
}
