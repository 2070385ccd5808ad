//! The facts in a minidump that Breakpad, Crashpad or minidump-writer wrote.

use std::collections::BTreeMap;

use minidump::format::MINIDUMP_STREAM_TYPE;
use minidump::{
    MinidumpAnnotation, MinidumpCrashpadInfo, MinidumpException, MinidumpLinuxProcStatus,
    MinidumpMacCrashInfo, MinidumpMiscInfo,
};

use super::exception::{self, Event};
use super::file::Dump;
use super::memory::Mapped;
use crate::analysis::{instruction, list_threads};
use crate::base::report::FORMAT;
use crate::base::time::Utc;
use crate::handler::cause::{Cause, SEGV_ACCERR, SIGSEGV};
use crate::process::{self, Os, Registers};
use crate::report::{Kind, ProcessFacts, Report, Signal};

/// The command line and environment stay in the dump: nobody has taken the secrets out of them.
pub(super) fn facts(dump: &Dump<'_>) -> Report {
    let exception = dump.file.get_stream::<MinidumpException>().ok();
    let blamed = exception.as_ref().map(|exception| u64::from(exception.thread_id));
    let crashed = dump.threads.iter().position(|thread| Some(thread.id) == blamed);
    let (version, build) = dump.system.os_parts();
    let os = format!("{} {version} {}", dump.system.os.long_name(), build.unwrap_or_default());
    let seconds = u64::from(dump.file.header.time_date_stamp);
    let mut report = Report {
        format: FORMAT,
        message: "a minidump was asked for, and the process had not crashed".to_owned(),
        time: (seconds > 0).then(|| Utc(seconds * 1_000_000).to_string()),
        process: ProcessFacts {
            id: process_id(dump).unwrap_or(0),
            executable: dump.executable.clone(),
            ..ProcessFacts::default()
        },
        threads: list_threads(&dump.threads, dump.threads[crashed.unwrap_or(0)].id),
        annotations: annotations(dump),
        versions: [("os".into(), os.trim().into()), ("cpu".into(), dump.arch.name().into())].into(),
        ..Report::default()
    };
    if crashed.is_none() {
        report.lacks("the thread to blame: the minidump names none, so the first is shown");
    }
    let blank = dump.threads.iter().filter(|thread| thread.registers.is_none()).count();
    if blank > 0 {
        report.lacks(format!("the stacks of {blank} threads: the minidump lacks their registers"));
    }
    if let Some(exception) = exception {
        explain(&mut report, dump, &exception);
    }
    report
}

fn explain(report: &mut Report, dump: &Dump<'_>, exception: &MinidumpException<'_>) {
    let reason = exception.get_crash_reason(dump.system.os, dump.system.cpu).to_string();
    let record = &exception.raw.exception_record;
    match exception::event(dump.os, record) {
        Event::Requested => return,
        Event::Other => {
            (report.kind, report.message) = (Kind::Abort, format!("the exception {reason}"))
        }
        Event::Fault(mut fault) => {
            if fault.signal == SIGSEGV && fault.is_synchronous() && record.exception_flags == 0 {
                report.lacks(
                    "the signal's code, which says if its address is real: the minidump has none",
                );
                if process::mapping_at(&dump.mappings, fault.address).is_some() {
                    fault.code = SEGV_ACCERR;
                }
            }
            let blamed = dump.threads.iter().find(|thread| thread.id == report.threads[0].id);
            let registers = blamed.and_then(|thread| thread.registers);
            let registers = registers.unwrap_or(Registers { arch: dump.arch, values: [0; 34] });
            let cause = Cause::of(&fault, &registers, &Mapped(&dump.memory, &dump.mappings));
            report.kind = cause.kind();
            report.message = match (dump.os, fault.is_synchronous()) {
                (Os::Linux, true) => cause.to_string(),
                (Os::MacOs, true) => format!("{cause} ({reason})"),
                // The dump does not say who sent it.
                (_, false) => format!("the process got {}", fault.signal_name()),
            };
            report.signal = Some(Signal {
                name: fault.signal_name().to_owned(),
                number: fault.signal,
                code: record.exception_flags as i32,
                address: fault.known_address(),
            });
            let cpu_info = || {
                let text = dump.stream(MINIDUMP_STREAM_TYPE::LinuxCpuInfo as u32)?;
                Some(String::from_utf8_lossy(text).into_owned())
            };
            instruction::explain(report, &dump.memory, &dump.mappings, &registers, cpu_info);
        }
    }
    // Where `abort` and `assert` leave their text on macOS.
    let notes =
        dump.file.get_stream::<MinidumpMacCrashInfo>().map(|info| info.raw).unwrap_or_default();
    for text in notes.iter().filter_map(|note| note.message()) {
        report.message += &format!("\n{}", text.trim_end());
    }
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
    let listed = info.module_list.iter().flat_map(|module| &module.list_annotations);
    // They have no keys.
    all.extend((1..).zip(listed).map(|(number, text)| (format!("note {number}"), text.clone())));
    for module in info.module_list {
        all.extend(module.simple_annotations);
        all.extend(module.annotation_objects.into_iter().filter_map(|(key, value)| match value {
            MinidumpAnnotation::String(text) => Some((key, text)),
            _ => None,
        }));
    }
    all
}
