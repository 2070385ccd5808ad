//! `LASTGASP_HANG`: reports a NIF call or a Lean declaration that runs too long.
//!
//! The host is not told. The watcher looks at its memory a few times in each limit, and adds up how
//! long it has seen the same [`Call`] on each thread.

mod beam;
mod lean;
mod waits;

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::beam::Beam;
use self::lean::Lean;
use self::waits::Chain;
use crate::base::Settings;
use crate::base::call::Call;
use crate::base::text::Text;
use crate::handler::hang::{self, MOST_SUSPECTS, Suspect};
use crate::handler::incident::{Incident, Trigger};
use crate::handler::kernel_files::FixedPath;
use crate::handler::os::{self, File};
use crate::handler::turn::Turn;
use crate::handler::{cpu, provisional, standard_error, with_hosts_descriptors};
use crate::process::{Address, Memory};
use crate::report::Kind;

/// The time between looks is a quarter of the limit, within these.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);
/// A look that comes this late means that the process was stopped. That time counts for no call.
const SUSPENDED: Duration = Duration::from_millis(250);
/// The BEAM has at most 1024 schedulers of each kind. Room for all is reserved, so no slot allocates.
const SLOTS: usize = 3 * 1024;

enum Host {
    Beam(Beam),
    Lean(Lean),
}

/// All that takes the heap or the loader's lock is done at `init`, and left here for the watcher.
static PREPARED: Mutex<Option<(Host, Vec<Slot>)>> = Mutex::new(None);

/// Does nothing without the setting, or in a program that is neither host.
pub(crate) fn prepare(settings: &Settings) {
    let find = |_| Beam::find().map(Host::Beam).or_else(|| Lean::find().map(Host::Lean));
    if let Some((host, mut prepared)) = settings.hang.and_then(find).zip(PREPARED.try_lock().ok()) {
        hang::LISTS_THREADS.store(matches!(host, Host::Lean(_)), SeqCst);
        hang::list_this_thread();
        *prepared = Some((host, Vec::with_capacity(SLOTS)));
    }
}

pub(super) fn is_wanted() -> bool {
    PREPARED.try_lock().is_ok_and(|prepared| prepared.is_some())
}

/// One of the host's threads.
#[derive(Clone, Copy, Default)]
struct Slot {
    thread: u32,
    seen: Seen,
    /// A digest of Lean's thread-local data.
    activity: u64,
    /// The call that `ran` and `is_reported` are about.
    timed: Option<Call>,
    ran: Duration,
    is_reported: bool,
}

impl Slot {
    fn is_due(&self, limit: Duration) -> bool {
        self.ran >= limit && !self.is_reported
    }
}

#[derive(Clone, Copy, Default)]
struct Seen {
    call: Option<Call>,
    /// It waits for work that is not its own, which Lean does for earlier declarations.
    waits_for_task: bool,
}

/// This process's memory, through a file, so that what the host has just freed cannot fault.
struct MemoryFile(File);

impl Memory for MemoryFile {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        self.0.read_at(buffer, address.0).unwrap_or(0)
    }
}

pub(super) struct Hangs {
    /// Our threads free nothing.
    host: ManuallyDrop<Host>,
    slots: ManuallyDrop<Vec<Slot>>,
    memory: MemoryFile,
    limit: Duration,
    last_look: Duration,
}

impl Hangs {
    /// For the watcher, which has descriptors of its own.
    pub fn take(settings: &Settings) -> Option<Self> {
        let limit = settings.hang?;
        let (host, slots) = PREPARED.try_lock().ok()?.take()?;
        let (host, slots) = (ManuallyDrop::new(host), ManuallyDrop::new(slots));
        let memory = MemoryFile(FixedPath::new("/proc/thread-self/mem").open(libc::O_RDONLY)?);
        Some(Self { host, slots, memory, limit, last_look: os::uptime() })
    }

    fn period(&self) -> Duration {
        (self.limit / 4).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
    }

    pub fn until_next_look(&self) -> Duration {
        (self.last_look + self.period()).saturating_sub(os::uptime())
    }

    /// If not, the next look opens no file.
    pub fn sees_a_call(&self) -> bool {
        self.slots.iter().any(|slot| slot.timed.is_some())
    }

    pub fn look(&mut self) {
        let elapsed = os::uptime().saturating_sub(self.last_look);
        self.last_look += elapsed;
        match &mut *self.host {
            Host::Beam(beam) => beam.look(&self.memory, &mut self.slots),
            Host::Lean(lean) => lean.look(&self.memory, &mut self.slots),
        }
        let elapsed = if elapsed > self.period() + SUSPENDED { Duration::ZERO } else { elapsed };
        count_time(&mut self.slots, elapsed);
        self.excuse_followers();
        if self.slots.iter().any(|slot| slot.is_due(self.limit))
            && !provisional::is_exiting()
            && let Some(turn) = Turn::try_take()
        {
            self.report(&turn);
            turn.give_back();
        }
    }

    /// A call that is held up by a hang that was reported is not a new one.
    fn excuse_followers(&mut self) {
        for index in 0..self.slots.len() {
            let slot = self.slots[index];
            if slot.is_due(self.limit) {
                let chain = Chain::of(slot.thread, &self.memory);
                self.slots[index].is_reported =
                    self.slots.iter().filter(|it| it.is_reported).any(|it| {
                        slot.seen.waits_for_task || chain.meets(&Chain::of(it.thread, &self.memory))
                    });
            }
        }
    }

    /// Younger calls that wait for another thread are named too, since not every lock tells its owner.
    #[inline(never)]
    fn report(&mut self, turn: &Turn) {
        let (mut suspects, limit) = ([None; MOST_SUSPECTS], self.limit);
        let mut room = suspects.iter_mut();
        for is_overdue in [true, false] {
            for slot in self.slots.iter_mut() {
                let waits = || waits::futex(slot.thread, &self.memory).is_some();
                if slot.is_due(limit) || !is_overdue && slot.is_due(SHORTEST_PERIOD) && waits() {
                    slot.is_reported = true;
                    let suspect =
                        slot.timed.map(|call| Suspect { thread: slot.thread, call, is_overdue });
                    room.next().into_iter().for_each(|place| *place = suspect);
                }
            }
        }
        let what = match *self.host {
            Host::Beam(_) => "a NIF call",
            Host::Lean(_) => "a Lean declaration",
        };
        let message =
            Text::<100>::formatted(format_args!("{what} has run for more than {limit:?}"));
        let describe = |incident: &mut Incident, _: &_| {
            (incident.kind, incident.suspects) = (Kind::Hang, suspects);
            incident.marked_thread = suspects[0].map_or(0, |it| it.thread.into());
            incident.message.push(message.as_bytes());
        };
        let mut failure = None;
        turn.report(Trigger::Live, &cpu::current_registers(), describe, |dir| failure = dir.err());
        if let Some(failure) = failure {
            let goes_on =
                suspects.iter().flatten().any(|it| it.is_overdue && it.call.goes_on(&self.memory));
            let reason =
                if goes_on { failure.reason() } else { "it ended before it could be read" };
            let text =
                Text::<400>::formatted(format_args!("lastgasp: {message}; no report: {reason}\n"));
            with_hosts_descriptors(&mut || standard_error::announce(text.as_bytes()));
        }
    }
}

fn count_time(slots: &mut [Slot], elapsed: Duration) {
    let works = |slot: &Slot| slot.seen.call.is_some() && !slot.seen.waits_for_task;
    let is_work_going_on = slots.iter().any(|slot| works(slot) || slot.seen.call != slot.timed);
    for slot in slots {
        if slot.seen.call.is_none() || slot.seen.call != slot.timed {
            (slot.timed, slot.ran, slot.is_reported) = (slot.seen.call, Duration::ZERO, false);
        } else if slot.seen.waits_for_task && is_work_going_on {
            // A long queue of short declarations is no hang, and a long one answers for itself.
            slot.ran = Duration::ZERO;
        } else {
            slot.ran += elapsed;
        }
    }
}
