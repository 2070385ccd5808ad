//! The `summary.txt` and `report.json` that the handler writes by itself: the cause, and frames as module and offset.

use core::fmt::{self, Write};

use super::cause::Delivered;
use super::guard::OwnMemory;
use super::incident::{Incident, PathText, Plan};
use super::notes::{KEY_BYTES, LOGGER_KEYS, NotesAt, TEXT_BYTES};
use super::pressure::{Kills, Pressure};
use super::privacy::{Content, Secrets, WITHHELD};
use super::walk::Trace;
use super::{modules, os};
use crate::base::Address;
use crate::base::report::FORMAT;
use crate::base::text::{Plain, Quoted, Text};
use crate::base::time::Utc;

/// The most annotations, and the most breadcrumbs, of all copies of lastgasp together. It keeps the JSON inside its buffer.
const MOST_NOTES: usize = 128;

pub(super) struct RawRecord<'a> {
    pub incident: &'a Incident,
    pub plan: &'a Plan,
    pub trace: &'a Trace,
    pub secrets: &'a Secrets,
    /// Why there is no full report.
    pub reason: &'a str,
}

/// A frame's address, whether it is a guess, and its module's name and the offset there, if it has one.
type Frame = (Address, bool, Option<(Text<256>, Address)>);

impl RawRecord<'_> {
    pub fn summary(&self, out: &mut dyn Write) -> fmt::Result {
        self.headline(out, usize::MAX)?;
        writeln!(out, "\nMissing: names and other threads, because {}.", self.reason)?;
        if !self.secrets.is_complete() {
            writeln!(out, "Missing: {WITHHELD}.")?;
        }
        writeln!(out, "Run `lastgasp show` on this directory to name the frames.")
    }

    /// For standard error.
    pub fn brief(&self, out: &mut dyn Write, dir: Option<&PathText>) -> fmt::Result {
        write!(out, "lastgasp: ")?;
        self.headline(out, if dir.is_some() { 8 } else { usize::MAX })?;
        match dir {
            Some(dir) => writeln!(out, "Report: {}", Plain(dir.as_bytes())),
            None => writeln!(out, "No report: no directory could be written."),
        }
    }

    /// With `frames` false, it is the facts that `lastgasp show` starts from.
    pub fn json(&self, out: &mut dyn Write, frames: bool) -> fmt::Result {
        let Incident { kind, time, pid, thread, fault, .. } = self.incident;
        let message = self.message();
        let (kind, message) = (kind.name(), Quoted(message.as_bytes()));
        write!(out, r#"{{"format":{FORMAT},"kind":"{kind}","message":{message},"time":"{time}","#)?;
        write!(
            out,
            r#""signature":"{:016x}","written_by":"handler","process":{{"id":{pid}"#,
            self.signature()
        )?;
        let landmarks = &self.plan.landmarks;
        let mut modules = modules::loaded(&OwnMemory, landmarks);
        if let Some((_, path)) = modules.find(|(image, _)| image.base == landmarks.executable) {
            let path: PathText = self.secrets.redacted(path.as_bytes(), Content::Path);
            write!(out, r#","executable":{}"#, Quoted(path.as_bytes()))?;
        }
        match &self.incident.pressure {
            Some(pressure) => {
                write!(out, r#","instance":"{}"}},"#, pressure.instance)?;
                json_memory(out, pressure, self.secrets)?;
            }
            None => write!(out, "}},")?,
        }
        write!(out, r#""versions":{{"lastgasp":"{}"}},"#, env!("CARGO_PKG_VERSION"))?;
        if fault.signal != 0 {
            let Delivered { name, number, code } = fault.as_delivered();
            write!(
                out,
                r#""signal":{{"name":"{name}","number":{number},"code":{code},"address":"#
            )?;
            match fault.known_address() {
                Some(address) => write!(out, r#""{address}"}},"#)?,
                None => write!(out, "null}},")?,
            }
        }
        self.notes(out)?;
        let name = self.thread_name();
        write!(
            out,
            r#""threads":[{{"id":{thread},"name":{},"crashed":true,"registers":{{"#,
            Quoted(name.as_bytes())
        )?;
        list(out, self.incident.registers.named(), |out, (name, value)| {
            write!(out, r#""{name}":"{value:#x}""#)
        })?;
        write!(out, r#"}},"frames":["#)?;
        list(out, self.frames().filter(|_| frames), json_frame)?;
        let lost = if frames { "names, deep frames, host frames" } else { "host frames" };
        write!(out, r#"]}}],"missing":["{lost} and other threads: {}""#, self.reason)?;
        if !self.secrets.is_complete() {
            write!(out, r#","{WITHHELD}""#)?;
        }
        writeln!(out, "]}}")
    }

    fn headline(&self, out: &mut dyn Write, frames: usize) -> fmt::Result {
        let Incident { kind, thread, pid, .. } = self.incident;
        writeln!(out, "{}: {}", kind.name(), Plain(self.message().as_bytes()))?;
        writeln!(
            out,
            "Thread {thread} ({}) of process {pid}",
            Plain(self.thread_name().as_bytes())
        )?;
        self.frames().take(frames).try_for_each(|(address, guess, place)| {
            let mark = if guess { " (guess)" } else { "" };
            match place {
                Some((module, offset)) => {
                    writeln!(out, "  {}+{offset}{mark}", Plain(module.as_bytes()))
                }
                None => writeln!(out, "  {address}{mark}"),
            }
        })
    }

    fn message(&self) -> Text<2200> {
        let Incident { kind, message, .. } = self.incident;
        self.secrets.redacted(message.as_bytes(), Content::of_message(*kind))
    }

    fn thread_name(&self) -> Text<65> {
        let pressure = self.incident.pressure.as_ref();
        let name = pressure.map_or_else(os::thread_name, |it| Text::of(it.thread_name.as_bytes()));
        self.secrets.redacted(name.as_bytes(), Content::Message)
    }

    fn notes(&self, out: &mut dyn Write) -> fmt::Result {
        let copies = || NotesAt::all(&OwnMemory, self.plan.landmarks.notes);
        let redacted =
            |text: &[u8]| self.secrets.redacted::<{ TEXT_BYTES + 1 }>(text, Content::Note);
        write!(out, r#""annotations":{{"#)?;
        let annotations = copies().flat_map(NotesAt::annotations).take(MOST_NOTES);
        list(out, annotations.filter(|note| note.key() != LOGGER_KEYS.as_bytes()), |out, note| {
            let key = self.secrets.redacted::<{ KEY_BYTES + 1 }>(note.key(), Content::Path);
            write!(out, "{}:{}", Quoted(key.as_bytes()), Quoted(redacted(note.text()).as_bytes()))
        })?;
        write!(out, r#"}},"breadcrumbs":["#)?;
        // In order without sorting: each round picks the next oldest.
        let after = |last: Option<(u64, u64)>| {
            let all = copies().flat_map(NotesAt::breadcrumbs).take(MOST_NOTES);
            all.filter(|note| Some((note.stamp, note.serial)) > last)
                .min_by_key(|note| (note.stamp, note.serial))
        };
        let in_order =
            core::iter::successors(after(None), |note| after(Some((note.stamp, note.serial))));
        list(out, in_order.take(MOST_NOTES), |out, note| {
            let (time, text) = (Utc(note.stamp), redacted(note.text()));
            write!(out, r#"{{"time":"{time}","message":{}}}"#, Quoted(text.as_bytes()))
        })?;
        write!(out, "],")
    }

    fn frames(&self) -> impl Iterator<Item = Frame> {
        // Most frames are in the module of the one before.
        let mut module = None::<(Address, u64, Text<256>)>;
        self.trace.frames().map(move |(address, guess)| {
            module = module.filter(|&(base, size, _)| address - base < size).or_else(|| {
                let mut modules = modules::loaded(&OwnMemory, &self.plan.landmarks);
                let (image, path) = modules.find(|(image, _)| address - image.base < image.size)?;
                let name = path.as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                Some((image.base, image.size, self.secrets.redacted(name, Content::Path)))
            });
            let place = module.map(|(base, _, name)| (name, Address(address - base)));
            (address, guess, place)
        })
    }

    /// FNV-1a over the kind and the top offsets: stable for one build, while the reporter's also holds across builds.
    fn signature(&self) -> u64 {
        let offsets =
            self.frames().take(8).filter_map(|(_, _, place)| place).map(|(_, offset)| offset.0);
        let words = offsets.chain([self.incident.kind as u64]);
        words.fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ word).wrapping_mul(0x100_0000_01b3))
    }
}

fn json_memory(out: &mut dyn Write, pressure: &Pressure, secrets: &Secrets) -> fmt::Result {
    let Pressure { limit_name, limit, used, resident, growth, kill_counters, .. } = pressure;
    let name = secrets.redacted::<300>(limit_name.as_bytes(), Content::Path);
    let name = Quoted(name.as_bytes());
    write!(out, r#""memory":{{"limit":{{"name":{name},"bytes":{limit},"used":{used}}},"#)?;
    write!(out, r#""resident":{{"#)?;
    list(out, resident.iter().flatten(), |out, (kind, bytes)| write!(out, r#""{kind}":{bytes}"#))?;
    write!(out, r#"}},"growth":["#)?;
    list(out, growth.iter().flatten(), |out, (age, bytes)| {
        write!(out, r#"{{"milliseconds_before":{age},"bytes":{bytes}}}"#)
    })?;
    write!(out, r#"],"kill_counters":["#)?;
    list(out, kill_counters.iter().flatten(), |out, Kills { file, inode, kills }| {
        let file = secrets.redacted::<400>(file.as_bytes(), Content::Path);
        write!(out, r#"{{"file":{},"inode":{inode},"kills":{kills}}}"#, Quoted(file.as_bytes()))
    })?;
    write!(out, "]}},")
}

fn json_frame(out: &mut dyn Write, (address, guess, place): Frame) -> fmt::Result {
    write!(
        out,
        r#"{{"language":"native","function":null,"file":null,"line":null,"inlined":false,"#
    )?;
    write!(out, r#""repeat":1,"guess":{guess},"address":"{address}","module":"#)?;
    match place {
        Some((module, offset)) => {
            write!(out, r#"{},"offset":"{offset}"}}"#, Quoted(module.as_bytes()))
        }
        None => write!(out, "null}}"),
    }
}

fn list<T>(
    out: &mut dyn Write,
    items: impl Iterator<Item = T>,
    item: impl Fn(&mut dyn Write, T) -> fmt::Result,
) -> fmt::Result {
    items.enumerate().try_for_each(|(index, value)| {
        out.write_str(if index == 0 { "" } else { "," })?;
        item(out, value)
    })
}
