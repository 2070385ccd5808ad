//! The reporter: takes threads and memory out of the stopped process, and writes the report's files.

mod cause;
mod checks;
mod dump;
pub(crate) mod facts;
mod heap;
mod kills;
mod private_heap;
pub(crate) mod redact;
mod stacks;
mod steps;
pub(crate) mod stuck;
#[cfg_attr(backend = "linux", path = "linux/mod.rs")]
#[cfg_attr(backend = "macos", path = "macos/mod.rs")]
mod system;
mod system_streams;
mod terminal;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use self::dump::Dump;
pub(crate) use self::kills::kills_since;
use self::steps::isolate;
pub(crate) use self::system::*;
use crate::analysis::{Analyzer, Evidence, RUST_FAILURE, Request};
use crate::base::Settings;
use crate::base::report::{DUMP, JSON, SUMMARY};
use crate::base::text::Text;
use crate::handler::directory;
use crate::handler::incident::{Incident, Plan, Trigger};
use crate::handler::notes::NotesAt;
use crate::hosts::HostOptions;
use crate::process::{Isolation, Process, path_from};
use crate::report::{self, Kind, Missing, Report, WrittenBy, store};
use crate::symbols::{Detail, Symbolizer};

/// Writes the whole report. A process that is dying stays stopped until it is done.
fn run(target: &Target, incident: &Incident, plan: &Plan, written_by: WrittenBy) {
    let (started, time) = (Instant::now(), plan.settings.deadline);
    let is_dying = incident.trigger != Trigger::Live;
    // A process that is short of memory must not take more while we need some.
    let stop_at_once = is_dying || incident.pressure.is_some();
    let stopped = stop_at_once.then(|| target.stop(incident));
    // Lines get half of the time, which leaves the rest for writing them.
    let symbols = Symbolizer::until(started + time / 2);
    #[cfg(backend = "macos")]
    let symbols = symbols.or_else(Target::name_in_memory);
    let symbols = std::mem::ManuallyDrop::new(symbols);
    let guard = |budget, step: &mut dyn FnMut()| isolate(budget, step).unwrap_or_default();
    let isolation = Isolation { guard, deadline: started + time * 3 / 4 };
    let reporter = Reporter { target, plan, symbols: &symbols, started, isolation };
    let mut incident = *incident;
    let (evidence, dump, stopped) = reporter.capture(&mut incident, stopped);
    if stuck::has_ended(&incident, target.memory()) {
        return;
    }
    write(&reporter, incident, evidence, dump, stop_at_once.then_some(stopped), written_by);
}

/// Names the frames and stores the files. Returns their directory, unless none could be written.
fn write(
    reporter: &Reporter<'_>,
    incident: Incident,
    mut evidence: Evidence,
    mut dump: Dump,
    mut held: Option<Stopped>,
    written_by: WrittenBy,
) -> Option<PathBuf> {
    let Reporter { target, plan, symbols, started, isolation } = *reporter;
    let (time, is_dying) = (plan.settings.deadline, incident.trigger != Trigger::Live);
    let secrets = redact::collect_secrets(target.memory(), &plan.landmarks, &plan.settings);
    dump.redact(&secrets, target, &plan.settings);
    facts::add(&mut evidence.facts, target, &incident, plan, written_by);
    isolation.run(|| facts::add_instruction(&mut evidence.facts, target, &incident));
    #[cfg(backend = "linux")]
    pressure::add_facts(&mut evidence.facts.memory, target, &incident);
    #[cfg(backend = "linux")]
    memory::add_stack_limit(&mut evidence.facts, target.proc_dir.as_deref());
    #[cfg(backend = "linux")]
    holders::add(&mut evidence.facts, reporter, &incident);
    #[cfg(backend = "linux")]
    pressure::blame_outsider(&mut evidence.facts.memory, &incident);
    if cfg!(backend = "macos") && matches!(incident.kind, Kind::OutOfMemory | Kind::Snapshot) {
        evidence.facts.lacks("the process's size and limits: they are not read on macOS");
    }
    redact::evidence(&mut evidence, &secrets);
    let mut written = None;
    #[cfg(backend = "linux")]
    let anew = symbols.anew();
    #[cfg(backend = "linux")]
    let symbols = match shortcut::has_room(&incident, written_by) {
        true => {
            written = shortcut::with_lines(reporter, &evidence).map(|mut report| {
                redact::paths(&mut report, &secrets);
                let dir = publish(&mut report, &mut evidence, &dump, &incident, plan);
                (report, dir)
            });
            &anew
        }
        false => symbols,
    };
    // Names first: they are quick at any size, and they stand if the lines never come.
    let details: &[_] = if written.is_some() { &[] } else { &[Detail::Names, Detail::Lines] };
    for &detail in details {
        // Lookups stop by themselves at half time, so this only ends one that is stuck.
        let isolation = Isolation { deadline: started + time * 5 / 4, ..isolation };
        evidence.look_up(&target.modules, symbols, detail, isolation);
        let name = |it: &Evidence| isolation.run(|| it.report(&target.modules, symbols, detail));
        let named = name(&evidence).or_else(|| {
            let mut native = written.is_none().then(|| evidence.clone())?;
            native.findings = Default::default();
            native.facts.lacks("Erlang or Lean frames: adding them failed");
            name(&native)
        });
        let mut report = match (named, written.take()) {
            (Some(report), _) => report,
            (None, Some((report, _))) => report,
            (None, None) => continue,
        };
        redact::paths(&mut report, &secrets);
        if detail == Detail::Names {
            report.missing.push(Missing::Lines);
        }
        let dir = publish(&mut report, &mut evidence, &dump, &incident, plan);
        written = Some((report, dir));
        held.take_if(|_| !is_dying);
    }
    let Some((report, dir)) = written else { panic!("no frame could be named") };
    if incident.announce {
        terminal::announce(&report::summary::brief(&report, dir.as_deref()));
    }
    if let Some(root) = dir.as_deref().and_then(Path::parent) {
        let Settings { max_reports, max_total_size, .. } = plan.settings;
        store::prune(root, &incident.id().to_string(), max_reports, max_total_size);
    }
    // The process is about to end, which frees these much sooner.
    std::mem::forget((report, evidence, dump));
    dir
}

struct Reporter<'a> {
    target: &'a Target,
    plan: &'a Plan,
    symbols: &'a Symbolizer,
    started: Instant,
    isolation: Isolation,
}

impl Reporter<'_> {
    /// All that needs the process to hold still. What can be done before stopping it is.
    fn capture(
        &self,
        incident: &mut Incident,
        stopped: Option<Stopped>,
    ) -> (Evidence, Dump, Stopped) {
        let Self { target, plan, symbols, started, isolation } = *self;
        let Settings { deadline: time, keep_nif_arguments, .. } = plan.settings;
        let memory = target.memory();
        let process = Process {
            os: Target::OS,
            arch: incident.registers.arch,
            modules: &target.modules,
            mappings: &target.mappings,
            memory,
            has_heap: true,
            command_line: &target.command_line(),
        };
        let analyzer = Analyzer::new(process, symbols, isolation);
        // This thread may use a quarter of the time, and the others what is left of a third.
        let walk = |registers: &_| analyzer.walk(&[Some(*registers)], started + time / 4).remove(0);
        // This thread is waiting for us, and its walk loads the tables that the others need too.
        let own_stack = cause::find_first_fault(incident, target, plan, walk);

        let mut stopped = stopped.unwrap_or_else(|| target.stop(incident));
        stopped.threads[0].registers = Some(incident.registers);
        if !stopped.threads.iter().any(|thread| thread.id == incident.marked_thread) {
            incident.marked_thread = incident.thread;
        }
        let has_aborted = incident.kind == Kind::Abort && incident.fault.raised;
        let request = Request {
            crashed_thread: incident.marked_thread,
            subject: stuck::subject(incident, memory),
            kind: incident.kind,
            stacks: vec![Some(own_stack)],
            deadline: started + time / 3,
            aborted: has_aborted.then_some(plan.landmarks.allocation_error),
            options: HostOptions {
                keep_nif_arguments,
                logger_keys: facts::logger_keys(memory, plan),
            },
            related_processes: checks::erlang_processes(incident),
        };
        let mut evidence = analyzer.examine(&stopped.threads, request);
        stuck::adopt(&mut evidence.facts, incident, target);
        let Evidence { facts, stacks, .. } = &mut evidence;
        if !facts.message.is_empty() {
            (incident.kind, incident.message) = (facts.kind, Text::of(facts.message.as_bytes()));
        }
        let dump = Dump::capture(&process, &stopped.threads, stacks, incident, plan, target);
        if let Some(own_stack) = stacks.get_mut(&stopped.threads[0].id) {
            cause::restore_unwound_frames(own_stack, incident, memory);
        }

        facts
            .missing
            .extend(stopped.missing.iter().cloned().map(|text| Missing::OtherThreads { text }));
        facts.missing.extend(target.missing.iter().cloned());
        checks::add(facts, incident, plan);
        facts::add_notes(facts, memory, plan);
        let copies = NotesAt::all(memory, plan.landmarks.notes);
        let size_on_stack = facts.memory.failed_allocation.take();
        let rust: Vec<_> = copies.filter_map(NotesAt::heap_profile).collect();
        let owner = NotesAt::all(memory, plan.landmarks.notes).next();
        let guests = owner.map(NotesAt::guest_profiles).unwrap_or_default();
        heap::read(memory, &target.modules, &rust, guests, facts);
        // A program may get over a failed allocation, and die of something else.
        facts.memory.failed_allocation.take_if(|_| facts.message != RUST_FAILURE);
        facts.memory.failed_allocation = facts.memory.failed_allocation.or(size_on_stack);
        (evidence, dump, stopped)
    }
}

/// Returns the report's directory, unless none could be written.
fn publish(
    report: &mut Report,
    evidence: &mut Evidence,
    dump: &Dump,
    incident: &Incident,
    plan: &Plan,
) -> Option<PathBuf> {
    loop {
        let json = report::json(report);
        let cap = plan.settings.max_dump_size;
        let (minidump, left_out) = dump.encode(evidence, report, &json, cap);
        let summary = report::summary(report);
        let files = [(DUMP, &*minidump), (SUMMARY, summary.as_bytes()), (JSON, json.as_slice())];
        let (dir, passed_over) = directory::publish(plan, incident, &files).ok()?;
        let passed_over = passed_over.map(|errno| {
            let (root, error) = (plan.roots[0].resolve(), io::Error::from_raw_os_error(errno));
            format!("the usual directory, {root}: it could not be written ({error})")
        });
        // Writing is what shows these, so a report that they are news to is written again.
        let news: Vec<_> = left_out
            .into_iter()
            .chain(passed_over)
            .map(Missing::from)
            .filter(|gap| !report.missing.contains(gap))
            .collect();
        if news.is_empty() {
            return Some(path_from(dir.as_bytes()));
        }
        evidence.facts.missing.extend(news.iter().cloned());
        report.missing.extend(news);
    }
}
