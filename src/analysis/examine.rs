//! From a process to [`Evidence`], whatever the source: walks the threads, then lets the hosts read.

use std::collections::BTreeMap;
use std::time::Instant;

use super::stuck::{Search, Subject};
use super::{Evidence, allocation, clash, exception, overflow};
use crate::hosts::{HostOptions, Inspection, Inspectors};
use crate::process::{Address, Isolation, Process, Registers, Thread};
use crate::report::{self, Kind, Missing, Report, Stuck};
use crate::symbols::Symbolizer;
use crate::unwind::{Stack, Unwinder};

/// What the source knows beyond the process's state, and what is wanted of it.
pub(crate) struct Request {
    pub crashed_thread: u64,
    /// Unless it is `Crashed`, the evidence may mark another thread than `crashed_thread`.
    pub subject: Subject,
    /// The cause as the signal alone tells it.
    pub kind: Kind,
    /// Stacks that need no walk, in the order of the threads. The list may end early.
    pub stacks: Vec<Option<Stack>>,
    /// When deep walks must end.
    pub deadline: Instant,
    /// Set if the first thread called `abort`: the address of `handle_alloc_error`, or zero.
    pub aborted: Option<Address>,
    pub options: HostOptions,
    /// The Erlang process of each stack that a check stored, as a term.
    pub related_processes: Vec<u64>,
}

/// The unwinder and the hosts' readers for one process.
pub(crate) struct Analyzer<'a> {
    process: Process<'a>,
    symbols: &'a Symbolizer,
    isolation: Isolation,
    unwinder: Unwinder<'a>,
    hosts: Inspectors,
    missing: Vec<Missing>,
}

impl<'a> Analyzer<'a> {
    /// Does the slow work, such as finding symbols. The process may still be running.
    pub fn new(process: Process<'a>, symbols: &'a Symbolizer, isolation: Isolation) -> Self {
        let mut missing = Vec::new();
        let hosts = Inspectors::prepare(&process, symbols, isolation, &mut missing);
        let unwinder = Unwinder::new(process, symbols);
        Self { process, symbols, isolation, unwinder, hosts, missing }
    }

    /// One stack for each of `threads`, which hold still even if the rest of the process does not.
    pub fn walk(&self, threads: &[Option<Registers>], deadline: Instant) -> Vec<Stack> {
        self.unwinder.walk(threads, self.hosts.bridge(), self.isolation, deadline)
    }

    /// The process is stopped meanwhile. The facts that this gives are the threads, the kind and what
    /// is missing, and a message only where it found a better cause.
    pub fn examine(&self, threads: &[Thread], mut request: Request) -> Evidence {
        request.stacks.resize_with(threads.len(), || None);
        let pairs = threads.iter().zip(&request.stacks);
        let registers: Vec<_> =
            pairs.map(|(thread, known)| thread.registers.filter(|_| known.is_none())).collect();
        let walked = request.stacks.iter_mut().zip(self.walk(&registers, request.deadline));
        let stacks: Vec<_> = walked.map(|(known, new)| known.take().unwrap_or(new)).collect();

        let Self { process, symbols, isolation, ref unwinder, ref hosts, ref missing } = *self;
        let Request { crashed_thread, subject, kind, aborted, options, .. } = request;
        let all: Vec<_> = threads.iter().map(|thread| thread.id).collect();
        let inspection = Inspection {
            process: &process,
            threads,
            stacks: &stacks,
            crashed_thread,
            suspects: &all,
            kind,
            options,
            related_processes: &request.related_processes,
            isolation,
        };
        // The hosts read more of the thread that leads, so they read again once it is known.
        let search = || {
            let findings = hosts.inspect(&inspection, &mut Vec::new());
            isolation.run(|| {
                Search::new(&process, threads, &stacks, &findings, symbols).run(
                    &subject,
                    crashed_thread,
                    kind,
                )
            })?
        };
        let (stuck, lead) = (subject != Subject::Crashed).then(search).flatten().unzip();
        let crashed_thread = lead.unwrap_or(crashed_thread);
        let suspects: Vec<_> = stuck.iter().flat_map(Stuck::waits).map(|it| it.thread).collect();
        let listed = list_threads(threads, crashed_thread);
        let mut facts = Report { kind, threads: listed, stuck, ..Report::default() };
        facts.missing =
            [unfinished_walks(threads, &stacks, crashed_thread), missing.clone()].concat();
        let crashed = threads.iter().zip(&stacks).find(|(thread, _)| thread.id == crashed_thread);
        facts.threads[0].stack = crashed
            .and_then(|(thread, stack)| overflow::stack_memory(&process, thread, stack, kind));
        if let Some((_, stack)) =
            crashed.filter(|_| matches!(kind, Kind::Segfault | Kind::BusError))
        {
            let clash = isolation.run(|| clash::find(&process, stack, symbols));
            facts.threads[0].facts.extend(clash.flatten());
        }
        let failure = aborted.and_then(|error_handler| {
            isolation.run(|| {
                allocation::failure(
                    &process,
                    threads.first()?,
                    stacks.first()?,
                    error_handler,
                    unwinder,
                    symbols,
                )
            })?
        });
        if let Some((message, size)) = failure {
            facts.memory.failed_allocation = size;
            (facts.kind, facts.message) = (Kind::OutOfMemory, message.to_owned());
        }
        if aborted.is_some() && facts.kind == Kind::Abort {
            let uncaught = || exception::uncaught(&process, stacks.first()?, symbols);
            facts.message = isolation.run(uncaught).flatten().unwrap_or_default();
        }
        let inspection =
            Inspection { crashed_thread, suspects: &suspects, kind: facts.kind, ..inspection };
        let findings = hosts.inspect(&inspection, &mut facts.missing);
        let mut evidence = Evidence { facts, stacks: BTreeMap::new(), findings };
        evidence.stacks.extend(all.iter().copied().zip(stacks));
        evidence
    }
}

/// A report's threads, with no frames yet. The crashed one, or else the first, leads and has registers.
pub(crate) fn list_threads(threads: &[Thread], crashed_thread: u64) -> Vec<report::Thread> {
    let describe =
        |it: &Thread| report::Thread { id: it.id, name: it.name.clone(), ..Default::default() };
    let mut listed: Vec<_> = threads.iter().map(describe).collect();
    let crashed = threads.iter().position(|thread| thread.id == crashed_thread).unwrap_or(0);
    let registers = threads[crashed].registers.iter().flat_map(Registers::named);
    listed[crashed].registers.extend(registers.map(|(name, value)| (name.into(), Address(value))));
    listed[crashed].crashed = true;
    listed[..=crashed].rotate_right(1);
    listed
}

/// The crashed thread's reason, and up to three of the others'.
fn unfinished_walks(threads: &[Thread], stacks: &[Stack], crashed_thread: u64) -> Vec<Missing> {
    let (mut crashed, mut others) = (None, BTreeMap::<String, u64>::new());
    for (thread, stack) in threads.iter().zip(stacks) {
        match &stack.cut_short {
            Some(why) if thread.id == crashed_thread => crashed = Some((why.clone(), None)),
            Some(why) => *others.entry(why.clone()).or_default() += 1,
            None => {}
        }
    }
    let others = others.into_iter().take(3).map(|(why, count)| (why, Some(count as usize)));
    let all = crashed.into_iter().chain(others);
    all.map(|(why, other_threads)| Missing::OuterFrames { other_threads, why }).collect()
}
