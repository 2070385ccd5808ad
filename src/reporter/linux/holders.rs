//! Adds who holds the memory, and how that has changed since the report that this one replaces.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use crate::analysis::growth;
use crate::base::report::JSON;
use crate::handler::incident::Incident;
use crate::handler::{directory, os};
use crate::hosts::beam::Census;
use crate::process::{Address, Mapping, path_from};
use crate::report::{HOLDERS_OF_A_KIND, Holder, Kind, MALLOC, Report, SMALLEST_HOLDER};
use crate::reporter::{Reporter, Target};

/// Enough for hundreds of gigabytes, but not for the terabytes that some libraries reserve.
const LONGEST_PAGE_COUNT: Duration = Duration::from_millis(300);

/// A process that lives on need not be stopped for this.
pub(in crate::reporter) fn add(facts: &mut Report, reporter: &Reporter<'_>, incident: &Incident) {
    let Reporter { target, plan, symbols, isolation, .. } = *reporter;
    // The heap profile has put them there.
    let mut libraries = std::mem::take(&mut facts.memory.holders);
    if !matches!(incident.kind, Kind::OutOfMemory | Kind::MemoryPressure | Kind::Snapshot) {
        return;
    }
    target.forget_memory();
    let census = match isolation.run(|| Census::take(&target.modules, target.memory(), symbols)) {
        Some(Some(census)) => census,
        // Nothing measures the host's own share, so a list is only of use if it has much of the memory.
        Some(None) => {
            libraries.retain(|library| library.bytes >= facts.memory.held() / 3);
            if libraries.is_empty() {
                return;
            }
            Census::default()
        }
        None => return facts.lacks("who holds the memory: reading the VM failed or took too long"),
    };
    let Census { mut holders, totals, carriers, missing } = census;
    missing.into_iter().for_each(|text| facts.lacks(text));
    match carriers.and_then(|carriers| resident_outside(target, carriers)) {
        Some(bytes @ SMALLEST_HOLDER..) => holders.push(Holder::whole("native", MALLOC, bytes)),
        None if !totals.is_empty() => facts.lacks(
            "what NIFs hold by malloc and mmap: the pages outside the VM's allocators could not be counted",
        ),
        _ => {}
    }
    if cfg!(checks) {
        set_apart(libraries, &mut holders, facts.memory.held());
    }
    holders.sort_by_cached_key(|holder| !holder.bytes);
    (facts.memory.holders, facts.memory.totals) = (holders, totals);

    let Some(time) = incident.pressure.and_then(|pressure| pressure.earlier_report) else { return };
    let dir = directory::find(plan, &incident.id());
    if let Some(json) = dir.and_then(|dir| fs::read(path_from(dir.as_bytes()).join(JSON)).ok()) {
        growth::compare(&mut facts.memory, &json, incident.time.0.saturating_sub(time.0) / 1000);
    }
}

/// Lists the largest libraries, and takes their bytes out of the holders that they are a part of.
fn set_apart(mut libraries: Vec<Holder>, holders: &mut Vec<Holder>, held: u64) {
    let is_measured = !holders.is_empty();
    libraries.sort_by_cached_key(|library| !library.bytes);
    for mut library in libraries.into_iter().take(HOLDERS_OF_A_KIND) {
        // A block that was never written to is not in memory.
        match holders.iter_mut().find(|whole| library.fact("part_of") == Some(&whole.name)) {
            Some(whole) => {
                library.bytes = library.bytes.min(whole.bytes);
                whole.bytes -= library.bytes;
                whole.in_use = whole.bytes;
            }
            None if is_measured => continue,
            None => library.bytes = library.bytes.min(held),
        }
        holders.push(Holder { in_use: library.bytes, ..library });
    }
    holders.retain(|holder| holder.kind != "native" || holder.bytes >= SMALLEST_HOLDER);
}

/// The bytes in memory or in swap that are neither a file's nor in `carriers`.
fn resident_outside(target: &Target, mut carriers: Vec<Range<Address>>) -> Option<u64> {
    let pagemap = File::open(target.proc_dir.as_ref()?.join("pagemap")).ok()?;
    let give_up = Instant::now() + LONGEST_PAGE_COUNT;
    carriers.sort_by_cached_key(|range| range.start.0);
    let (mut carriers, mut bytes) = (carriers.into_iter().peekable(), 0);
    let (mut buffer, mut start) = (vec![0; 32 << 10], Address(0));
    for mapping in target.mappings.iter().filter(|it| is_private_memory(it)) {
        start = start.max(mapping.range.start);
        while start < mapping.range.end {
            let carrier = carriers.next_if(|carrier| carrier.start < mapping.range.end);
            let carrier = carrier.unwrap_or(mapping.range.end..mapping.range.end);
            bytes += resident(&pagemap, start..carrier.start, &mut buffer, give_up)?;
            start = start.max(carrier.end);
        }
    }
    Some(bytes)
}

fn is_private_memory(mapping: &Mapping) -> bool {
    let name = mapping.name.as_os_str().as_encoded_bytes();
    let unnamed = ["[", "/dev/zero", "/dev/shm/", "/memfd:", "/SYSV"];
    // The JIT's code is in a memfd of this name.
    let is_code = name.starts_with(b"/memfd:vmem");
    let is_anonymous = name.is_empty() || unnamed.iter().any(|it| name.starts_with(it.as_bytes()));
    mapping.writable && is_anonymous && !is_code
}

/// The top two bits of a page's entry say that it is present or swapped (`pagemap.rst`, Linux 6.1).
fn resident(
    pagemap: &File,
    range: Range<Address>,
    buffer: &mut [u8],
    give_up: Instant,
) -> Option<u64> {
    let (page, mut pages) = (os::page_size(), 0);
    let end = range.end.0 / page * 8;
    for offset in (range.start.0.div_ceil(page) * 8..end).step_by(buffer.len()) {
        let length = buffer.len().min((end - offset) as usize);
        let entries = &mut buffer[..length];
        pagemap.read_exact_at(entries, offset).ok().filter(|()| Instant::now() < give_up)?;
        let entries = entries.as_chunks().0.iter();
        pages += entries.filter(|&&entry| u64::from_ne_bytes(entry) >> 62 != 0).count() as u64;
    }
    Some(pages * page)
}
