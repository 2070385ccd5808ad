//! What `erlang:memory()` would give (`erts_memory` in `erl_alloc.c`, OTP 25 to 29).

use std::collections::BTreeMap;

use super::allocators::{Allocator, Allocators};
use super::processes::ProcessTable;
use super::{plausible, scaled};
use crate::hosts::beam::emulator::Emulator;
use crate::hosts::beam::globals::{self, Globals};
use crate::hosts::beam::terms::Terms;
use crate::hosts::beam::words;
use crate::process::Address;

/// A slot of the process table, and its entry in the list of free ones.
const PROCESS_SLOT: u64 = 12;
/// The index of named ETS tables at its default size, which is doubled in OTP 29.
const TABLE_NAMES: u64 = 128 << 10;
const ATOM_SAMPLES: u64 = 512;
/// Before OTP 28, atoms' text is kept in blocks of this size, the last one partly filled (`atom.c`).
const ATOM_TEXT_BLOCK: u64 = 32 << 10;
/// About what an `Export` or a fun's entry takes, with its records in the three tables.
const CODE_ENTRY: u64 = 176;

pub(super) fn of(
    emulator: &Emulator,
    terms: &Terms<'_>,
    globals: &Globals,
    variables: &[u64],
    allocators: &Allocators,
    table: Option<ProcessTable>,
) -> BTreeMap<String, u64> {
    let (mut atom, mut code_tables, mut entries) = (0, 0, BTreeMap::<String, u64>::new());
    for hash in variables.windows(15).filter(|hash| hash[0] != 0) {
        let Some(name) = globals::hash_name(hash, emulator, terms.memory) else { continue };
        // `shift` and `nobjs` of a `Hash`, and `size` of the `IndexTable` that it starts.
        let slots = 1_u64.checked_shl(64_u32.wrapping_sub(hash[9] as u32)).and_then(plausible);
        let (slots, count) = (slots.unwrap_or(0), hash[11] & 0xffff_ffff);
        let size = 8 * (slots + count.next_multiple_of(1024));
        if name == b"atom_tab" {
            atom = size + atom_text(terms, count);
        } else if [&b"export"[..], b"module", b"fun"].iter().any(|start| name.starts_with(start)) {
            code_tables += size;
            entries.insert(String::from_utf8_lossy(&name).into_owned(), count);
        }
    }
    let modules = loaded_code(terms, globals);
    let total = allocators.total() + if emulator.build.jit { modules } else { 0 };
    let processes = allocators.size(Allocator::Heap)
        + allocators.size(Allocator::Fixed)
        + table.map_or(0, |table| table.size * PROCESS_SLOT);
    let totals = [
        ("total", total),
        ("processes", processes),
        ("system", total.saturating_sub(processes)),
        ("atom", atom),
        ("binary", allocators.size(Allocator::Binary)),
        ("code", modules + code_tables + CODE_ENTRY * entries.values().sum::<u64>()),
        (
            "ets",
            allocators.size(Allocator::Ets) + TABLE_NAMES * if terms.release < 29 { 1 } else { 2 },
        ),
    ];
    let mut by_name = BTreeMap::new();
    by_name.extend(totals.iter().map(|&(name, bytes)| (name.to_owned(), bytes)));
    by_name
}

fn atom_text(terms: &Terms<'_>, count: u64) -> u64 {
    let sampled =
        (0..ATOM_SAMPLES).filter_map(|nth| terms.atom((nth * count / ATOM_SAMPLES) << 6 | 0xb));
    let text = scaled(sampled.map(|name| name.len() as u64).sum(), count, ATOM_SAMPLES);
    if terms.release < 28 { text + ATOM_TEXT_BLOCK / 2 } else { text }
}

/// By the fullest of the three generations of the list of modules.
fn loaded_code(terms: &Terms<'_>, globals: &Globals) -> u64 {
    let size = |&address: &Address| {
        let list: [u64; 4] = words::read(terms.memory, address)?;
        globals::is_code_ranges(&list).then_some(())?;
        let ranges = words::read_up_to(terms.memory, Address(list[0]), list[1] as usize * 2);
        let ranges = ranges.as_chunks::<2>().0.iter();
        Some(ranges.filter_map(|&[start, end]| plausible(end.checked_sub(start)?)).sum())
    };
    globals.code_ranges.iter().filter_map(size).max().unwrap_or(0)
}
