//! The memory that the VM's allocators have from the system, in use or not.

use std::ops::Range;

use super::allocators::{Allocators, MULTIBLOCK_CARRIERS, POOL, SINGLEBLOCK_CARRIERS};
use super::plausible;
use crate::hosts::beam::words;
use crate::process::{Address, Memory};

/// Far more than a terabyte takes.
const MOST_CARRIERS: usize = 1 << 18;
/// From a `Carrier_t` to its `ErtsAlcCPoolData_t`, and from there to `next` (`erl_alloc_util.h`).
const POOL_DATA: u64 = 32;
const NEXT_IN_POOL: u64 = 16;
/// More than an `ErtsMsegAllctr_t` has (`erl_mseg.c`, OTP 25 to 29).
const CACHE_WORDS: usize = 256;

/// `None` unless all of it was found, since the rest would be laid to a NIF.
pub(super) fn all(
    memory: &dyn Memory,
    variables: &[u64],
    allocators: &Allocators,
) -> Option<Vec<Range<Address>>> {
    let (mut found, mut pools) = (Vec::new(), Vec::new());
    let mut add = |carrier: Address| {
        let [header, next] = words::read(memory, carrier)?;
        found.push(carrier..carrier + plausible(header & !7)?);
        (found.len() < MOST_CARRIERS).then_some(Address(next))
    };
    for &instance in &allocators.instances {
        for list in [MULTIBLOCK_CARRIERS, SINGLEBLOCK_CARRIERS] {
            // A running VM may free the carrier that we are at. The walk then starts again.
            let mut walk = |_| {
                let mut carrier = memory.read_address(words::at(instance, list))?;
                while carrier.0 != 0 {
                    carrier = add(carrier)?;
                }
                Some(())
            };
            (0..3).find_map(&mut walk)?;
        }
        let pool = memory.read_u64(words::at(instance, POOL))?;
        if pool != 0 && !pools.contains(&pool) {
            pools.push(pool);
        }
    }
    for sentinel in pools {
        // The low bits of a link are marks.
        let next = |data| Some(memory.read_u64(Address(data) + NEXT_IN_POOL)? & !7);
        let mut data = next(sentinel)?;
        while data != sentinel && data != 0 {
            add(Address(data) - POOL_DATA)?;
            data = next(data)?;
        }
    }
    found.extend(cached_segments(memory, variables, allocators.width as usize)?);
    Some(found)
}

/// Freed carriers that are kept for reuse. An entry is a size, a start, and two links.
fn cached_segments(
    memory: &dyn Memory,
    variables: &[u64],
    caches: usize,
) -> Option<Vec<Range<Address>>> {
    let is_first_cache = |&at: &Address| {
        // The heads of its lists point to themselves while they are empty.
        let is_empty_list = |&(index, entry): &(u64, &[u64])| {
            entry == [0, 0, words::at(at, index).0, words::at(at, index).0]
        };
        // Number 0, and ready for use.
        memory.read_u64(at) == Some(1 << 32)
            && (0..)
                .zip(words::read_up_to(memory, at, CACHE_WORDS).windows(4))
                .filter(is_empty_list)
                .count()
                > 8
    };
    let aligned = variables.iter().filter(|&&word| word > 1 << 20 && word % 64 == 0);
    let start = aligned.map(|&word| Address(word)).find(is_first_cache)?;
    let all = words::read_up_to(memory, start, caches * CACHE_WORDS);
    let inside = start.0..words::at(start, all.len() as u64).0;
    let is_segment = |entry: &&[u64]| {
        entry[..2].iter().all(|&word| word != 0 && word % 4096 == 0)
            && entry[2..].iter().all(|link| inside.contains(link))
    };
    let range = |entry: &[u64]| Some(Address(entry[1])..Address(entry[1]) + plausible(entry[0])?);
    Some(all.windows(4).filter(is_segment).filter_map(range).collect())
}
