//! A report of a running process that never loaded lastgasp, taken from outside.

mod access;
mod pause;
mod transfer;

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use self::pause::{Seen, Task};
use super::busiest::busiest_thread;
use super::{Target, landmarks, launcher};
use crate::analysis::{Analyzer, Evidence, Request, Subject};
use crate::base::Settings;
use crate::base::text::{self, Text};
use crate::handler::cpu::ARCH;
use crate::handler::incident::{Incident, Plan, Root, Trigger};
use crate::hosts::HostOptions;
use crate::process::{Address, Isolation, Memory, Process, Registers};
use crate::report::{Kind, Missing, WrittenBy};
use crate::reporter::dump::Dump;
use crate::reporter::{Reporter, write};
use crate::symbols::Symbolizer;

/// A BEAM serves requests, so it is let go after this long, read or not. Letting go takes time too.
const LONGEST_BEAM_PAUSE: Duration = Duration::from_millis(7);

/// Stores a report of process `pid` below `root`, and returns its directory. The error says why not.
pub(crate) fn attach(
    pid: u32,
    root: Root,
    mut settings: Settings,
    (kind, reason): (Kind, &str),
) -> Result<PathBuf, String> {
    let (started, time) = (Instant::now(), settings.deadline);
    let (proc_dir, memory) = access::open(pid)?;
    let target = Target::outside(proc_dir, Box::new(MemoryOf(memory)));
    let symbols = Symbolizer::until(started + time / 2).also_below(target.other_root());
    let auxiliary = target.proc_file("auxv").unwrap_or_default();
    let landmarks = landmarks::find(&auxiliary, &target.modules, target.memory(), &symbols);
    // Without `environ`, a variable that was set after the start is a secret that we do not know.
    settings.scrub_stacks |= landmarks.environment.0 == 0;
    let mut roots = [Root { path: Text::EMPTY, per_user: false }; 6];
    roots[0] = root;
    let plan = Plan { settings, roots, launcher: launcher(), landmarks, workspace: 0 };
    // SAFETY: zeros are a valid incident, as in the handler's workspace.
    let mut incident: Incident = unsafe { std::mem::zeroed() };
    incident.begin(&plan, Trigger::Live, &Registers::at(ARCH, Address(0), Address(0)));
    (incident.kind, incident.message) = (kind, Text::of(reason.as_bytes()));
    (incident.pid, incident.announce) = (pid, false);
    incident.marked_thread = busiest_thread(&target).unwrap_or(0);
    let isolation = Isolation::catching_panics(started + time * 3 / 4);
    let reporter = Reporter { target: &target, plan: &plan, symbols: &symbols, started, isolation };
    let (evidence, dump) = capture(&reporter, &mut incident)?;
    let stored = write(&reporter, incident, evidence, dump, None, WrittenBy::Dump);
    stored.ok_or_else(|| format!("the report could not be written to {}", root.resolve()))
}

fn capture(reporter: &Reporter<'_>, incident: &mut Incident) -> Result<(Evidence, Dump), String> {
    let Reporter { target, plan, symbols, started, isolation } = *reporter;
    let Settings { deadline: time, keep_nif_arguments, .. } = plan.settings;
    let memory = Overlaid { copies: OnceCell::new(), live: target.memory() };
    let process = Process {
        os: Target::OS,
        arch: ARCH,
        modules: &target.modules,
        mappings: &target.mappings,
        memory: &memory,
        has_heap: true,
        command_line: &target.command_line(),
    };
    let analyzer = Analyzer::new(process, symbols, isolation);
    let tasks = || -> Vec<_> {
        target.tasks.iter().flat_map(|it| it.list()).filter_map(Task::new).collect()
    };
    let kind = incident.kind;
    let request = |crashed_thread, deadline| Request {
        crashed_thread,
        subject: Subject::Stuck,
        kind,
        stacks: Default::default(),
        deadline,
        aborted: None,
        options: HostOptions { keep_nif_arguments, logger_keys: None },
        related_processes: Vec::new(),
    };
    // A rehearsal on the sleeping threads loads tables and symbols while the process still runs.
    let sleeping: Vec<_> = tasks().iter().map(Task::as_it_sleeps).collect();
    let first = sleeping.first().ok_or(access::ENDED)?;
    analyzer.examine(&sleeping, request(first.id, Instant::now()));

    let is_beam = target.modules.iter().any(|module| module.name().starts_with("beam."));
    let longest = if is_beam { LONGEST_BEAM_PAUSE } else { time / 3 };
    let read = |Seen { threads, copies, missing }| {
        memory.copies.get_or_init(|| copies);
        target.forget_memory();
        let known = || threads.iter().filter_map(|thread| Some((thread.id, thread.registers?)));
        let marked = known().find(|(id, _)| *id == incident.marked_thread);
        let Some(marked) = marked.or_else(|| known().next()) else {
            return Err(missing.unwrap_or_else(|| access::ENDED.into()));
        };
        (incident.marked_thread, incident.registers) = marked;
        let mut evidence = analyzer.examine(&threads, request(marked.0, started + time / 3));
        crate::reporter::stuck::adopt(&mut evidence.facts, incident, target);
        let dump = Dump::capture(&process, &threads, &evidence.stacks, incident, plan, target);
        evidence.facts.missing.extend(missing.map(|text| Missing::OtherThreads { text }));
        Ok((evidence, dump))
    };
    let (captured, was_held) = pause::during(&tasks(), &target.mappings, longest, read);
    let (mut evidence, dump) = captured?;
    if !was_held {
        evidence.facts.lacks(format!(
            "a view of one instant: the process was let go after {} ms, before all was read, so \
             the frames of a thread that has moved on since may be wrong",
            longest.as_millis()
        ));
    }
    evidence.facts.missing.extend(target.missing.iter().cloned());
    Ok((evidence, dump))
}

/// A process's `/proc/PID/mem`.
struct MemoryOf(File);

impl Memory for MemoryOf {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        self.0.read_at(buffer, address.0).unwrap_or(0)
    }
}

/// The live memory, under copies of stacks and locks, which stay as they were in the pause.
struct Overlaid<'a> {
    copies: OnceCell<Vec<(Address, Vec<u8>)>>,
    live: &'a dyn Memory,
}

impl Memory for Overlaid<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let count = self.live.read_some(address, buffer);
        for (start, bytes) in self.copies.get().into_iter().flatten() {
            let first = address.max(*start);
            let to = buffer[..count].get_mut((first - address) as usize..).unwrap_or_default();
            text::copy(to, bytes.get((first - *start) as usize..).unwrap_or_default());
        }
        count
    }
}
