//! Heap dumps in the `heap_v2` format of jemalloc 4 and 5 ("HEAP PROFILE FORMAT" in its manual).

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::libraries::{Namer, modules};
use super::profile::{Profile, Side};
use crate::analysis::heap::is_allocator;
use crate::cli::{Context, Progress, Result, input, warn};
use crate::process::Address;

const LARGEST_FILE: u64 = 128 << 20;
const MOST_ADDRESSES: usize = 500_000;
const MAPS_HEADING: &str = "MAPPED_LIBRARIES:";

/// Whether the file starts as a heap dump does, of any version.
pub(super) fn is_dump(path: &Path) -> bool {
    let mut start = [0; 4];
    input::open(path, u64::MAX).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"heap"
}

pub(super) fn read(
    path: &Path,
    symbol_dirs: &[PathBuf],
    side: Side,
    profile: &mut Profile,
) -> Result {
    let bytes = input::read(path, LARGEST_FILE).about(path)?;
    let dump = Dump::split(&bytes).about(path)?;
    let mut namer = Namer::new(modules(dump.maps).about(path)?, symbol_dirs)?;

    let progress = Progress::start("Naming frames", None);
    // For each address, its calls and whether they are inside the allocator.
    let mut named = HashMap::<Address, Vec<(u32, bool)>>::new();
    let added = dump.for_each_stack(|addresses, bytes, allocations| {
        let mut calls = Vec::new();
        for &address in addresses {
            let frames = named.entry(address).or_insert_with(|| {
                let frames = namer.frames(address);
                frames.iter().map(|frame| (profile.call(frame), is_allocator(frame))).collect()
            });
            for &(call, in_allocator) in frames.iter() {
                if in_allocator { calls.clear() } else { calls.push(call) }
            }
            if named.len() > MOST_ADDRESSES {
                return Err(format!(
                    "the dump is too large: the limit is {MOST_ADDRESSES} different addresses"
                ));
            }
        }
        profile.add(calls, bytes, allocations, side)
    });
    drop(progress);
    added.about(path)?;
    namer.warnings(path).for_each(warn);
    Ok(())
}

struct Dump<'a> {
    /// The mean number of bytes between samples.
    period: u64,
    /// From the second line to the memory map.
    stacks: &'a str,
    maps: &'a [u8],
}

impl<'a> Dump<'a> {
    fn split(bytes: &'a [u8]) -> Result<Self, String> {
        if !bytes.starts_with(b"heap_v2/") {
            return Err(
                "not in jemalloc's heap_v2 format, the only kind of heap dump that is read".into(),
            );
        }
        let heading =
            bytes.windows(MAPS_HEADING.len()).position(|at| at == MAPS_HEADING.as_bytes());
        let (text, maps) =
            bytes.split_at(heading.ok_or("the dump is cut off: it has no MAPPED_LIBRARIES")?);
        if !maps.ends_with(b"\n") {
            return Err("the dump is cut off in its MAPPED_LIBRARIES".into());
        }
        let text = str::from_utf8(text).map_err(|_| "the dump's stacks are not text")?;
        let (header, stacks) = text.split_once('\n').unwrap_or((text, ""));
        let period = header.trim_start_matches("heap_v2/").trim().parse();
        let period = period.map_err(|_| "line 1: the sampling period is not a number")?;
        Ok(Self { period, stacks, maps: &maps[MAPS_HEADING.len()..] })
    }

    /// Gives `visit` each stack, innermost first, with the bytes and allocations it is estimated to hold.
    fn for_each_stack(
        &self,
        mut visit: impl FnMut(&[Address], u64, u64) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut stack: Option<Vec<Address>> = None;
        for (number, line) in (2..).zip(self.stacks.lines().map(str::trim)) {
            let bad = |problem| format!("line {number}: {problem}");
            if let Some(addresses) = line.strip_prefix('@') {
                if stack.is_some() {
                    return Err(bad("the stack before this one has no counts"));
                }
                let addresses: Option<_> = addresses.split_whitespace().map(hexadecimal).collect();
                stack = Some(addresses.ok_or_else(|| bad("not a list of addresses"))?);
            } else if let Some(counts) = line.strip_prefix("t*:") {
                let (allocations, bytes) =
                    live_counts(counts).ok_or_else(|| bad("not a pair of counts"))?;
                // The counts before the first stack are the totals.
                if let Some(stack) = stack.take().filter(|_| allocations > 0 && bytes > 0) {
                    let scale = self.scale(bytes as f64 / allocations as f64);
                    let estimate = |sampled: u64| (sampled as f64 * scale).round() as u64;
                    visit(&stack, estimate(bytes), estimate(allocations))?;
                }
            } else if !line.is_empty() && !line.contains(':') {
                // Lines with a colon are one thread's share, or details that later versions add.
                return Err(bad("neither a stack nor its counts"));
            }
        }
        stack.map_or(Ok(()), |_| Err("the last stack has no counts".into()))
    }

    /// Samples fall on bytes at random, so a block is sampled with probability 1 - e^(-size/period).
    fn scale(&self, size: f64) -> f64 {
        -1.0 / (-size / self.period as f64).exp_m1()
    }
}

/// From `ALLOCATIONS: BYTES [ALLOCATIONS EVER: BYTES EVER]`.
fn live_counts(text: &str) -> Option<(u64, u64)> {
    let (allocations, bytes) = text.split_once('[')?.0.split_once(':')?;
    Some((allocations.trim().parse().ok()?, bytes.trim().parse().ok()?))
}

fn hexadecimal(text: &str) -> Option<Address> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok().map(Address)
}
