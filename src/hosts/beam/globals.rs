//! Finds the VM's tables among its variables by their shape, since their symbols may be gone.

use super::emulator::Emulator;
use super::words;
use crate::process::{Address, Memory, MemoryExt};

/// Far more than the emulator has (under 400 KiB).
const MOST_VARIABLES: u64 = 8 << 20;
/// Slots of a hash table that are looked at.
const MOST_HASH_SLOTS: usize = 4096;

#[derive(Default)]
pub(super) struct Globals {
    /// The `IndexTable` of atoms.
    pub atoms: Option<Address>,
    /// Each place where a `struct ranges` may be.
    pub code_ranges: Vec<Address>,
    /// The tables of processes and of ports, which look alike. Not found before OTP 26.
    pub id_tables: Vec<IdTable>,
    /// The atom that names this node.
    pub node: Option<u64>,
    /// The `Hash` of registered names.
    pub registry: Option<Address>,
}

/// `ErtsPTabReadOnlyData` (`erl_ptab.h`, OTP 26 to 29).
pub(super) struct IdTable {
    pub slots: Address,
    /// A power of two.
    pub size: u64,
}

impl Globals {
    pub fn find(emulator: &Emulator, memory: &dyn Memory) -> Self {
        let start = Address(emulator.variables.start.0 & !7);
        let variables = variables(emulator, memory);
        let mut found = Self::default();
        for (index, window) in variables.windows(13).enumerate() {
            if window[0] == 0 {
                continue;
            }
            let address = words::at(start, index as u64);
            match hash_name(window, emulator, memory).as_deref() {
                Some(b"atom_tab") => found.atoms = Some(address),
                Some(b"process_reg") => found.registry = Some(address),
                Some(b"node_table") => found.node = this_node(window, &variables, memory),
                _ => {}
            }
            if is_code_ranges(window) {
                // There are three in a row, and the others may be empty or changing just now.
                found.code_ranges.extend((0..5).map(|nth| address - 64 + nth * 32));
            }
            found.id_tables.extend(id_table(window));
        }
        found.code_ranges.sort_by_cached_key(|address| address.0);
        found.code_ranges.dedup();
        found
    }
}

/// All of the emulator's, as words.
pub(super) fn variables(emulator: &Emulator, memory: &dyn Memory) -> Vec<u64> {
    let start = Address(emulator.variables.start.0 & !7);
    let size = (emulator.variables.end - start).min(MOST_VARIABLES);
    words::read_up_to(memory, start, size as usize / 8)
}

/// A `Hash` starts with seven functions, and its name is word 8 (`hash.h`, OTP 25 to 29).
pub(super) fn hash_name(hash: &[u64], emulator: &Emulator, memory: &dyn Memory) -> Option<Vec<u8>> {
    let name = Address(hash[8]);
    let is_function = |&word| emulator.code.contains(&Address(word));
    let is_hash = hash[..4].iter().all(is_function) && hash[7] as u32 <= 1;
    (is_hash && emulator.image.contains(&name)).then(|| memory.read_c_string(name, 32))?
}

/// The address and the first words of each entry of a `Hash`. The first word leads to the next.
pub(super) fn entries(hash: &[u64], memory: &dyn Memory) -> Option<Vec<(u64, [u64; 5])>> {
    let slots = 1_usize.checked_shl(64_u32.checked_sub(hash[9] as u32)?)?;
    let mut pending = words::read_up_to(memory, Address(hash[12]), slots.min(MOST_HASH_SLOTS));
    let mut entries = Vec::new();
    while entries.len() < MOST_HASH_SLOTS
        && let Some(entry) = pending.pop()
    {
        if entry != 0 {
            let words: [u64; 5] = words::read(memory, Address(entry))?;
            entries.push((entry, words));
            pending.push(words[0]);
        }
    }
    Some(entries)
}

/// `erts_this_node` is the only variable that points to an entry of the node table. An `ErlNode` is
/// next, hash, count, name (`erl_node_tables.h`, OTP 25 to 29).
fn this_node(hash: &[u64], variables: &[u64], memory: &dyn Memory) -> Option<u64> {
    let nodes = entries(hash, memory)?;
    let name = |word: &u64| nodes.iter().find(|(node, _)| node == word).map(|(_, entry)| entry[3]);
    let mut names = variables.iter().filter(|&&word| word != 0).filter_map(name);
    let first = names.next()?;
    names.all(|other| other == first).then_some(first)
}

/// An array of 16-byte ranges, its length, its capacity, and a pointer into it (`beam_ranges.c`,
/// OTP 25 to 29).
pub(super) fn is_code_ranges(words: &[u64]) -> bool {
    let &[ranges, count, capacity, middle, ..] = words else { return false };
    let cursor = middle.wrapping_sub(ranges);
    let counts_fit = (1..=capacity).contains(&count) && capacity < 1 << 18;
    counts_fit && ranges >= 1 << 20 && cursor % 16 == 0 && cursor / 16 < count
}

/// The slots, a free list, the size, and three masks that follow from the size.
fn id_table(words: &[u64]) -> Option<IdTable> {
    let size = words[2] & 0xffff_ffff;
    let fits = size >= 8 && size.is_power_of_two() && words[3..6] == [size - 1, size / 8 - 1, 7];
    fits.then_some(IdTable { slots: Address(words[0]), size })
}
