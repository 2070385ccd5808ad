//! Decides which holder took the memory, and whether the marked thread has to do with it.

use crate::report::{Blame, Holder, Kind, LOOSE_TERMS, MemoryFacts, PageFaults, Report, Thread};

const MIB: u64 = 1 << 20;
/// Bytes a second. Page faults at this pace fill much of a thread's time.
const FAST_GROWTH: u64 = 100 * MIB;

/// It runs after the hosts, which give the threads' facts.
pub(super) fn assign(report: &mut Report) {
    if !matches!(report.kind, Kind::OutOfMemory | Kind::MemoryPressure) {
        return;
    }
    if report.memory.is_held_outside() {
        report.memory.thread_in_doubt = true;
        return;
    }
    let (memory, thread) = (&report.memory, report.crashed_thread());
    // One request for more than a holder has is the asker's doing.
    let is_outweighed = |holder: &Holder| {
        memory.failed_allocation.is_some_and(|size| size > holder.bytes)
            && !thread.is_some_and(|thread| runs(thread, holder))
    };
    let chosen = choose(memory).filter(|&(index, _)| !is_outweighed(&memory.holders[index]));
    let holder = chosen.map(|(index, _)| &memory.holders[index]);
    let is_supported = thread.is_none_or(|thread| is_supported(report, thread, holder));
    report.memory.thread_in_doubt = !is_supported;
    if let Some((index, blame)) = chosen {
        report.memory.holders[index].blamed = Some(blame);
    }
}

/// The index of the holder to lead with, if the evidence singles one out.
fn choose(memory: &MemoryFacts) -> Option<(usize, Blame)> {
    let held = memory.held();
    let holders = || memory.holders.iter().enumerate();
    let grew = |holder: &Holder| holder.grew.unwrap_or(0).max(0) as u64;
    let growth = memory.compared_with.as_ref().map(|then| held.saturating_sub(then.bytes));
    let has_heap = |holder: &Holder| matches!(holder.kind.as_str(), "process" | "mailbox");
    // The VM's remainders also get what a process has just copied and not yet freed, and what the
    // sample of a long mailbox missed.
    let may_be_an_echo = |holder: &Holder| {
        let explains = |it: &Holder| {
            let may_be_its_copy = holder.name == LOOSE_TERMS && it.bytes >= holder.bytes / 2;
            has_heap(it) && (may_be_its_copy || grew(it) >= grew(holder) / 2)
        };
        holder.kind == "vm" && memory.holders.iter().any(explains)
    };
    // A hard worker's heap swings by megabytes, so a holder must have both the growth and some size.
    let grower = |part_of_growth: u64, part_of_all: u64| {
        let least = (growth? / part_of_growth).max(MIB);
        let large = holders().filter(|(_, holder)| holder.in_use >= held / part_of_all);
        let large = large.filter(|(_, holder)| !may_be_an_echo(holder));
        let (index, holder) = large.max_by_key(|(_, holder)| grew(holder))?;
        (grew(holder) >= least).then_some((index, Blame::Grew))
    };
    // The heaps that a process has outgrown stay resident for a while, and dwarf its own growth.
    let heap = || {
        // A heap takes its whole size, though it is half empty after a collection.
        let large = || holders().filter(|(_, it)| it.bytes.min(2 * it.in_use) >= held / 16);
        let (index, top) = large().max_by_key(|(_, holder)| grew(holder))?;
        let is_alone = large().all(|(_, it)| it.id == top.id || grew(it) <= grew(top) / 4);
        // A leak can be spread over many tables, each of them small.
        let tables = holders().filter(|(_, it)| matches!(it.kind.as_str(), "ets" | "binaries"));
        let spread = tables.filter_map(|(_, it)| it.grew).sum::<i64>().max(0) as u64;
        (has_heap(top) && is_alone && grew(top) >= MIB.max(top.in_use / 32).max(spread))
            .then_some((index, Blame::Grew))
    };
    // The collector copies a heap, which takes memory that no holder has yet.
    let collecting = |part_of_all: u64| {
        let found = holders().find(|(_, it)| it.collecting && it.in_use >= held / part_of_all);
        found.map(|(index, _)| (index, Blame::Collecting))
    };
    let largest = || {
        let (index, top) = holders().max_by_key(|(_, holder)| holder.in_use)?;
        let has_rival = holders().any(|(_, it)| it.id != top.id && it.in_use > top.in_use / 4);
        let least = if top.kind == "process" { held / 4 } else { held / 5 * 3 };
        let stands_out = !has_rival && top.in_use >= least && top.in_use > size_at_midlife(memory);
        (growth.is_none() && stands_out).then_some((index, Blame::Largest))
    };
    (grower(2, 16).or_else(heap))
        .or_else(|| collecting(8))
        .or_else(|| grower(8, 8))
        .or_else(|| growth.and_then(|_| collecting(16)))
        .or_else(largest)
}

/// A holder that is no larger may have been there all along, as a cache that is loaded at the start is.
fn size_at_midlife(memory: &MemoryFacts) -> u64 {
    let life = memory.growth.first().map_or(0, |first| first.milliseconds_before);
    let early = memory.growth.iter().take_while(|then| then.milliseconds_before > life / 2);
    early.last().map_or(0, |then| then.bytes)
}

/// Whether more than chance ties the marked thread to the memory.
fn is_supported(report: &Report, thread: &Thread, holder: Option<&Holder>) -> bool {
    let memory = &report.memory;
    let PageFaults { marked_thread, other_threads, growth } =
        memory.page_faults.unwrap_or_default();
    let is_in_nif = fact(thread, "nif").or(fact(thread, "context")).is_some();
    match (holder, report.kind) {
        (Some(holder), _) if runs(thread, holder) => true,
        (None, Kind::OutOfMemory) => true,
        (Some(holder), Kind::OutOfMemory) => {
            (holder.kind == "native" && is_in_nif)
                || memory.failed_allocation.is_none_or(|size| size >= memory.held() / 16)
        }
        (None, _) => {
            let gives_back = growth >= MIB && marked_thread / 2 > growth;
            memory.holders.is_empty() && !(gives_back && other_threads >= growth / 2)
        }
        // A scheduler runs many NIFs in turn. So a page fault must mean growth, whoever takes it, and
        // the thread must not have moved on since its last one.
        (Some(holder), _) => {
            let faults = marked_thread.saturating_add(other_threads);
            let all_are_kept = faults.saturating_sub(growth) <= growth / 8 + MIB / 4;
            let is_shared = fact(thread, "scheduler") == Some("normal");
            let is_taking = is_in_libc(thread) || (!is_shared && grows_fast(memory));
            // Even so, a NIF's scratch memory looks like growth until its call ends. And a slow
            // leak leaves a scheduler time for other NIFs, which are due after each pause of ours.
            let may_be_passing = is_shared
                && memory.compared_with.is_some()
                && !(memory.earlier_nif.as_deref() == fact(thread, "nif") && grows_fast(memory));
            holder.kind == "native" && is_in_nif && all_are_kept && is_taking && !may_be_passing
        }
    }
}

/// Whether the thread is running the holder's process, or its owner.
fn runs(thread: &Thread, holder: &Holder) -> bool {
    fact(thread, "erlang_process").is_some_and(|pid| holder.fact("erlang_process") == Some(pid))
}

fn fact<'a>(thread: &'a Thread, name: &str) -> Option<&'a str> {
    thread.facts.iter().find(|fact| fact.name == name).map(|fact| fact.value.as_str())
}

/// Where `malloc`, `memset` and `memcpy` are.
fn is_in_libc(thread: &Thread) -> bool {
    let module = thread.frames.first().and_then(|frame| frame.module.as_deref());
    module.is_some_and(|name| ["libc.", "libc-", "ld-musl"].iter().any(|it| name.starts_with(it)))
}

fn grows_fast(memory: &MemoryFacts) -> bool {
    let Some(now) = memory.growth.last() else { return false };
    let mut earlier = memory.growth.iter().rev();
    earlier.find(|then| then.bytes <= now.bytes / 8 * 7).is_some_and(|then| {
        (now.bytes - then.bytes) / then.milliseconds_before.max(1) >= FAST_GROWTH / 1000
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::samples::{crash, native};
    use crate::report::{Fact, MemorySample};

    /// Sizes are in MiB.
    fn holder(kind: &str, name: &str, in_use: u64, grew: Option<i64>) -> Holder {
        Holder {
            kind: kind.into(),
            name: name.into(),
            id: name.into(),
            bytes: in_use * MIB,
            in_use: in_use * MIB,
            grew: grew.map(|grew| grew << 20),
            facts: vec![Fact::new("erlang_process", name)],
            ..Holder::default()
        }
    }

    /// A VM of 400 MiB, up 40 where growth is known, whose marked thread runs `worker`.
    fn pressure(holders: &[Holder]) -> Report {
        let mut report = crash(Kind::MemoryPressure, "", Vec::new());
        report.threads[0].facts = vec![Fact::new("erlang_process", "worker")];
        let then = MemorySample { milliseconds_before: 900, bytes: 360 * MIB };
        report.memory = MemoryFacts {
            resident: [("anonymous".to_owned(), 400 * MIB)].into(),
            compared_with: holders.iter().any(|it| it.grew.is_some()).then_some(then),
            holders: holders.to_vec(),
            ..MemoryFacts::default()
        };
        report
    }

    fn verdict(mut report: Report) -> String {
        assign(&mut report);
        let blamed = report.memory.blamed().map(|it| format!("{} {:?}", it.name, it.blamed));
        let thread = if report.memory.thread_in_doubt { "" } else { ", thread" };
        blamed.unwrap_or_else(|| "not known".into()).replace("Some", "") + thread
    }

    #[test]
    fn growth_outweighs_size_and_hard_work() {
        let cache = |grew| holder("ets", "cache", 290, grew);
        let judge = |holders: &[Holder]| verdict(pressure(holders));
        let worker = |grew| holder("process", "worker", 12, Some(grew));
        let leak = holder("mailbox", "leak", 80, Some(30));
        assert_eq!(judge(&[cache(Some(0)), leak, worker(10)]), "leak (Grew)");
        assert_eq!(judge(&[cache(Some(0)), worker(11)]), "not known");
        assert_eq!(judge(&[cache(None), holder("ets", "leak", 80, None)]), "not known");
        assert_eq!(judge(&[cache(None), holder("ets", "small", 9, None)]), "cache (Largest)");
        let state = holder("process", "state", 40, Some(3));
        assert_eq!(judge(&[cache(Some(0)), state, worker(4)]), "state (Grew)");
        let copied = [holder("mailbox", "leak", 50, Some(26)), holder("vm", "rest", 28, Some(27))];
        assert_eq!(judge(&copied), "leak (Grew)");
        let beside_a_heap = |kind, name| {
            judge(&[holder(kind, "server", 42, Some(0)), holder("vm", name, 35, Some(23))])
        };
        assert_eq!(
            ["mailbox", "process"].map(|it| beside_a_heap(it, LOOSE_TERMS)),
            ["not known"; 2]
        );
        assert_eq!(beside_a_heap("process", "timers"), "timers (Grew)");
        let half_empty = Holder { bytes: 40 * MIB, ..holder("process", "state", 20, Some(3)) };
        assert_eq!(judge(&[cache(Some(0)), half_empty]), "state (Grew)");
        let shards = ["a", "b", "c", "d"].map(|name| holder("ets", name, 15, Some(2)));
        let server = [holder("process", "server", 40, Some(3))];
        assert_eq!(judge(&[&shards[..], &server].concat()), "not known");
        let collected = Holder { collecting: true, ..holder("process", "worker", 60, Some(0)) };
        assert_eq!(judge(&[cache(Some(0)), collected]), "worker (Collecting), thread");
    }

    #[test]
    fn the_largest_is_not_blamed_if_it_may_have_been_there_from_the_start() {
        let judge = |mib_after_start: u64| {
            let mut report = pressure(&[holder("ets", "table", 300, None)]);
            let sample =
                |(milliseconds_before, mib)| MemorySample { milliseconds_before, bytes: mib * MIB };
            report.memory.growth =
                [(9000, 30), (8000, mib_after_start), (0, 400)].map(sample).into();
            verdict(report)
        };
        assert_eq!([judge(340), judge(60)], ["not known", "table (Largest)"]);
    }

    #[test]
    fn a_nif_is_named_only_for_native_memory_and_if_no_pages_are_given_back() {
        let judge = |kind, grew, marked_thread| {
            let mut report = pressure(&[holder(kind, "leak", 200, Some(grew))]);
            report.threads[0].facts.push(Fact::new("nif", "m:f/0"));
            report.threads[0].frames = vec![native("memset", "libc.so.6")];
            let faults = PageFaults { marked_thread, other_threads: 0, growth: 20 * MIB };
            report.memory.page_faults = Some(faults);
            verdict(report)
        };
        assert_eq!(judge("native", 40, 21 * MIB), "leak (Grew), thread");
        assert_eq!([judge("native", 40, 30 * MIB), judge("ets", 40, 21 * MIB)], ["leak (Grew)"; 2]);
        assert_eq!(judge("native", 0, 21 * MIB), "not known");
    }

    #[test]
    fn a_nif_on_a_normal_scheduler_must_be_seen_twice_in_fast_growth() {
        let judge = |earlier_nif: Option<&str>, milliseconds| {
            let mut report = pressure(&[holder("native", "leak", 200, Some(40))]);
            report.threads[0].facts =
                vec![Fact::new("nif", "m:f/0"), Fact::new("scheduler", "normal")];
            report.threads[0].frames = vec![native("memset", "libc.so.6")];
            report.memory.earlier_nif = earlier_nif.map(str::to_owned);
            let sample =
                |(milliseconds_before, mib)| MemorySample { milliseconds_before, bytes: mib * MIB };
            report.memory.growth = [(milliseconds, 300), (0, 400)].map(sample).into();
            verdict(report)
        };
        assert_eq!(judge(Some("m:f/0"), 500), "leak (Grew), thread");
        assert_eq!(
            [judge(Some("m:g/0"), 500), judge(None, 500), judge(Some("m:f/0"), 5000)],
            ["leak (Grew)"; 3]
        );
    }

    #[test]
    fn a_failed_request_is_the_askers_doing_only_if_it_is_large() {
        let judge = |size| {
            let mut report = pressure(&[holder("ets", "cache", 350, None)]);
            (report.kind, report.memory.failed_allocation) = (Kind::OutOfMemory, Some(size));
            verdict(report)
        };
        assert_eq!([judge(MIB), judge(900 * MIB)], ["cache (Largest)", "not known, thread"]);
    }

    #[test]
    fn a_thread_that_frees_what_it_takes_is_doubted_if_another_explains_the_growth() {
        let judge = |marked_thread, other_threads| {
            let mut report = pressure(&[]);
            let faults = PageFaults { marked_thread, other_threads, growth: 20 * MIB };
            report.memory.page_faults = Some(faults);
            verdict(report)
        };
        assert_eq!(judge(500 * MIB, 20 * MIB), "not known");
        assert_eq!([judge(500 * MIB, 0), judge(5 * MIB, 15 * MIB)], ["not known, thread"; 2]);
    }
}
