//! Who holds the memory: the head's lines, the advice, and the list.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::{Page, Style, beam, head, stack};
use crate::report::{
    Blame, Bytes, Fact, Holder, MemoryFacts, counted, fact_value, lead_index, shortened,
};

const LONGEST_NAME: usize = 80;
const LISTED: usize = 16;
/// In the order of `erlang:memory()`.
const TOTALS: [&str; 7] = ["total", "processes", "system", "atom", "binary", "code", "ets"];

/// Three lines at most.
pub(super) fn headline(page: &mut Page, memory: &MemoryFacts) {
    let Some(holder) = memory.blamed() else {
        let why = match memory.compared_with {
            Some(_) => "not known: no one holder explains the growth",
            None => "not known: size alone does not tell, and their growth has not been measured",
        };
        head::row(page, "Holder").add(Style::Doubt, why);
        return;
    };
    head::row(page, "Holder").add(Style::Cause, &title(holder));
    page.add(Style::Normal, &format!(": {}", size(holder)));
    match (holder.blamed, holder.grew, &memory.compared_with) {
        (Some(Blame::Grew), Some(grew), Some(then)) => {
            let span = seconds(then.milliseconds_before);
            page.add(Style::Normal, &format!("; {} in the last {span}", change(grew)))
        }
        (Some(Blame::Collecting), ..) => {
            page.add(Style::Normal, "; the garbage collector was making a copy of it")
        }
        (Some(Blame::Outside), ..) => page.add(Style::Normal, ", outside this process"),
        _ => page.add(Style::Doubt, "; it is the largest, and its growth is not known"),
    };
    if let Some(origin) = origin(holder) {
        head::row(page, "").add(Style::Normal, &origin);
    }
    // The thread's lines say it better.
    if let Some(lead) = lead_index(&holder.frames).filter(|_| memory.thread_in_doubt) {
        stack::describe(head::row(page, "").add(Style::Normal, "in "), &holder.frames[lead], false);
    }
}

pub(super) fn advice(crash: &Crash<'_>) -> Diagnosis {
    let Some(holder) = crash.report.memory.blamed() else {
        return advise("Look through the list under Holders below, or raise the limit.");
    };
    advise(match holder.kind.as_str() {
        "mailbox" => {
            "It is sent messages faster than it takes them. Find what blocks it or what it never matches, or slow the senders."
        }
        "process" => {
            "Look for state or recursion that grows without bound. The flag `max_heap_size` would stop it before the node."
        }
        "binaries" => {
            "Look for binaries that it keeps, or keeps small parts of. If it is seldom collected, have it hibernate."
        }
        "processes" => "Look for processes that are started and never end.",
        "ets" => "Look for objects that are inserted and never deleted.",
        "ets_tables" => "Look for tables that are made and never deleted.",
        "persistent_term" => "Look for persistent terms that are put and never erased.",
        "neighbour" => {
            "Look at what shares the limit: run fewer processes at once, or raise the limit."
        }
        "kernel" => "Look for pipes and sockets that fill up and are never read or closed.",
        "files" => "Look for files that pile up on a tmpfs, such as /dev/shm or /tmp.",
        "native" if holder.fact("library").is_some() => {
            "Look for memory that this library never frees. Its stacks are under Heap below."
        }
        "native" => {
            let hint = match crash.report.memory.heap.is_empty() {
                true => " LASTGASP_HEAP_PROFILE=on shows where they allocate.",
                false => "",
            };
            return advise(match shortened(&beam::foreign_nifs(crash).join(", "), 200).as_str() {
                "" => {
                    "No NIF from outside OTP was found. Suspect a port's queue or a driver.".into()
                }
                nifs => format!(
                    "Look for memory that is never freed, in the NIFs that are not OTP's: {nifs}.{hint}"
                ),
            });
        }
        _ => "Look for timers, monitors, ports or atoms that are made and never released.",
    })
}

pub(super) fn write(page: &mut Page, memory: &MemoryFacts) {
    let growth = match &memory.compared_with {
        Some(then) => format!("(size, and change in {})", seconds(then.milliseconds_before)),
        None => "(seen once, so their growth is not known)".to_owned(),
    };
    page.section("Holders", &growth);
    let total = |name: &&str| Some(format!("{name} {}", Bytes(*memory.totals.get(*name)?)));
    if let Some(totals) = TOTALS.iter().filter_map(total).reduce(|all, it| format!("{all}, {it}")) {
        page.line(Style::Faint, "erlang:memory()  ").add(Style::Normal, &totals);
    }
    let is_listed = |(index, holder): &(usize, &Holder)| *index < LISTED || holder.blamed.is_some();
    for (_, holder) in memory.holders.iter().enumerate().filter(is_listed) {
        let change = holder.grew.map_or(String::new(), |grew| format!("{:>16}", change(grew)));
        page.line(Style::Normal, &format!("{:>10}{change}  ", Bytes(holder.bytes)));
        page.add(holder.blamed.map_or(Style::Normal, |_| Style::Cause), &title(holder));
        for detail in contents(holder).into_iter().chain(origin(holder)) {
            page.add(Style::Normal, &format!(", {detail}"));
        }
        if let Some(lead) = lead_index(&holder.frames) {
            stack::describe(page.add(Style::Normal, ", in "), &holder.frames[lead], false);
        }
    }
}

fn title(holder: &Holder) -> String {
    let name = spelled(&holder.name);
    let process = process(holder).unwrap_or_else(|| name.clone());
    match holder.kind.as_str() {
        "process" => format!("the heap of process {process}"),
        "mailbox" => format!("the mailbox of process {process}"),
        "binaries" => format!("the binaries of process {process}"),
        "processes" => format!("many processes started as {name}"),
        "ets" => format!("ETS table {name}"),
        "ets_tables" => format!("many ETS tables named {name}"),
        "neighbour" if name.ends_with(')') => format!("the neighbour {name}"),
        "native" if holder.fact("library").is_some() => format!("native memory of {name}"),
        "native" => format!("native memory ({name})"),
        _ => name,
    }
}

fn size(holder: &Holder) -> String {
    let size = Bytes(holder.bytes).to_string();
    contents(holder).into_iter().fold(size, |text, detail| format!("{text}, {detail}"))
}

fn contents(holder: &Holder) -> Vec<String> {
    let count = holder.count.map(|count| match holder.kind.as_str() {
        "mailbox" => counted(count, "message"),
        "process" => counted(count, "waiting message"),
        "ets" => counted(count, "object"),
        "ets_tables" => counted(count, "table"),
        _ => format!("{count} of them"),
    });
    let binaries = holder.binaries.filter(|&bytes| bytes > holder.bytes / 10);
    let binaries = binaries.map(|bytes| format!("about {} of it in binaries", Bytes(bytes)));
    [count, binaries].into_iter().flatten().collect()
}

/// A table's owner, or what a process was started as.
fn origin(holder: &Holder) -> Option<String> {
    let started = holder.fact("started_as").or(holder.fact("initial_call"));
    // Every fun that is spawned starts so.
    let started = started.filter(|&call| call != "erlang:apply/2").map(spelled);
    match (holder.kind.as_str(), started) {
        ("ets", Some(call)) if holder.fact("registered_name").is_none() => {
            Some(format!("owned by process {}, started as {call}", process(holder)?))
        }
        ("ets" | "ets_tables", _) => Some(format!("owned by process {}", process(holder)?)),
        ("processes", _) => Some(format!("such as {}", process(holder)?)),
        (_, call) => Some(format!("started as {}", call?)),
    }
}

fn process(holder: &Holder) -> Option<String> {
    let pid = holder.fact("erlang_process")?;
    let name = holder.fact("registered_name");
    Some(name.map_or_else(|| pid.to_owned(), |name| format!("{} {pid}", spelled(name))))
}

fn spelled(name: &str) -> String {
    shortened(&fact_value(&Fact::new("", name)), LONGEST_NAME)
}

fn change(grew: i64) -> String {
    match grew {
        0 => "no growth".to_owned(),
        1.. => format!("up {}", Bytes(grew.unsigned_abs())),
        _ => format!("down {}", Bytes(grew.unsigned_abs())),
    }
}

fn seconds(milliseconds: u64) -> String {
    format!("{}.{:02} s", milliseconds / 1000, milliseconds % 1000 / 10)
}
