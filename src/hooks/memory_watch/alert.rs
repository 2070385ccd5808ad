//! One report of a limit that is near, or of our own ceiling that was passed.

use std::array;
use std::time::{Duration, Instant};

use super::gauge::Gauge;
use super::grower;
use super::history::History;
use crate::handler::hold::Hold;
use crate::handler::incident::{Incident, Trigger};
use crate::handler::pressure::{self, Pressure, ROOM_FOR_REPORTER, SEATS};
use crate::handler::stage0::Turn;
use crate::handler::text::Text;
use crate::handler::time::Utc;
use crate::handler::{cpu, dispositions};
use crate::process::{Address, Registers};
use crate::report::Kind;
use crate::sys::memory::{self, Census};

/// A report this young is not replaced: the growth that it shows is the growth still going on.
const FRESH: Duration = Duration::from_secs(1);
/// With less headroom, a full report is not risked for another of the same thread: in Lean the
/// reporter can take tens of MiB, and if it runs short only a raw record is left.
const ROOM_TO_REPLACE: u64 = 64 << 20;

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
    written: Instant,
    thread: u32,
    is_full: bool,
}

pub(super) struct Alert<'a> {
    pub limit: Limit,
    pub gauge: &'a mut Gauge,
    pub census: &'a mut Census,
    pub history: &'a mut History,
    pub standing: &'a mut Option<Standing>,
    pub started: Instant,
    pub deadline: Duration,
}

impl Alert<'_> {
    /// At the ceiling, this ends the process.
    pub fn raise(self) {
        let is_fatal = matches!(self.limit, Limit::Ceiling(_));
        if !is_fatal && self.standing.is_some_and(|standing| standing.written.elapsed() < FRESH) {
            return;
        }
        // The turn comes first, or we might hold still the thread that has it.
        let Some(turn) = Turn::take() else {
            return std::thread::sleep(FRESH);
        };
        let hold = Hold::begin(self.deadline);
        let thread = grower::catch(self.census, self.gauge, self.history.rate(), hold.as_ref());
        self.gauge.survey();
        self.history.record(self.started.elapsed(), self.gauge.own);
        let is_full = self.gauge.headroom() >= ROOM_FOR_REPORTER;
        let is_roomy = self.gauge.headroom() >= ROOM_TO_REPLACE;
        let is_better =
            |standing: Standing| standing.is_full && !is_roomy && standing.thread == thread;
        if is_fatal {
            turn.keep_until_death();
            self.write(&turn, thread, hold.as_ref());
            pressure::withdraw();
            dispositions::set_default(libc::SIGABRT);
            std::process::abort();
        } else if !self.standing.is_some_and(is_better) {
            pressure::replace(|| self.write(&turn, thread, hold.as_ref()));
            *self.standing = Some(Standing { written: Instant::now(), thread, is_full });
        }
        drop(hold);
        turn.give_back();
    }

    #[inline(never)]
    fn write(&self, turn: &Turn, thread: u32, hold: Option<&Hold>) -> Option<Utc> {
        let registers = cpu::current_registers();
        let (mut time, mut is_written) = (None, false);
        let describe = |incident: &mut Incident, _: &_| {
            time = Some(incident.time);
            self.describe(incident, thread, hold);
        };
        turn.report(Trigger::Live, &registers, describe, |dir| is_written = dir.is_ok());
        time.filter(|_| is_written)
    }

    fn describe(&self, incident: &mut Incident, thread: u32, hold: Option<&Hold>) {
        let mut name = Text::<300>::EMPTY;
        let (limit, used) = match self.limit {
            Limit::Kernel(scope) => {
                name.print(format_args!("{}", self.gauge.limits.name(scope)));
                let reading = self.gauge.readings[scope].unwrap_or_default();
                (reading.limit, reading.limit.saturating_sub(reading.headroom))
            }
            Limit::Ceiling(limit) => {
                name.push(b"LASTGASP_MEMORY_LIMIT");
                (limit, self.gauge.own)
            }
        };
        let (kind, outlook) = match self.limit {
            Limit::Kernel(_) => (Kind::MemoryPressure, "the kernel may soon kill the process"),
            Limit::Ceiling(_) => (Kind::OutOfMemory, "the process was aborted"),
        };
        incident.kind = kind;
        incident.marked_thread = thread.into();
        let (used_mib, limit_mib) = (used >> 20, limit >> 20);
        incident.message.print(format_args!(
            "{used_mib} of the {limit_mib} MiB that {name} allows are in use, so {outlook}"
        ));

        let mut resident =
            memory::own_resident().map(|(kind, bytes)| (Text::of(kind.as_bytes()), bytes));
        let growth = self.history.before(self.started.elapsed());
        let mut growth = growth.map(|(age, bytes)| (age.as_millis() as u64, bytes));
        let registers = hold.and_then(|hold| hold.registers(thread)).unwrap_or_else(|| {
            let (sp, pc) = memory::where_blocked(thread).unwrap_or_default();
            Registers::at(cpu::ARCH, pc, sp)
        });
        incident.pressure = Some(Pressure {
            limit_name: name,
            limit,
            used,
            resident: array::from_fn(|_| resident.next()),
            growth: array::from_fn(|_| growth.next()),
            headroom: self.gauge.headroom(),
            held: hold.map_or([(0, Address(0)); SEATS], Hold::contexts),
            registers,
            thread_name: memory::thread_name(thread),
            instance: memory::own_instance().unwrap_or(Text::EMPTY),
        });
    }
}
