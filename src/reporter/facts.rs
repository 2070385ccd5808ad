//! Everything in a report but its frames.

use std::fs::File;
use std::io::{BufRead, BufReader};

use super::Target;
use crate::analysis::instruction;
use crate::base::Settings;
use crate::base::report::FORMAT;
use crate::base::text::Text;
use crate::base::time::Utc;
use crate::handler::cause::{Delivered, Fault};
use crate::handler::incident::{Incident, Landmarks, Plan};
use crate::handler::notes::{LOGGER_KEYS, NotesAt};
use crate::handler::privacy;
use crate::process::{self, Memory, Module};
use crate::report::{self, Breadcrumb, ProcessFacts, Report, Signal, WrittenBy};

const LONGEST_VARIABLE: usize = 32 << 10;

/// The annotations and breadcrumbs of every copy of lastgasp.
pub(super) fn add_notes(report: &mut Report, memory: &dyn Memory, plan: &Plan) {
    let mut breadcrumbs = Vec::new();
    for copy in NotesAt::all(memory, plan.landmarks.notes) {
        for note in copy.annotations().filter(|note| note.key() != LOGGER_KEYS.as_bytes()) {
            // Two libraries may well both set "version".
            let key = text(note.key());
            let mut keys =
                std::iter::once(key.clone()).chain((2..).map(|nth| format!("{key} ({nth})")));
            let value = text(note.text());
            let key =
                keys.find(|key| report.annotations.get(key).is_none_or(|other| *other == value));
            report.annotations.insert(key.unwrap_or_default(), value);
        }
        for note in copy.breadcrumbs() {
            let order = (note.stamp, note.serial, copy.address);
            if let Err(place) = breadcrumbs.binary_search_by_key(&order, |&(order, _)| order) {
                breadcrumbs.insert(place, (order, text(note.text())));
            }
        }
        if copy.dropped_annotations() {
            report.lacks("some annotations: only the first 64 keys are kept");
        }
    }
    let in_order = breadcrumbs
        .into_iter()
        .map(|((stamp, ..), message)| Breadcrumb { time: Utc(stamp).to_string(), message });
    report.breadcrumbs = in_order.collect();
}

/// The keys of `LASTGASP_LOGGER_METADATA`, from every copy.
pub(super) fn logger_keys(memory: &dyn Memory, plan: &Plan) -> Option<Text<1024>> {
    let notes = NotesAt::all(memory, plan.landmarks.notes).flat_map(NotesAt::annotations);
    let mut keys = None;
    for note in notes.filter(|note| note.key() == LOGGER_KEYS.as_bytes()) {
        let keys = keys.get_or_insert(Text::EMPTY);
        keys.push(note.text());
        keys.push(b",");
    }
    keys
}

/// Adds the facts that can be read while the process runs.
pub(super) fn add(
    report: &mut Report,
    target: &Target,
    incident: &Incident,
    plan: &Plan,
    written_by: WrittenBy,
) {
    let fault = incident.fault;
    report.format = FORMAT;
    report.kind = incident.kind;
    report.message = incident.message.to_string();
    report.time = Some(incident.time.to_string());
    report.written_by = written_by;
    report.signal = (fault.signal != 0).then(|| signal(&fault));
    let (memory, arguments) = (target.memory(), target.command_line());
    report.process = ProcessFacts {
        id: incident.pid,
        instance: target.instance(),
        ..of_process(memory, &target.modules, &arguments, &plan.landmarks, &plan.settings)
    };
    report.modules = target.modules.iter().map(report::Module::from).collect();
    let build = [
        ("lastgasp", env!("CARGO_PKG_VERSION")),
        ("rustc", env!("LASTGASP_RUSTC")),
        ("target", env!("LASTGASP_TARGET")),
    ];
    report.versions.extend(build.map(|(name, version)| (name.to_owned(), version.to_owned())));
    report.versions.extend(target.os_version().map(|version| ("os".to_owned(), version)));
}

/// Comes after [`add`], whose message it adds to.
pub(super) fn add_instruction(report: &mut Report, target: &Target, incident: &Incident) {
    // One CPU's entry is enough, and the kernel is slow to describe hundreds.
    let cpu_info = || {
        let lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
        Some(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n"))
    };
    instruction::explain(report, target.memory(), &target.mappings, &incident.registers, cpu_info);
}

pub(crate) fn signal(fault: &Fault) -> Signal {
    let Delivered { name, number, code } = fault.as_delivered();
    Signal { name: name.into(), number, code, address: fault.known_address() }
}

/// The program, and as much of its arguments and environment as the settings keep.
pub(crate) fn of_process(
    memory: &dyn Memory,
    modules: &[Module],
    command_line: &[String],
    landmarks: &Landmarks,
    settings: &Settings,
) -> ProcessFacts {
    let mut buffer = vec![0; LONGEST_VARIABLE];
    let environment = privacy::variables(memory, landmarks).filter_map(|string| {
        let len = memory.read_string(string, &mut buffer);
        let (name, value) = privacy::split_variable(&buffer[..len])?;
        (settings.keep_environment || privacy::is_allowed(name)).then(|| (text(name), text(value)))
    });
    // No list of secret options could be complete, so no argument is kept.
    let kept = if settings.keep_command_line { usize::MAX } else { 0 };
    let executable = process::module_at(modules, landmarks.executable);
    let mut facts = ProcessFacts {
        executable: executable.map(|module| module.path.display().to_string()),
        command_line: command_line.iter().take(kept).cloned().collect(),
        ..ProcessFacts::default()
    };
    facts.environment.extend(environment);
    facts
}

#[inline(never)]
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
