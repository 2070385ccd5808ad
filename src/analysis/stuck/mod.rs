//! Finds the thread that is stuck in a process where none crashed, and follows what it waits for.

mod call;
pub(super) mod locks;
mod wait;
mod work;

use std::cmp::Reverse;

use self::wait::Waits;
use self::work::Work;
use crate::hosts::Findings;
use crate::process::{Process, Thread};
use crate::report::{Awaited, Kind, Related, Report, Stuck, Wait};
use crate::symbols::Symbolizer;
use crate::unwind::Stack;

const LONGEST_CHAIN: usize = 64;

/// Which thread a report is about.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Subject {
    /// The one that the request names.
    #[default]
    Crashed,
    /// That one asked for the report, and stays marked. A stuck one is named besides.
    Asker,
    /// The one that looks stuck. Failing that a running one, and the named one if it will do.
    Stuck,
    /// One of the threads whose calls are `overdue`. The `waiting` ones are part of the same hang.
    Hung { overdue: Vec<u64>, waiting: Vec<u64> },
}

/// The threads of one process, each with its stack and its work.
pub(super) struct Search<'a> {
    waits: Waits<'a>,
    stacks: &'a [Stack],
    work: Vec<Work>,
    is_beam: bool,
}

impl<'a> Search<'a> {
    pub fn new(
        process: &'a Process<'a>,
        threads: &'a [Thread],
        stacks: &'a [Stack],
        findings: &Findings,
        symbols: &'a Symbolizer,
    ) -> Self {
        let (work, is_beam) = work::of(process, threads, stacks, findings);
        Self { waits: Waits { process, threads, symbols }, stacks, work, is_beam }
    }

    /// Returns what is stuck, and the thread to mark. `named` is the request's. `None` if nothing was
    /// found, but not every thread could be read.
    pub fn run(&self, subject: &Subject, named: u64, kind: Kind) -> Option<(Stuck, u64)> {
        let stuck = match subject {
            Subject::Hung { overdue, waiting } => self.among_overdue(overdue, waiting),
            Subject::Asker => self.among_all(Some(named), false),
            _ => self.among_all(None, kind != Kind::Snapshot),
        };
        let is_read = |(thread, _): (&Thread, _)| thread.registers.is_some();
        (!stuck.chain.is_empty() || self.hosts_threads().all(is_read)).then_some(())?;
        let running = self.hosts_threads().filter(|(thread, _)| self.waits.is_running(thread));
        let running = running.max_by_key(|(thread, work)| (thread.id == named, work.has_own_code));
        let lead = stuck.chain.first().map(|wait| wait.thread).or(running.map(|(it, _)| it.id));
        Some((stuck, lead.filter(|_| *subject != Subject::Asker).unwrap_or(named)))
    }

    fn among_overdue(&self, overdue: &[u64], waiting: &[u64]) -> Stuck {
        let waits = |ids: &[u64]| ids.iter().filter_map(|&id| self.wait(id)).collect::<Vec<_>>();
        let stuck = self.lead_with_worst(&waits(overdue), false);
        self.with_others(Stuck { guess: false, ..stuck }, [waits(overdue), waits(waiting)].concat())
    }

    fn among_all(&self, asker: Option<u64>, was_killed: bool) -> Stuck {
        let at_work = self.hosts_threads().filter(|(thread, work)| {
            Some(thread.id) != asker && (work.is_in_call || work.has_own_code)
        });
        let mut waits: Vec<_> = at_work.filter_map(|(thread, _)| self.wait(thread.id)).collect();
        // An idle thread needs another to wake it. Where all wait so, none is idle.
        let is_standstill = asker.is_none()
            && waits.len() == self.hosts_threads().count()
            && waits.iter().all(|wait| wait.on.is_on_a_thread());
        waits.retain(|wait| is_standstill || self.may_be_stuck(wait));
        let mut stuck = self.lead_with_worst(&waits, was_killed);
        if stuck.guess || stuck.chain.is_empty() {
            stuck = self.any_deadlock().unwrap_or(stuck);
        }
        waits.retain(|wait| wait.on.is_lock());
        self.with_others(stuck, waits)
    }

    /// Also among threads that run no code of the user's.
    fn any_deadlock(&self) -> Option<Stuck> {
        let waits = self.hosts_threads().filter_map(|(thread, _)| self.wait(thread.id));
        waits.map(|wait| self.follow(&wait)).find(|stuck| stuck.deadlock)
    }

    fn may_be_stuck(&self, wait: &Wait) -> bool {
        use Awaited::{FileLock, LeanTask, Nothing, Read, Write};
        let is_busy = matches!(wait.on, Nothing | Read | Write | FileLock | LeanTask);
        // A NIF library's own threads may work or listen for as long as they like.
        self.work_of(wait.thread).is_in_call || wait.on.is_lock() || (is_busy && !self.is_beam)
    }

    fn lead_with_worst(&self, waits: &[Wait], was_killed: bool) -> Stuck {
        let rank = |stuck: &Stuck| {
            let (wait, last) = (&stuck.chain[0], &stuck.chain[stuck.chain.len() - 1]);
            let work = self.work_of(wait.thread);
            let is_in_cycle = last.owner == Some(wait.thread);
            // `heart` kills a VM for its normal schedulers, however long a dirty one waits.
            let stops_the_vm = was_killed && work.is_in_call && work.is_on_normal_scheduler;
            let urgency = match wait.on {
                on if on.is_lock() => 4,
                Awaited::Sleep if !self.sleeps_long(wait.thread) => 0,
                // Caught in one instant, a call that computes is more often honest than one that waits.
                Awaited::Nothing => 2,
                _ if work.is_in_call && work.has_own_code => 3,
                _ => 1,
            };
            let whose = (stops_the_vm, work.is_in_call, work.has_own_code);
            (is_in_cycle, !stuck.guess, whose, urgency, Reverse((work.place, wait.thread)))
        };
        waits.iter().map(|wait| self.follow(wait)).max_by_key(rank).unwrap_or_default()
    }

    /// Goes from owner to owner.
    fn follow(&self, first: &Wait) -> Stuck {
        let mut stuck = Stuck { chain: vec![first.clone()], guess: true, ..Stuck::default() };
        while let Some(owner) = stuck.chain.last().and_then(|wait| wait.owner) {
            stuck.deadlock = stuck.chain.iter().any(|wait| wait.thread == owner);
            stuck.guess = !stuck.deadlock && self.index_of(owner).is_some();
            match self.wait(owner).filter(|_| stuck.guess && stuck.chain.len() < LONGEST_CHAIN) {
                Some(next) => stuck.chain.push(next),
                None => break,
            }
        }
        stuck
    }

    fn with_others(&self, mut stuck: Stuck, mut others: Vec<Wait>) -> Stuck {
        // A task does not say which thread runs it, but it is one of these or none.
        if stuck.chain.last().is_some_and(|wait| wait.on == Awaited::LeanTask) {
            let busy = self.hosts_threads().filter(|(thread, work)| {
                (work.is_in_call || work.has_own_code) && self.waits.is_running(thread)
            });
            others.splice(..0, busy.filter_map(|(thread, _)| self.wait(thread.id)));
        }
        for wait in others {
            if stuck.waits().all(|known| known.thread != wait.thread) {
                stuck.others.push(wait);
            }
        }
        stuck
    }

    fn hosts_threads(&self) -> impl Iterator<Item = (&Thread, &Work)> {
        let is_ours = |it: &Thread| it.name.as_ref().is_some_and(|it| it.starts_with("lastgasp-"));
        self.waits.threads.iter().zip(&self.work).filter(move |(thread, _)| !is_ours(thread))
    }

    #[inline(never)]
    fn index_of(&self, id: u64) -> Option<usize> {
        self.waits.threads.iter().position(|thread| thread.id == id)
    }

    #[inline(never)]
    fn wait(&self, id: u64) -> Option<Wait> {
        let index = self.index_of(id)?;
        self.waits.of(&self.waits.threads[index], &self.stacks[index])
    }

    fn sleeps_long(&self, id: u64) -> bool {
        self.index_of(id).is_some_and(|index| self.waits.sleeps_long(&self.waits.threads[index]))
    }

    fn work_of(&self, id: u64) -> Work {
        self.index_of(id).map(|index| self.work[index]).unwrap_or_default()
    }
}

/// Adds the stacks of the locks' owners, once the threads have their frames.
pub(super) fn relate(report: &mut Report) {
    let Some(stuck) = &report.stuck else { return };
    for wait in stuck.waits() {
        let role = if wait.on.is_lock() { "holds_lock" } else { "joined" };
        let Some(owner) = report.threads.iter().find(|it| Some(it.id) == wait.owner) else {
            continue;
        };
        if !report.related.iter().any(|it| it.thread == owner.id && it.role == role) {
            let (facts, frames) = (owner.facts.clone(), owner.frames.clone());
            report.related.push(Related { role: role.into(), thread: owner.id, facts, frames });
        }
    }
}
