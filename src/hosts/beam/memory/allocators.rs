//! What the VM's allocators have handed out, by their own counters (`erl_alloc_util.h`, OTP 25 to 29).

use super::plausible;
use crate::hosts::beam::words;
use crate::process::{Address, Memory, MemoryExt};

/// The allocators, in the order of `erl_alloc.types`, which each instance confirms by its name.
const NAMES: [&str; 10] =
    ["temp_", "sl_", "std_", "ll_", "eheap_", "ets_", "fix_", "literal_", "binary_", "driver_"];
/// The number of the first of them.
const FIRST: u64 = 2;
/// Counters are kept for these, for `sys_alloc` before them and for `test_alloc` after.
const COUNTED: usize = NAMES.len() + 2;

#[derive(Clone, Copy)]
pub(super) enum Allocator {
    Heap = 4,
    Ets,
    Fixed,
    Literal,
    Binary,
    Driver,
}

// Words of an `Allctr_t`.
const NAME: u64 = 15;
const NUMBER: u64 = 16;
pub(super) const MULTIBLOCK_CARRIERS: u64 = 42;
pub(super) const SINGLEBLOCK_CARRIERS: u64 = 44;
pub(super) const POOL: u64 = 49;
const POOLED_BLOCKS: usize = 57;
/// The statistics come last, after a mutex whose size varies with the platform.
const STATISTICS: std::ops::Range<usize> = 135..150;
/// `CarriersStats_t`: eight words of carriers, then six for each allocator's blocks.
const STATISTICS_WORDS: usize = 8 + 6 * COUNTED;

pub(super) struct Allocators {
    pub instances: Vec<Address>,
    /// The instances of each allocator: one for each scheduler, and one for other threads.
    pub width: u64,
    /// The word of an instance at which they start.
    statistics: usize,
    blocks: [u64; NAMES.len()],
}

impl Allocators {
    pub fn find(memory: &dyn Memory, variables: &[u64]) -> Option<Self> {
        // `erts_allctr_thr_spec` (`erl_alloc.h`): two flags, the number, the count, the instances.
        let is_list = |specs: &&[u64]| {
            (FIRST..).zip(specs.chunks(3)).all(|(number, spec)| spec[1] as u32 == number as u32)
        };
        let mut lists = variables.windows(3 * NAMES.len()).filter(is_list);
        lists.find_map(|specs| Self::read(memory, variables, specs))
    }

    fn read(memory: &dyn Memory, variables: &[u64], specs: &[u64]) -> Option<Self> {
        let (mut instances, mut width) = (Vec::new(), 1);
        for ((number, name), spec) in (FIRST..).zip(NAMES).zip(specs.chunks(3)) {
            let is_instance = |&at: &Address| {
                memory.read_u32(words::at(at, NUMBER)) == Some(number as u32)
                    && (memory.read_address(words::at(at, NAME)))
                        .and_then(|text| memory.read_c_string(text, 16))
                        .is_some_and(|text| text == name.as_bytes())
            };
            let (before, count) = (instances.len(), (spec[1] >> 32).min(2048));
            if spec[0] as u32 == 1 {
                let all = words::read_up_to(memory, Address(spec[2]), count as usize);
                instances.extend(all.into_iter().map(Address).filter(is_instance));
                width = width.max(count);
            } else {
                // `erts_allctrs_info` (`erl_alloc.h`): two flags, two that are unset, the one instance.
                let infos = variables.windows(3).filter(|info| info[0] == 1 << 32 | 1);
                instances.extend(infos.map(|info| Address(info[2])).find(is_instance));
            }
            (instances.len() > before).then_some(())?;
        }
        let statistics = (instances.iter())
            .find_map(|&at| place_of_statistics(memory, &read_instance(memory, at)))?;
        let blocks = count_blocks(memory, &instances, statistics);
        Some(Self { instances, width, statistics, blocks })
    }

    /// Counts again and keeps the lesser. A heap that a running VM was copying at the first count
    /// may be gone when its process is read, and would seem to have no holder.
    pub fn drop_what_was_freed(&mut self, memory: &dyn Memory) {
        let now = count_blocks(memory, &self.instances, self.statistics);
        self.blocks = std::array::from_fn(|index| self.blocks[index].min(now[index]));
    }

    pub fn size(&self, allocator: Allocator) -> u64 {
        self.blocks[allocator as usize]
    }

    /// The VM leaves `temp_alloc` out too.
    pub fn total(&self) -> u64 {
        self.blocks[1..].iter().sum()
    }
}

fn read_instance(memory: &dyn Memory, at: Address) -> Vec<u64> {
    words::read_up_to(memory, at, STATISTICS.end + 2 * STATISTICS_WORDS)
}

/// Carriers move between allocators, so each instance counts the blocks of every one.
fn count_blocks(
    memory: &dyn Memory,
    instances: &[Address],
    statistics: usize,
) -> [u64; NAMES.len()] {
    let mut blocks = [0; NAMES.len()];
    for instance in instances.iter().map(|&at| read_instance(memory, at)) {
        for (index, sum) in (1..).zip(&mut blocks) {
            let single = statistics + 8 + 6 * index + 1;
            let places = [POOLED_BLOCKS + index, single, single + STATISTICS_WORDS];
            *sum += places.iter().filter_map(|&at| plausible(*instance.get(at)?)).sum::<u64>();
        }
    }
    blocks
}

/// Proved by an instance with one carrier, whose count and size they must give.
fn place_of_statistics(memory: &dyn Memory, instance: &[u64]) -> Option<usize> {
    let &[first, last, ..] = instance.get(MULTIBLOCK_CARRIERS as usize..)? else { return None };
    let size = memory.read_u64(Address(first)).filter(|_| first == last)? & !7;
    STATISTICS.clone().find(|&at| {
        let counts = instance.get(at + STATISTICS_WORDS..).and_then(|rest| rest.get(..5));
        matches!(counts, Some(&[1, bytes, 0, 0, most]) if bytes == size && most > 0)
    })
}
