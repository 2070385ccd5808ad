//! How much memory the process had, how it grew, and who holds it.

use super::{Page, Style, head, holders, stack};
use crate::report::{
    Bytes, HeapStack, Holder, Kind, MemoryFacts, MemoryLimit, MemorySample, Report, counted,
    lead_index,
};

const GROWTH_ROWS: usize = 8;
const BAR_WIDTH: u128 = 40;
const HEAP_STACKS: usize = 5;
const HEAP_FRAMES: usize = 5;

/// The size of a failed allocation that would not fit even if nothing else were held.
pub(super) fn absurd_request(memory: &MemoryFacts) -> Option<u64> {
    const BEYOND_ANY_MACHINE: u64 = 1 << 46;
    let most = memory.limit.as_ref().map_or(BEYOND_ANY_MACHINE, |limit| limit.bytes);
    memory.failed_allocation.filter(|&size| size >= most)
}

/// Whether an allocation that may have been large failed with most of the room still free.
pub(super) fn is_far_from_limit(memory: &MemoryFacts) -> bool {
    let resident = memory.resident.values().copied().reduce(u64::saturating_add);
    memory.limit.as_ref().is_some_and(|limit| {
        let is_under = |part| limit.used.or(resident).is_some_and(|used| used < limit.bytes / part);
        match memory.failed_allocation {
            // After a failure glibc reserves 64 MiB for another arena, which counts as used.
            Some(size) => size > limit.bytes / 2 && is_under(4),
            None => is_under(8),
        }
    })
}

/// The head's lines on who holds the memory. Returns whether there were any.
pub(super) fn headline(page: &mut Page, report: &Report) -> bool {
    let memory = &report.memory;
    if absurd_request(memory).is_some() {
        return false;
    }
    let site = heaviest_site(memory).and_then(|top| Some((top, lead_index(&top.frames)?)));
    let is_open = !memory.holders.is_empty() && report.kind == Kind::MemoryPressure;
    let has_holder = memory.blamed().is_some() || (is_open && site.is_none());
    if has_holder {
        holders::headline(page, memory);
    }
    if let Some((top, lead)) = site {
        let row = head::row(page, if has_holder { "" } else { "Holder" });
        row.add(Style::Normal, &format!("about {} from ", Bytes(top.bytes)));
        stack::describe(page, &top.frames[lead], false);
    }
    has_holder || site.is_some()
}

/// The top of the heap profile, unless the memory is seen to be elsewhere.
pub(super) fn heaviest_site(memory: &MemoryFacts) -> Option<&HeapStack> {
    let Some(holder) = memory.blamed() else {
        let all = memory.heap.iter().fold(0, |sum: u64, stack| sum.saturating_add(stack.bytes));
        return memory.heap.first().filter(|top| match memory.holders.is_empty() {
            true => all >= memory.held() / 8,
            false => top.bytes >= memory.held() / 2,
        });
    };
    // A library that is listed by itself is cleared, unless it grew along with the holder.
    let is_suspect = |stack: &&HeapStack| {
        let modules = stack.frames.iter().filter_map(|frame| frame.module.as_deref());
        let name = Holder::library_among(modules);
        let is_own = |it: &Holder| name.is_some() && it.fact("library") == name;
        let grew_too = |it: &Holder| it.grew > holder.grew.map(|grew| grew / 8);
        let mut listed = memory.holders.iter().filter(|it| is_own(it)).peekable();
        match holder.fact("library") {
            Some(_) => is_own(holder),
            None => listed.peek().is_none() || listed.any(grew_too),
        }
    };
    let top = memory.heap.iter().find(is_suspect);
    top.filter(|top| holder.kind == "native" && top.bytes >= holder.bytes / 4)
}

pub(super) fn limit(page: &mut Page, memory: &MemoryFacts) {
    if let Some(limit) = &memory.limit {
        head::row(page, "Limit").add(Style::Normal, &describe(limit));
    }
}

pub(super) fn write(page: &mut Page, memory: &MemoryFacts) {
    holders::write(page, memory);
    page.section("Memory", "");
    let resident = memory.resident.iter().map(|(kind, &bytes)| format!("{} {kind}", Bytes(bytes)));
    let rows = [
        (
            "failed allocation",
            memory.failed_allocation.map(|n| format!("{} ({n} bytes)", Bytes(n))),
        ),
        ("limit", memory.limit.as_ref().map(describe)),
        ("resident", resident.reduce(|list, next| format!("{list}, {next}"))),
    ];
    super::facts::optional_rows(page, &rows);
    growth(page, &memory.growth);
    if !memory.largest_mappings.is_empty() {
        page.line(Style::Faint, "largest mappings (size, resident, start)");
    }
    for mapping in &memory.largest_mappings {
        let resident = mapping.resident.map_or("?".to_owned(), |bytes| Bytes(bytes).to_string());
        let (size, name) = (Bytes(mapping.size), mapping.name.as_deref().unwrap_or("anonymous"));
        page.line(Style::Normal, &format!("{size:>12} {resident:>10}  {}  {name}", mapping.start));
    }

    page.section("Heap", "(live allocations, estimated from samples)");
    for holder in memory.heap.iter().take(HEAP_STACKS) {
        let allocations = counted(holder.allocations, "allocation");
        page.line(Style::Cause, &format!("about {} in {allocations}", Bytes(holder.bytes)));
        let from_lead = holder.frames.iter().skip(lead_index(&holder.frames).unwrap_or(0));
        for frame in from_lead.filter(|frame| !frame.machinery).take(HEAP_FRAMES) {
            stack::describe(page.line(Style::Normal, "      "), frame, false);
        }
    }
    if let Some(rest @ [_, ..]) = memory.heap.get(HEAP_STACKS..) {
        let bytes = Bytes(rest.iter().fold(0, |sum: u64, holder| sum.saturating_add(holder.bytes)));
        let stacks = counted(rest.len() as u64, "more stack");
        page.line(Style::Faint, &format!("({bytes} in {stacks}: see `lastgasp heap`)"));
    }
}

fn describe(limit: &MemoryLimit) -> String {
    let used = limit.used.map_or(String::new(), |used| format!("{} used of ", Bytes(used)));
    format!("{used}{}, set by {}", Bytes(limit.bytes), limit.name)
}

/// Samples spread evenly from the first to the last, as bars.
fn growth(page: &mut Page, samples: &[MemorySample]) {
    let Some(peak @ 1..) = samples.iter().map(|sample| sample.bytes).max() else { return };
    page.line(Style::Faint, "growth");
    let rows = samples.len().min(GROWTH_ROWS);
    for row in 0..rows {
        let sample = &samples[row * (samples.len() - 1) / (rows - 1).max(1)];
        let (seconds, rest) =
            (sample.milliseconds_before / 1000, sample.milliseconds_before % 1000);
        let bar = "#".repeat((u128::from(sample.bytes) * BAR_WIDTH / u128::from(peak)) as usize);
        let row = format!("{seconds:6}.{rest:03} s before {:>10}  {bar}", Bytes(sample.bytes));
        page.line(Style::Normal, &row);
    }
}
