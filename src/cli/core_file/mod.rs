//! A report from a core file of a process that never loaded lastgasp.

mod cause;
mod file;
mod gaps;
mod memory;
mod modules;
mod thread_ids;
mod unpack;

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use self::cause::Death;
use self::file::Core;
use self::memory::Restored;
use self::modules::Finder;
use super::locate::Packing;
use super::{Context, Failure, Progress, Result, input, warn};
use crate::analysis::{Analyzer, Request, instruction};
use crate::base::report::FORMAT;
use crate::hosts::HostOptions;
use crate::process::{Address, Isolation, Os, Process};
use crate::report::{Kind, Missing, Report};
use crate::reporter::{facts, landmarks, redact};
use crate::symbols::{Detail, Symbolizer};

/// Each walk is bounded; this bounds a core of very many threads.
const MOST_TIME: Duration = Duration::from_secs(60);

/// Also says on standard error what the report lacks for want of the right files.
pub(super) fn report(path: &Path, symbols: &Symbolizer) -> Result<Report> {
    let lookup = |name: &str| std::env::var_os(name);
    let settings =
        crate::setup::config::Config::new().resolve(&lookup).map_err(Failure::new)?.settings;
    let (core, damage) = open(path).about(path)?;
    let progress = Progress::start("Reading the core", None);
    let finder = Finder { core: &core, symbols, path };
    let modules = &finder.modules();
    let mappings = &memory::mappings(&core, modules);
    let memory = &Restored::new(&core, modules, mappings, symbols);
    let command_line = &memory::command_line(&core).unwrap_or_default();
    let (os, arch) = (Os::Linux, core.arch);
    let process = Process { os, arch, modules, mappings, memory, has_heap: true, command_line };
    let landmarks = landmarks::find(&core.notes.auxiliary, modules, memory, symbols);

    let deadline = Instant::now() + MOST_TIME;
    let analyzer = Analyzer::new(process, symbols, Isolation::catching_panics(deadline));
    let walk = |registers: &_| analyzer.walk(&[Some(*registers)], deadline).remove(0);
    let death = cause::death(&core, &process, (&landmarks, symbols), walk);
    let Death { kind, message, fault, subject, registers, stack } =
        death.ok_or("the core file has no registers").about(path)?;
    let mut threads = core.notes.threads.clone();
    threads[0].registers = Some(registers);
    if core.notes.is_by_gdb {
        thread_ids::renumber(&mut threads, &process, symbols);
    }
    threads[1..].sort_by_key(|thread| thread.id);
    threads.dedup_by_key(|thread| thread.id);
    let has_aborted = kind == Kind::Abort && fault.is_some_and(|fault| fault.raised);
    let request = Request {
        crashed_thread: threads[0].id,
        subject,
        kind,
        stacks: vec![Some(stack)],
        deadline,
        aborted: has_aborted.then_some(Address(0)),
        options: HostOptions { keep_nif_arguments: settings.keep_nif_arguments, logger_keys: None },
        related_processes: Vec::new(),
    };
    let mut evidence = analyzer.examine(&threads, request);

    let gaps = gaps::all(&finder, memory, modules, &evidence, damage);
    let gap_count = gaps.len();
    let found = &mut evidence.facts;
    found.missing.splice(..0, gaps.into_iter().map(Missing::from));
    found.lacks("the time and the threads' names: a core file has neither");
    if core.notes.signal_info.is_none() && kind != Kind::Snapshot {
        found.lacks(
            "the signal's details: this core has only its number, so any address is inferred",
        );
    }
    if found.message.is_empty() {
        (found.kind, found.message) = (kind, message);
    }
    (found.format, found.signal) = (FORMAT, fault.as_ref().map(facts::signal));
    found.process = facts::of_process(memory, modules, command_line, &landmarks, &settings);
    found.process.id = core.notes.pid;
    found.modules = modules.iter().map(Into::into).collect();
    found.versions.insert("cpu".into(), arch.name().into());
    instruction::explain(found, memory, mappings, &registers, || None);

    let secrets = redact::collect_secrets(memory, &landmarks, &settings);
    redact::evidence(&mut evidence, &secrets);
    let mut report = evidence.report(modules, symbols, Detail::Lines);
    redact::paths(&mut report, &secrets);
    drop(progress);
    report.missing.iter().take(gap_count).for_each(|gap| warn(format_args!("missing {gap}")));
    Ok(report)
}

fn open(path: &Path) -> Result<(Core, Option<String>), String> {
    let (file, mut start) = (input::open(path, u64::MAX).map_err(|it| it.to_string())?, [0; 8]);
    file.read_at(&mut start, 0).map_err(|it| it.to_string())?;
    let (file, damage) = match Packing::of(&start) {
        Some(packing) => unpack::unpack(file, packing)?,
        None => (file, None),
    };
    Ok((Core::read(file)?, damage))
}
