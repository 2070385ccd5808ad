//! One report of a limit that is near, or of our own ceiling that was passed.

use std::array;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::message::Others;
use super::watcher::Watcher;
use super::{grower, own};
use crate::base::text::{Plain, Text};
use crate::base::time::Utc;
use crate::handler::hold::{self, Hold};
use crate::handler::incident::Incident;
use crate::handler::limits::Reading;
use crate::handler::pressure::{Pressure, Share};
use crate::handler::provisional::PRESSURE;
use crate::handler::turn::{self, Turn};
use crate::handler::{cpu, directory, dispositions, os, own_threads, standard_error};
use crate::report::Kind;

/// A report this young is not replaced: the growth that it shows is the growth still going on.
const FRESH: Duration = Duration::from_secs(1);
/// With less headroom, a full report is not risked for another of the same thread: in Lean the
/// reporter can take tens of MiB, and if it runs short only a raw record is left.
const ROOM_TO_REPLACE: u64 = 64 << 20;

/// On the BEAM a report learns what grew from the one before. So this many are written, however soon,
/// while the reporter has room.
const LOOKS: u32 = 3;
const ROOM_TO_LOOK_AGAIN: u64 = 14 << 20;

#[derive(Clone, Copy)]
pub(super) enum Limit {
    /// One at which the kernel kills, by its scope.
    Kernel(usize),
    /// `LASTGASP_MEMORY_LIMIT`, in bytes.
    Ceiling(u64),
}

/// The report that has not been withdrawn.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// When it was begun, and when finished.
    time: Utc,
    written: Instant,
    thread: u32,
    /// It, and those that it replaced.
    looks: u32,
}

/// What the watcher knows as it starts to write.
struct Findings<'a> {
    limit: Limit,
    share: Share,
    thread: u32,
    hold: &'a Hold,
}

impl Watcher {
    /// At the ceiling, this ends the process.
    pub(super) fn report_pressure(&mut self, limit: Limit) {
        let is_fatal = matches!(limit, Limit::Ceiling(_));
        let is_fresh = self.standing.is_some_and(|standing| standing.written.elapsed() < FRESH);
        if !is_fatal && is_fresh && !self.wants_another_look() {
            return;
        }
        // The turn comes first, or we might hold still the thread that has it.
        let Some(turn) = Turn::take() else { return own_threads::sleep(FRESH) };
        // Threads of a process that is not the cause are neither blamed nor held.
        let share = self.share(limit);
        let choose = |it: &mut Self, hold: &mut Hold| match share.is_outgrown {
            true => None,
            false => grower::catch(&mut it.census, &mut it.gauge, it.history.rate(), hold),
        };
        let longest = turn::longest_report(self.plan);
        hold::while_holding(longest, self, choose, |it, thread, hold| {
            let thread = thread.unwrap_or_else(os::process_id);
            it.report(&turn, &Findings { limit, share, thread, hold });
        });
        turn.give_back();
    }

    fn wants_another_look(&self) -> bool {
        dispositions::IS_BEAM.load(SeqCst)
            && self.standing.is_some_and(|standing| standing.looks < LOOKS)
            && self.gauge.headroom() >= ROOM_TO_LOOK_AGAIN
    }

    fn share(&mut self, limit: Limit) -> Share {
        let Limit::Kernel(scope) = limit else { return Share::default() };
        let reading = self.gauge.readings[scope].unwrap_or_default();
        self.neighbours.share(&self.gauge.limits, scope, &reading, self.gauge.own)
    }

    fn report(&mut self, turn: &Turn, findings: &Findings<'_>) {
        self.gauge.survey();
        self.history.record(self.started.elapsed(), self.gauge.own);
        let Limit::Kernel(scope) = findings.limit else {
            turn.keep_until_death();
            self.named_at = PRESSURE.hand_over();
            self.write(turn, findings);
            os::set_default_action(libc::SIGABRT);
            std::process::abort();
        };
        let thread = findings.thread;
        let is_same = self.standing.is_some_and(|standing| standing.thread == thread);
        let stays = is_same && PRESSURE.is_full() && self.gauge.headroom() < ROOM_TO_REPLACE;
        if stays && !self.wants_another_look() {
            return;
        }
        let (is_news, time) = (!PRESSURE.stands(), Utc::now());
        PRESSURE.replace(|| self.write(turn, findings).inspect(|&time| self.named_at = Some(time)));
        let looks = self.standing.map_or(0, |standing| standing.looks) + 1;
        self.standing = Some(Standing { time, written: Instant::now(), thread, looks });
        if is_news && PRESSURE.stands() {
            self.warn(&self.gauge.readings[scope].unwrap_or_default());
        }
    }

    /// One line, since the process may well live.
    fn warn(&self, reading: &Reading) -> Option<()> {
        let dir = directory::find(self.plan, &self.named_at?.report_id(os::process_id()))?;
        let (limit, left) = (reading.limit >> 20, reading.headroom >> 20);
        let line = Text::<4800>::formatted(format_args!(
            "lastgasp: provisional warning: {left} of {limit} MiB of memory are left. If this process \
             dies of that, its report is {}\n",
            Plain(dir.as_bytes())
        ));
        own_threads::with_hosts_descriptors(&mut || standard_error::announce(line.as_bytes()));
        Some(())
    }

    #[inline(never)]
    fn write(&self, turn: &Turn, findings: &Findings<'_>) -> Option<Utc> {
        let describe = |incident: &mut Incident, _: &_| self.describe(incident, findings);
        turn.report_provisionally(&cpu::current_registers(), describe)
    }

    fn describe(&self, incident: &mut Incident, findings: &Findings<'_>) {
        let Findings { limit: cause, share, thread, hold } = *findings;
        let (name, reading, used) = match cause {
            Limit::Kernel(scope) => {
                let reading = self.gauge.readings[scope].unwrap_or_default();
                let name = Text::of(self.gauge.limits.name(scope).as_bytes());
                (name, reading, reading.limit.saturating_sub(reading.headroom))
            }
            Limit::Ceiling(limit) => {
                let reading = Reading { limit, ..Reading::default() };
                (Text::of(b"LASTGASP_MEMORY_LIMIT"), reading, self.gauge.own)
            }
        };
        let Reading { limit, kernel, files, .. } = reading;
        let (kind, outlook) = match cause {
            Limit::Kernel(_) => (Kind::MemoryPressure, "the kernel may soon kill the process"),
            Limit::Ceiling(_) => (Kind::OutOfMemory, "the process was aborted"),
        };
        (incident.kind, incident.named_at) = (kind, self.named_at);
        incident.announce = kind == Kind::OutOfMemory;
        incident.marked_thread = thread.into();
        let (used_mib, limit_mib) = (used >> 20, limit >> 20);
        incident.message.print(format_args!(
            "{used_mib} of the {limit_mib} MiB that {name} allows are in use, so {outlook}{}",
            Others { reading: &reading, share: &share }
        ));

        let mut resident =
            own::own_resident().map(|(kind, bytes)| (Text::of(kind.as_bytes()), bytes));
        let growth = self.history.before(self.started.elapsed());
        let mut growth = growth.map(|(age, bytes)| (age.as_millis() as u64, bytes));
        let mut buffer = [0; 32];
        let thread_name =
            hold.directory(thread).with("/comm").read(&mut buffer).unwrap_or_default();
        incident.pressure = Some(Pressure {
            limit_name: name,
            limit,
            used,
            resident: array::from_fn(|_| resident.next()),
            growth: array::from_fn(|_| growth.next()),
            recent_faults: self.census.recent_faults(thread),
            earlier_report: self.standing.filter(|_| PRESSURE.is_full()).map(|it| it.time),
            held: hold.threads,
            registers: hold.registers(thread),
            thread_name: Text::of(thread_name.trim_ascii_end()),
            instance: own::own_instance().unwrap_or(Text::EMPTY),
            kill_counters: self.gauge.limits.kill_counters(),
            share,
            kernel,
            files,
        });
    }
}
