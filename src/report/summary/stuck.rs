//! What the head says of a stuck thread: whether it spins or waits, on what, and who holds that.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::head::row;
use super::{Page, Style, threads};
use crate::report::{
    Awaited, Frame, Kind, Language, Report, Stuck, Thread, Wait, counted, fact_value, frame_name,
    frame_place, lead_index, shortened,
};

/// What the head has left when all its other rows are there.
const MOST_ROWS: usize = 5;

pub(super) fn write(page: &mut Page, report: &Report) {
    let Some(stuck) = &report.stuck else { return };
    if stuck.chain.is_empty() {
        row(page, "Stuck").add(Style::Normal, "no thread looks stuck");
        return;
    }
    let mut rows: Vec<_> = verdict(stuck).into_iter().collect();
    rows.extend(stuck.chain.iter().map(|wait| sentence(report, wait)));
    let mut others: Vec<_> = stuck.others.iter().collect();
    while let Some(&first) = others.first() {
        let is_same = |it: &&Wait| {
            it.thread == first.thread || (first.address.is_some() && it.address == first.address)
        };
        let group: Vec<_>;
        (group, others) = others.into_iter().partition(is_same);
        let text = match group.len() {
            1 => sentence(report, first),
            2 => format!("{}, as does 1 more", sentence(report, first)),
            count => format!("{}, as do {} more", sentence(report, first), count - 1),
        };
        rows.push(format!("also, {text}"));
    }
    if rows.len() > MOST_ROWS {
        // A long chain keeps its end, where the cause is.
        let end = usize::from(stuck.deadlock) + stuck.chain.len();
        let last = (end >= MOST_ROWS).then(|| rows.remove(end - 1));
        rows.truncate(MOST_ROWS - 1 - usize::from(last.is_some()));
        rows.push("(more threads are part of this: see `stuck` in report.json)".to_owned());
        rows.extend(last);
    }
    for (index, text) in rows.iter().enumerate() {
        let label = [if stuck.guess { "Stuck?" } else { "Stuck" }, ""][index.min(1)];
        row(page, label).add(Style::Cause, text);
    }
}

fn verdict(stuck: &Stuck) -> Option<String> {
    let owner = stuck.chain.last().filter(|_| stuck.deadlock)?.owner?;
    let cycle = stuck.chain.iter().map(|wait| wait.thread).skip_while(|&id| id != owner);
    let ids: Vec<_> = cycle.chain([owner]).map(|id| id.to_string()).collect();
    Some(match ids.len() - 1 {
        0 | 1 => format!("deadlock of thread {owner} with itself"),
        count => {
            let (threads, cycle) = (counted(count as u64, "thread"), ids.join(" -> "));
            format!("deadlock of {threads}, each waiting for the next: {}", shortened(&cycle, 100))
        }
    })
}

/// Such as `thread 7 "worker", in debit at bank.c:14, waits for the mutex at 0x10, held by thread 8`.
fn sentence(report: &Report, wait: &Wait) -> String {
    let thread = report.threads.iter().find(|thread| thread.id == wait.thread);
    let who = thread.map_or_else(|| wait.thread.to_string(), who_and_where);
    let lock = |noun: &str| {
        let lock = wait.address.map_or(format!("a {noun}"), |at| format!("the {noun} at {at}"));
        let holder = match wait.owner {
            None if wait.on == Awaited::RwLock => "whose holders are not recorded".to_owned(),
            None => "which records no owner".to_owned(),
            Some(id) if id == wait.thread => "which it holds itself".to_owned(),
            Some(id) if report.threads.iter().any(|it| it.id == id) => {
                format!("held by thread {id}")
            }
            Some(id) => format!("held by thread {id}, which has exited or is in another process"),
        };
        format!("waits for {lock}, {holder}")
    };
    let file = match (wait.descriptor, &wait.file_type) {
        (Some(number), Some(kind)) => format!("a {kind} (descriptor {number})"),
        (Some(number), None) => format!("descriptor {number}"),
        (None, _) => "a descriptor".to_owned(),
    };
    let what = match (wait.on, wait.owner) {
        (Awaited::Nothing, _) => "is running: it spins or computes".into(),
        (Awaited::Mutex, _) => lock("mutex"),
        (Awaited::RwLock, _) => lock("read-write lock"),
        (Awaited::Lock, _) => lock("lock"),
        (Awaited::Thread, Some(id)) => format!("waits to join thread {id}"),
        (Awaited::Thread, None) => "waits to join a thread".into(),
        (Awaited::Condition, _) => "waits on a condition variable".into(),
        (Awaited::Semaphore, _) => "waits on a semaphore".into(),
        (Awaited::Channel, _) => "waits on a channel".into(),
        (Awaited::LeanTask, _) => "waits for a Lean task or promise".into(),
        (Awaited::Futex, _) => "waits for another thread to wake it (a futex)".into(),
        (Awaited::Read, _) => format!("waits to read from {file}"),
        (Awaited::Write, _) => format!("waits to write to {file}"),
        (Awaited::Connection, _) => format!("waits for a connection on {file}"),
        (Awaited::FileLock, _) => format!("waits for a lock on {file}"),
        (Awaited::Poll, _) => "waits in poll or select".into(),
        (Awaited::Sleep, _) => "waits in a sleep".into(),
        (Awaited::Child, _) => "waits for a child process".into(),
        (Awaited::Signal, _) => "waits for a signal".into(),
        (Awaited::Unknown, _) => "waits in the kernel".into(),
    };
    format!("thread {who} {what}")
}

fn who_and_where(thread: &Thread) -> String {
    const NAMES: [&str; 4] = ["erlang_process", "registered_name", "elaborating", "checking"];
    let facts = thread.facts.iter().filter(|fact| NAMES.contains(&&*fact.name));
    let owner = facts.map(fact_value).collect::<Vec<_>>().join(" ");
    let mut text = threads::label(thread);
    if !owner.is_empty() {
        text += &format!(" ({})", shortened(&owner, 80));
    }
    let Some(lead) = lead_index(&thread.frames).map(|index| &thread.frames[index]) else {
        return text;
    };
    let mut named = lead.clone();
    super::lean::name_for_user(&mut named);
    text += &format!(" in {}", place(&named));
    // The marked thread's caller has a row of its own.
    let is_caller =
        |it: &&Frame| it.language == Language::Erlang && it.own_code && it.line.is_some();
    match thread.frames.iter().find(is_caller).filter(|&it| !thread.crashed && it != lead) {
        Some(caller) => format!("{text}, from {},", place(caller)),
        None => text,
    }
}

/// Without the file's directory, since a row says much else.
fn place(frame: &Frame) -> String {
    let name = shortened(&frame_name(frame), 80);
    match frame_place(frame) {
        Some(place) => format!("{name} at {}", place.rsplit('/').next().unwrap_or_default()),
        None => name,
    }
}

/// A snapshot in which nothing is stuck is left to the general rule.
pub(super) fn applies(crash: &Crash<'_>) -> bool {
    let stuck = crash.report.stuck.as_ref();
    stuck.is_some_and(|stuck| !stuck.chain.is_empty() || !crash.is(Kind::Snapshot))
}

pub(super) fn diagnose(crash: &Crash<'_>) -> Diagnosis {
    let stuck = crash.report.stuck.as_ref();
    let Some((stuck, last)) = stuck.and_then(|it| Some((it, it.chain.last()?))) else {
        return advise(match crash.report.kind {
            Kind::Hang if crash.is_under("beam") => {
                "No NIF is at work. Look for a `receive` or a call that never returns: Erlang's waits are not seen here."
            }
            Kind::Hang => "No thread is at work. Find what should wake the one above.",
            _ => "The signal was sent, not caused by an instruction. Find out who sent it.",
        });
    };
    advise(match last.on {
        _ if last.owner == Some(last.thread) => {
            "Release the lock before taking it again: look for a path that returns without unlocking."
        }
        _ if stuck.deadlock => {
            "Take these locks in the same order everywhere, and hold none while waiting for a thread."
        }
        _ if stuck.guess && crash.is(Kind::Snapshot) => {
            "This is a guess from one instant. Take another snapshot: a stack that has not moved is stuck."
        }
        _ if last.owner.is_some() => {
            "Look for a path that ends a thread, or forks, with this lock held."
        }
        on if on.is_lock() => "Look in the other threads' stacks for one that has taken this lock.",
        Awaited::Nothing => {
            "Look for a loop here that never ends, or an input far larger than expected."
        }
        Awaited::LeanTask => "Find what should finish that task or resolve that promise.",
        _ if stuck.chain.len() > 1 => "Find out why the last of these threads does not go on.",
        _ => "Find what should end this wait, or give it a timeout.",
    })
}
