//! A report as a Sentry event.

use std::borrow::Cow;

use sentry_types::protocol::v7::{self as sentry, Addr, Event, Map, Value};
use sentry_types::{CodeId, DebugId, Uuid};

use super::crash::{Crash, Severity, parse_time};
use super::variable;
use crate::report::{
    Fact, Frame, Language, Module, Plain, Report, counted, fact_value, frame_name, frame_place,
    shortened,
};

const LARGEST_EVENT: usize = 1_000_000;
const LONGEST_TAG: usize = 200;

/// How much of a report goes in.
#[derive(Clone, Copy)]
struct Room {
    /// Besides the one to blame.
    threads: usize,
    /// In any other list. Sentry keeps 250 frames of a stack.
    items: usize,
}

/// As much as fits Sentry's limit. The other threads give way first.
pub(super) fn of(crash: &Crash) -> Event<'static> {
    let fits =
        |event: &Event<'_>| serde_json::to_vec(event).is_ok_and(|it| it.len() <= LARGEST_EVENT);
    let rooms = [(100, 250), (30, 250), (8, 250), (0, 250), (0, 60), (0, 15)];
    let mut events = rooms.into_iter().map(|(threads, items)| Room { threads, items }.event(crash));
    events.find(fits).unwrap_or_else(|| Room { threads: 0, items: 4 }.event(crash))
}

impl Room {
    fn event(self, crash: &Crash) -> Event<'static> {
        let report = &crash.report;
        let blamed = crash.blamed_thread();
        let others = report.threads.iter().filter(|thread| blamed.is_none() || !thread.crashed);
        let left_out = others.clone().count().saturating_sub(self.threads);
        let threads = blamed.into_iter().chain(others.take(self.threads)).map(|thread| {
            let is_blamed = thread.crashed && blamed.is_some();
            sentry::Thread {
                id: Some(sentry::ThreadId::Int(thread.id)),
                name: thread.name.as_deref().map(|name| self.text(name)),
                // Sentry takes this one's from the exception.
                stacktrace: if is_blamed { None } else { self.stack(&thread.frames) },
                crashed: is_blamed && crash.is_fatal(),
                current: is_blamed,
                ..Default::default()
            }
        });
        let crumbs = &report.breadcrumbs[report.breadcrumbs.len().saturating_sub(self.items)..];
        let crumbs = crumbs.iter().map(|crumb| sentry::Breadcrumb {
            timestamp: parse_time(&crumb.time).unwrap_or(crash.time),
            message: Some(self.text(&crumb.message)),
            ..Default::default()
        });
        let mut event = Event {
            event_id: crash.id,
            timestamp: crash.time,
            platform: "native".into(),
            level: match crash.severity() {
                Severity::Fatal => sentry::Level::Fatal,
                Severity::Error => sentry::Level::Error,
                Severity::Warning => sentry::Level::Warning,
                Severity::Info => sentry::Level::Info,
            },
            exception: self.exceptions(crash).into(),
            threads: threads.collect(),
            breadcrumbs: crumbs.collect(),
            tags: self.tags(crash),
            extra: self.extra(crash, left_out),
            release: variable("SENTRY_RELEASE").map(Cow::from),
            environment: variable("SENTRY_ENVIRONMENT").map(Cow::from),
            server_name: variable("SENTRY_NAME").map(Cow::from),
            debug_meta: Cow::Owned(sentry::DebugMeta {
                sdk_info: None,
                images: self.images(report),
            }),
            sdk: Some(Cow::Owned(sentry::ClientSdkInfo {
                name: "lastgasp".to_owned(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                integrations: Vec::new(),
                packages: Vec::new(),
            })),
            ..Default::default()
        };
        if !report.signature.is_empty() {
            event.fingerprint = vec![Cow::from(self.text(&report.signature))].into();
        }
        event
    }

    /// The related stacks, as the causes of the last.
    fn exceptions(self, crash: &Crash) -> Vec<sentry::Exception> {
        let (report, blamed) = (&crash.report, crash.blamed_thread());
        let related = report.related.iter().take(self.items).map(|related| sentry::Exception {
            ty: self.text(&related.role),
            value: Some(format!("thread {}", related.thread)),
            stacktrace: self.stack(&related.frames),
            ..Default::default()
        });
        let mut stacktrace = self.stack(report.blamed_frames());
        if let (Some(stack), Some(thread)) = (&mut stacktrace, blamed) {
            let registers = thread.registers.iter().take(self.items);
            stack.registers =
                registers.map(|(name, value)| (self.text(name), value.0.into())).collect();
        }
        let signal = report.signal.as_ref().map(|signal| sentry::PosixSignal {
            number: signal.number,
            code: Some(signal.code),
            name: Some(self.text(&signal.name)),
            code_name: None,
        });
        let cause = sentry::Exception {
            ty: report.kind.name().to_owned(),
            value: Some(self.text(&report.message)),
            stacktrace,
            thread_id: blamed.map(|thread| sentry::ThreadId::Int(thread.id)),
            mechanism: Some(sentry::Mechanism {
                ty: "lastgasp".to_owned(),
                handled: Some(!crash.is_fatal()),
                meta: sentry::MechanismMeta { signal, ..Default::default() },
                ..Default::default()
            }),
            ..Default::default()
        };
        related.chain([cause]).collect()
    }

    /// Outermost first. One that is too long loses its middle.
    fn stack(self, frames: &[Frame]) -> Option<sentry::Stacktrace> {
        let (outer, excess) = (self.items / 5, frames.len().saturating_sub(self.items));
        let kept = (0..frames.len()).rev().enumerate();
        let kept = kept.filter(|(position, _)| !(outer..outer + excess).contains(position));
        let convert = |(_, index): (usize, usize)| {
            self.frame(&frames[index], index > 0 && frames[index - 1].inlined)
        };
        (!frames.is_empty()).then(|| sentry::Stacktrace {
            frames: kept.map(convert).collect(),
            frames_omitted: (excess > 0).then_some((outer as u64, (outer + excess) as u64)),
            registers: Map::new(),
        })
    }

    fn frame(self, frame: &Frame, has_inlined_calls: bool) -> sentry::Frame {
        let text = |text: &Option<String>| text.as_deref().map(|text| self.text(text));
        let name = match (&frame.function, &frame.module, &frame.note) {
            // Such as JIT code, whose address is shown anyway.
            (None, None, Some(note)) if !frame.guess => format!("({note})"),
            _ => frame_name(frame),
        };
        let (package, module) = match frame.language {
            Language::Native => (text(&frame.module), None),
            Language::Erlang if Some(&name) == frame.function.as_ref() => {
                (Some("Erlang".to_owned()), text(&frame.module))
            }
            Language::Erlang => (Some("Elixir".to_owned()), text(&frame.module)),
            Language::Lean => (Some("Lean".to_owned()), text(&frame.module)),
        };
        let mut vars = Map::new();
        vars.extend(text(&frame.note).map(|note| ("note".to_owned(), note.into())));
        vars.extend((frame.repeat > 1).then(|| ("repeat".to_owned(), frame.repeat.into())));
        // With debug files, Sentry would list the inlined calls at an address once more.
        let wants_symbols = lacks_line(frame) && !frame.inlined && !has_inlined_calls;
        sentry::Frame {
            function: Some(self.text(&name) + if frame.guess { " (a guess)" } else { "" }),
            package,
            module,
            filename: text(&frame_place(&Frame { line: None, ..frame.clone() })),
            abs_path: text(&frame.file),
            lineno: frame.line.map(u64::from),
            context_line: text(&frame.source),
            in_app: Some(frame.own_code && !frame.machinery),
            instruction_addr: frame.address.filter(|_| wants_symbols).map(|at| Addr(at.0)),
            vars,
            ..Default::default()
        }
    }

    /// The modules that a server with debug files could say more of.
    fn images(self, report: &Report) -> Vec<sentry::DebugImage> {
        let stacks = report.threads.iter().map(|thread| &thread.frames);
        let stacks = stacks.chain(report.related.iter().map(|related| &related.frames));
        let frames =
            stacks.flatten().chain(report.blamed_frames()).filter(|frame| lacks_line(frame));
        let names: std::collections::BTreeSet<_> =
            frames.filter_map(|it| it.module.as_ref()).collect();
        let is_mach_o =
            report.versions.get("os").is_some_and(|os| os.to_lowercase().starts_with("mac"));
        let image = |module: &Module| {
            let build_id = module.build_id.as_ref().filter(|id| id.len() <= 128)?;
            let start = Uuid::parse_str(&format!("{build_id:0<32.32}")).ok()?;
            // That of an ELF file is the start of its build id, read as a little-endian GUID.
            let id = if is_mach_o { start } else { Uuid::from_bytes_le(start.into_bytes()) };
            Some(sentry::DebugImage::Symbolic(sentry::SymbolicDebugImage {
                name: self.text(&module.path),
                arch: None,
                image_addr: Addr(module.base.0),
                image_size: module.size,
                image_vmaddr: Addr(0),
                id: DebugId::from_uuid(id),
                code_id: Some(CodeId::new(build_id.clone())),
                debug_file: None,
            }))
        };
        let modules = report.modules.iter().filter(|module| names.contains(&module.name));
        modules.filter_map(image).take(self.items).collect()
    }

    /// Annotations are tags too, where Sentry's rules allow.
    fn tags(self, crash: &Crash) -> Map<String, String> {
        let is_key = |key: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.:-".contains(c);
            (1..=32).contains(&key.len()) && key.chars().all(is_allowed)
        };
        let annotations = crash.report.annotations.iter().take(self.items);
        let annotations = annotations.map(|(key, value)| (key.as_str(), value.clone()));
        let program = crash.program().map(|name| ("lastgasp.program", name.to_owned()));
        (annotations.chain(crash.labels()).chain(program))
            .map(|(key, value)| (key.to_owned(), Plain(value.trim()).to_string()))
            .filter(|(key, value)| is_key(key) && (1..=LONGEST_TAG).contains(&value.len()))
            .collect()
    }

    fn extra(self, crash: &Crash, threads_left_out: usize) -> Map<String, Value> {
        let report = &crash.report;
        let texts = |map: &std::collections::BTreeMap<String, String>| -> Value {
            map.iter()
                .take(self.items)
                .map(|(key, value)| (self.text(key), self.text(value)))
                .collect()
        };
        let facts = crash.blamed_thread().into_iter().flat_map(|thread| &thread.facts);
        let facts = facts.chain(report.hosts.iter().flat_map(|host| &host.facts));
        let fact = |fact: &Fact| (self.text(&fact.name), self.text(&fact_value(fact)));
        let missing = report.missing.iter().take(self.items).map(|it| self.text(&it.to_string()));
        let mut missing: Vec<_> = missing.collect();
        if threads_left_out > 0 {
            let threads = counted(threads_left_out as u64, "thread");
            missing.push(format!("{threads}: the event has no room; see the report"));
        }
        let extra = [
            ("summary", self.text(&crash.head).into()),
            ("report", self.text(&crash.path.to_string_lossy()).into()),
            ("facts", facts.take(self.items).map(fact).collect()),
            ("annotations", texts(&report.annotations)),
            ("versions", texts(&report.versions)),
            ("missing", missing.into()),
        ];
        extra.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn text(self, text: &str) -> String {
        shortened(text, self.items * 32)
    }
}

fn lacks_line(frame: &Frame) -> bool {
    frame.language == Language::Native && frame.line.is_none() && !frame.guess
}
