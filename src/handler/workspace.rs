//! One report, from start to end: write the small files, then run the reporter.

use super::guard::{self, OwnMemory};
use super::incident::{Incident, PathText, Plan, Trigger};
use super::pressure::{self, Pressure};
use super::privacy::Secrets;
use super::provisional::{self, PRESSURE};
use super::raw_record::RawRecord;
use super::small_dump::SmallDump;
use super::turn::Turn;
use super::walk::Trace;
use super::{Failure, directory, dispositions, launch, os, with_hosts_descriptors};
use crate::base::Registers;
use crate::base::report::{DUMP, JSON, SUMMARY};
use crate::base::text::Text;
#[cfg(backend = "linux")]
use crate::base::time::Utc;

/// All the memory that a report needs in this process. It is reserved at `init`, as zero pages that
/// cost nothing until they are touched.
#[repr(C)]
pub(crate) struct Workspace {
    pub(super) stack: Stack<{ 512 << 10 }>,
    /// For faults in our own steps, so that they do not overwrite the frame of the first signal.
    pub(super) signal_stack: Stack<{ 128 << 10 }>,
    launch: launch::Stacks,
    incident: Incident,
    files: Files,
}

/// What the raw record is made in.
struct Files {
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

impl Turn {
    /// Writes a report of the incident that `describe` completes, and gives `done` its directory.
    pub fn report(
        &self,
        trigger: Trigger,
        registers: &Registers,
        mut describe: impl FnMut(&mut Incident, &Plan),
        mut done: impl FnMut(Result<&PathText, Failure>),
    ) {
        if trigger != Trigger::Live {
            self.keep_until_death();
            dispositions::catch_faults();
        }
        self.run(|workspace| {
            if trigger == Trigger::Signal {
                dispositions::outlast_other_signals();
            }
            workspace.incident.begin(self.plan, trigger, registers);
            guard::attempt(|| describe(&mut workspace.incident, self.plan));
            let failure = match (trigger, workspace.incident.pressure) {
                (Trigger::Live, Some(pressure)) => workspace.report_pressure(self.plan, &pressure),
                (Trigger::Live, None) => workspace.report_snapshot(self.plan),
                _ => workspace.report_death(self.plan),
            };
            let dir = directory::find(self.plan, &workspace.incident.id());
            done(dir.as_ref().ok_or(failure.unwrap_or(Failure::NoDirectory)));
        });
    }

    /// Reports a process that lives on, and returns the time that names the report.
    #[cfg(backend = "linux")]
    pub fn report_provisionally(
        &self,
        registers: &Registers,
        mut describe: impl FnMut(&mut Incident, &Plan),
    ) -> Option<Utc> {
        let (mut time, mut is_written) = (None, false);
        let describe = |incident: &mut Incident, plan: &Plan| {
            time = Some(incident.time);
            describe(incident, plan);
            time = incident.named_at.or(time);
        };
        self.report(Trigger::Live, registers, describe, |dir| is_written = dir.is_ok());
        time.filter(|_| is_written)
    }
}

/// Each of these returns why the reporter failed, if it did.
impl Workspace {
    fn report_snapshot(&mut self, plan: &Plan) -> Option<Failure> {
        let failure = launch::run_reporter(&mut self.incident, plan, &mut self.launch).err()?;
        // The raw record takes descriptors, which only the host's own call for a snapshot may do.
        if failure == Failure::Valgrind && !self.incident.announce && dispositions::catches_faults()
        {
            let trace = self.files.prepare(&self.incident, plan);
            self.files.write(&self.incident, plan, &trace, failure.reason());
        }
        Some(failure)
    }

    /// The raw record is of the growing thread. It comes first, since the kill may come at any time,
    /// unless a full report stands already.
    fn report_pressure(&mut self, plan: &Plan, pressure: &Pressure) -> Option<Failure> {
        let (thread, registers) = (self.incident.marked_thread, pressure.registers);
        let grower = Incident { thread, registers, ..self.incident };
        let is_wanted = !PRESSURE.is_full() && dispositions::catches_faults();
        let trace = is_wanted.then(|| self.files.prepare(&grower, plan));
        if let Some(trace) = &trace {
            self.files.write(&grower, plan, trace, Failure::NoMemory.reason());
        }
        let failure = self.files.while_reporter_runs(&grower, plan, trace.as_ref(), || {
            launch::run_reporter(&mut self.incident, plan, &mut self.launch)
        });
        if failure.is_none() {
            PRESSURE.set_full();
        }
        self.files.give_back_memory();
        failure
    }

    fn report_death(&mut self, plan: &Plan) -> Option<Failure> {
        os::make_room_for_files();
        self.incident.named_at = PRESSURE.hand_over();
        let incident = self.incident;
        let trace = self.files.prepare(&incident, plan);
        self.files.write(&incident, plan, &trace, "the reporter did not finish");
        provisional::withdraw_all();
        pressure::release_commit();
        self.files.while_reporter_runs(&incident, plan, Some(&trace), || {
            launch::run_reporter(&mut self.incident, plan, &mut self.launch)
        })
    }
}

impl Files {
    fn prepare(&mut self, incident: &Incident, plan: &Plan) -> Trace {
        guard::attempt(|| self.secrets.collect(&OwnMemory, &plan.landmarks, &plan.settings));
        Trace::of(&incident.registers)
    }

    fn write(&mut self, incident: &Incident, plan: &Plan, trace: &Trace, reason: &str) {
        let Self { secrets, dump, json, summary } = self;
        let record = RawRecord { incident, plan, trace, reason, secrets };
        guard::attempt(|| {
            json.truncate(0);
            record.json(json, false).ok();
            dump.write(incident, plan, secrets, json.as_bytes());
            json.truncate(0);
            record.json(json, true).ok();
            summary.truncate(0);
            record.summary(summary).ok();
            let files =
                [(DUMP, dump.as_bytes()), (SUMMARY, summary.as_bytes()), (JSON, json.as_bytes())];
            directory::publish(plan, incident, &files).ok();
        });
    }

    /// If the reporter fails, the raw record of `trace` gets the reason, and is announced.
    fn while_reporter_runs(
        &mut self,
        incident: &Incident,
        plan: &Plan,
        trace: Option<&Trace>,
        run: impl FnOnce() -> Result<(), Failure>,
    ) -> Option<Failure> {
        let (id, before) = (incident.id(), directory::version(plan, &incident.id()));
        let failure = run().err()?;
        let Some(trace) = trace else { return Some(failure) };
        if directory::version(plan, &id) == before {
            self.write(incident, plan, trace, failure.reason());
        }
        directory::tidy(plan, &id);
        if !incident.announce {
            return Some(failure);
        }
        let Self { secrets, summary, .. } = self;
        let record = RawRecord { incident, plan, trace, reason: failure.reason(), secrets };
        summary.truncate(0);
        record.brief(summary, directory::find(plan, &id).as_ref()).ok();
        with_hosts_descriptors(&mut || super::standard_error::announce(summary.as_bytes()));
        Some(failure)
    }

    /// For a process that lives on, and is short of memory.
    fn give_back_memory(&mut self) {
        /// No page is larger.
        const PAGE: usize = 64 << 10;
        let start = (&raw mut *self as usize).next_multiple_of(PAGE);
        // SAFETY: the pages lie inside `self`, whose parts are all set again before they are read.
        unsafe { os::discard_pages(start, size_of::<Self>().saturating_sub(2 * PAGE)) };
    }
}
