//! The threads that did not crash, grouped by identical stack.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Options, Page, Style, facts, stack};
use crate::report::{Frame, Report, Thread, counted, fact_value};

const MOST_GROUPS: usize = 40;
const MOST_NAMED_IN_GROUP: usize = 6;
const FRAMES: usize = 24;

pub(super) fn label(thread: &Thread) -> String {
    match &thread.name {
        Some(name) => format!("{} \"{name}\"", thread.id),
        None => thread.id.to_string(),
    }
}

/// The stacks that explain the cause, each in a section of its own.
pub(super) fn related(page: &mut Page, report: &Report, options: Options) {
    let is_shown_above = |related: &&crate::report::Related| {
        related.role == "holds_lock"
            && report.crashed_thread().is_some_and(|it| it.id == related.thread)
    };
    for related in report.related.iter().filter(|related| !is_shown_above(related)) {
        let thread = report.threads.iter().find(|thread| thread.id == related.thread);
        let thread = thread.map_or_else(|| related.thread.to_string(), label);
        page.section("Related", &format!("({}) thread {thread}", related.role.replace('_', " ")));
        facts::host_facts(page, &related.facts);
        stack::write(page, &related.frames, FRAMES, options.all_frames);
    }
}

pub(super) fn others(page: &mut Page, report: &Report, options: Options) {
    let all = report.memory.thread_in_doubt;
    let threads: Vec<_> = report.threads.iter().filter(|thread| all || !thread.crashed).collect();
    page.section(if all { "Threads" } else { "Other threads" }, &format!("({})", threads.len()));
    let (groups, most, room) = match options.all_threads {
        true => (threads.iter().map(|&thread| vec![thread]).collect(), usize::MAX, usize::MAX - 1),
        false if options.all_groups => (grouped(&threads), usize::MAX, usize::MAX - 1),
        false => (grouped(&threads), MOST_GROUPS, FRAMES),
    };
    for (index, group) in groups.iter().take(most).enumerate() {
        if index > 0 {
            page.line(Style::Normal, "");
        }
        heading(page, group);
        stack::write(page, &group[0].frames, room, options.all_frames);
    }
    if groups.len() > most {
        let rest =
            counted(groups[most..].iter().map(Vec::len).sum::<usize>() as u64, "more thread");
        page.line(Style::Faint, &format!("({rest}: see `lastgasp show --all-threads`)"));
    }
}

/// Groups that run the user's code come first.
fn grouped<'a>(threads: &[&'a Thread]) -> Vec<Vec<&'a Thread>> {
    let (mut groups, mut indexes) = (Vec::<Vec<&Thread>>::new(), BTreeMap::<String, u64>::new());
    for &thread in threads {
        let is_same = |(one, other): (&Frame, &Frame)| identity(one) == identity(other);
        if let Some(group) = groups.last_mut()
            && group[0].frames.len() == thread.frames.len()
            && group[0].frames.iter().zip(&thread.frames).all(is_same)
        {
            group.push(thread);
            continue;
        }
        let mut key = String::new();
        for frame in &thread.frames {
            let (address, line) = (frame.address.unwrap_or_default(), frame.line.unwrap_or(0));
            let name = crate::report::frame_name(frame);
            writeln!(key, "{name} {line} {address} {} {}", frame.repeat, frame.guess).ok();
        }
        let index = *indexes.entry(key).or_insert(groups.len() as u64) as usize;
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(thread);
    }
    let runs_own_code = |group: &Vec<&Thread>| group[0].frames.iter().any(|frame| frame.own_code);
    let (mut own, rest): (Vec<_>, Vec<_>) = groups.into_iter().partition(runs_own_code);
    own.extend(rest);
    own
}

/// All that a frame's line in a group's key is made from.
fn identity(it: &Frame) -> impl PartialEq {
    (&it.function, &it.module, it.language, it.offset, it.address, it.line, it.repeat, it.guess)
}

fn heading(page: &mut Page, group: &[&Thread]) {
    let named = &group[..group.len().min(MOST_NAMED_IN_GROUP)];
    let labels = named.iter().map(|thread| label(thread)).collect::<Vec<_>>().join(", ");
    page.line(
        Style::Normal,
        &match (group.len(), group.len() - named.len()) {
            (1, _) => format!("Thread {labels}"),
            (count, 0) => format!("{count} threads: {labels}"),
            (count, more) => format!("{count} threads: {labels} and {more} more"),
        },
    );
    for thread in named.iter().filter(|thread| !thread.facts.is_empty()) {
        let facts =
            thread.facts.iter().map(|f| format!("{}: {}", f.name.replace('_', " "), fact_value(f)));
        let owner = if group.len() > 1 { format!("{}: ", thread.id) } else { String::new() };
        page.line(Style::Faint, &format!("  {owner}{}", facts.collect::<Vec<_>>().join("; ")));
    }
}
