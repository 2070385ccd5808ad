//! One report, from start to end: take the turn, write the small files, then run the reporter.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::guard::{self, OwnMemory};
use super::incident::{ARMED, Incident, PLAN, PathText, Plan, Trigger};
use super::pressure::{self, Pressure, ROOM_FOR_REPORTER};
use super::privacy::Secrets;
use super::raw_record::RawRecord;
use super::small_dump::SmallDump;
use super::text::Text;
use super::walk::Trace;
use super::{Failure, directory, dispositions, launch, os};
use crate::process::Registers;
use crate::report::store::{DUMP, JSON, SUMMARY};

pub(crate) use super::small_dump::start_of_stack;

/// All the memory that a report needs in this process. It is reserved at `init`, as zero pages that
/// cost nothing until they are touched.
#[repr(C)]
pub(crate) struct Workspace {
    stack: Stack<{ 512 << 10 }>,
    /// For faults in our own steps, so that they do not overwrite the frame of the first signal.
    signal_stack: Stack<{ 128 << 10 }>,
    launch: launch::Stacks,
    incident: Incident,
    secrets: Secrets,
    dump: SmallDump,
    json: Text<{ 1 << 20 }>,
    summary: Text<{ 64 << 10 }>,
}

#[repr(C, align(64))]
pub(crate) struct Stack<const N: usize>(pub [u8; N]);

impl<const N: usize> Stack<N> {
    pub fn top(stack: *mut Self) -> usize {
        (stack as usize).wrapping_add(N)
    }
}

/// The process and thread that are reporting, or 0. A value left by the parent of a fork is void.
static TURN: AtomicU64 = AtomicU64::new(0);
/// The value of [`TURN`] once its report is of a death. That turn is never given back.
static DYING: AtomicU64 = AtomicU64::new(0);

/// The right to use the workspace.
pub(crate) struct Turn {
    plan: &'static Plan,
    ticket: u64,
}

impl Turn {
    /// Waits for any other thread's report. `None` if this thread already has the turn, no more reports
    /// are wanted, or the wait outlasts the deadline: then the caller goes on without a report.
    pub fn take() -> Option<Self> {
        let plan = PLAN.get().filter(|_| ARMED.load(SeqCst))?;
        let ticket = ticket();
        let mut taken = false;
        wait_for(plan, || {
            let holder = TURN.load(SeqCst);
            taken = !same_process(holder, ticket)
                && TURN.compare_exchange(holder, ticket, SeqCst, SeqCst).is_ok();
            taken || holder == ticket
        });
        // The report that it waited for may have been the last.
        if taken && !ARMED.load(SeqCst) {
            TURN.store(0, SeqCst);
            return None;
        }
        taken.then_some(Self { plan, ticket })
    }

    /// Runs `step` on the reserved stack, with signals held back and faults survived.
    pub fn run(&self, mut step: impl FnMut(&mut Workspace)) {
        let workspace = self.plan.workspace as *mut Workspace;
        let mut errno = None;
        let held = os::hold_signals();
        // SAFETY: the turn makes this thread the workspace's only user, and zeros are a valid one.
        unsafe {
            guard::attempt_on(Stack::top(&raw mut (*workspace).stack), || {
                let earlier = os::swap_signal_stack(&mut (*workspace).signal_stack.0);
                os::admit_faults();
                // An overrun of the stack may have reached the thread's locals.
                guard::attempt(|| errno = Some(os::errno()));
                guard::attempt(|| step(&mut *workspace));
                os::hold_signals();
                os::restore_signal_stack(&earlier);
            });
        }
        os::release_signals(held);
        errno.into_iter().for_each(os::set_errno);
    }

    /// Writes a report of the incident that `describe` completes, and returns its directory.
    pub fn report(
        &self,
        trigger: Trigger,
        registers: &Registers,
        mut describe: impl FnMut(&mut Incident, &Plan),
        mut done: impl FnMut(Result<&PathText, Failure>),
    ) {
        if trigger != Trigger::Live {
            self.keep_until_death();
        }
        self.run(|workspace| {
            if trigger == Trigger::Signal {
                dispositions::outlast_other_signals();
            }
            workspace.incident.begin(self.plan, trigger, registers);
            guard::attempt(|| describe(&mut workspace.incident, self.plan));
            let dir = match trigger {
                Trigger::Live => workspace.report_life(self.plan),
                _ => workspace.report_death(self.plan),
            };
            done(dir.as_ref().map_err(|failure| *failure));
        });
    }

    /// Marks the process as dying, with its report made: no later signal or exit makes another.
    pub fn keep_until_death(&self) {
        DYING.store(self.ticket, SeqCst);
    }

    /// Not `Drop`, which would give the handler's frames landing pads.
    pub fn give_back(self) {
        TURN.store(0, SeqCst);
    }
}

/// Whether any thread is reporting a death. A child's does not count, nor does a parent's.
pub(super) fn is_process_dying() -> bool {
    let dying = DYING.load(SeqCst);
    dying != 0 && same_process(dying, ticket())
}

/// Whether this thread is reporting a death.
pub(super) fn is_dying() -> bool {
    DYING.load(SeqCst) == ticket()
}

/// Holds a thread that would end the process while another is dying, since that would change the
/// exit status and cut the report short.
pub(crate) fn wait_if_dying() {
    if let Some(plan) = PLAN.get().filter(|_| is_process_dying() && !is_dying()) {
        wait_for(plan, || DYING.load(SeqCst) == 0);
    }
}

/// Lets other threads go on after a fatal `exit` was reported: its exit handlers may join them.
pub(crate) fn stand_down(turn: Turn) {
    ARMED.store(false, SeqCst);
    DYING.store(0, SeqCst);
    turn.give_back();
}

fn ticket() -> u64 {
    u64::from(os::process_id()) << 32 | os::thread_id() & 0xffff_ffff
}

fn same_process(one: u64, other: u64) -> bool {
    one >> 32 == other >> 32
}

pub(super) fn wait_for(plan: &Plan, mut is_over: impl FnMut() -> bool) {
    let give_up =
        os::uptime().saturating_add(plan.settings.deadline).saturating_add(Duration::from_secs(3));
    let mut pause = Duration::from_millis(1);
    while !is_over() && os::uptime() < give_up {
        os::sleep(pause);
        pause = pause.saturating_mul(2).min(Duration::from_millis(50));
    }
}

impl Workspace {
    fn report_life(&mut self, plan: &Plan) -> Result<PathText, Failure> {
        if let Some(pressure) = self.incident.pressure {
            return self.report_pressure(plan, &pressure);
        }
        let outcome = launch::run_reporter(&self.incident, plan, &mut self.launch);
        if outcome.is_err() {
            directory::tidy(plan, &self.incident.id());
        }
        directory::find(plan, &self.incident.id())
            .ok_or(outcome.err().unwrap_or(Failure::NoDirectory))
    }

    /// The raw record is of the growing thread. It comes first, since the kill may come at any time.
    fn report_pressure(&mut self, plan: &Plan, pressure: &Pressure) -> Result<PathText, Failure> {
        let watcher = self.incident;
        (self.incident.thread, self.incident.registers) =
            (watcher.marked_thread, pressure.registers);
        let trace = Trace::of(&pressure.registers);
        guard::attempt(|| self.secrets.collect(&OwnMemory, &plan.landmarks, &plan.settings));
        let reason = "too little memory was left for the reporter";
        guard::attempt(|| self.write_files(plan, &trace, reason));
        if pressure.headroom < ROOM_FOR_REPORTER
            || launch::run_reporter(&watcher, plan, &mut self.launch).is_err()
        {
            directory::tidy(plan, &watcher.id());
            self.announce(plan, &trace, reason);
        }
        directory::find(plan, &watcher.id()).ok_or(Failure::NoDirectory)
    }

    fn announce(&mut self, plan: &Plan, trace: &Trace, reason: &str) {
        self.summary.truncate(0);
        let record =
            RawRecord { incident: &self.incident, plan, trace, reason, secrets: &self.secrets };
        record.brief(&mut self.summary, directory::find(plan, &self.incident.id()).as_ref()).ok();
        os::announce(libc::STDERR_FILENO, self.summary.as_bytes());
    }

    fn report_death(&mut self, plan: &Plan) -> Result<PathText, Failure> {
        os::make_room_for_files(&plan.launcher);
        let trace = Trace::of(&self.incident.registers);
        guard::attempt(|| self.secrets.collect(&OwnMemory, &plan.landmarks, &plan.settings));
        let id = self.incident.id();
        guard::attempt(|| self.write_files(plan, &trace, "the reporter did not finish"));
        let first_version = directory::version(plan, &id);
        pressure::withdraw();

        pressure::release_commit();
        let outcome = launch::run_reporter(&self.incident, plan, &mut self.launch);
        if let Err(failure) = outcome {
            if directory::version(plan, &id) == first_version {
                guard::attempt(|| self.write_files(plan, &trace, failure.reason()));
            }
            directory::tidy(plan, &id);
            self.announce(plan, &trace, failure.reason());
        }
        directory::find(plan, &id).ok_or(Failure::NoDirectory)
    }

    fn write_files(&mut self, plan: &Plan, trace: &Trace, reason: &str) {
        let Self { incident, secrets, dump, json, summary, .. } = self;
        let record = RawRecord { incident, plan, trace, reason, secrets };
        json.truncate(0);
        record.json(json, false).ok();
        dump.write(incident, plan, secrets, json.as_bytes());
        json.truncate(0);
        record.json(json, true).ok();
        summary.truncate(0);
        record.summary(summary).ok();
        let files =
            [(DUMP, dump.as_bytes()), (SUMMARY, summary.as_bytes()), (JSON, json.as_bytes())];
        directory::publish(plan, &incident.id(), &files).ok();
    }
}
