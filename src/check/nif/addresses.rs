//! A set of addresses that lie close together, as the terms of one heap do.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use super::vm::WORD;

const PAGE: usize = 4096;
const RECENT: usize = 32;
/// A set that grew past this gives its memory back when it is cleared.
const MOST_PAGES_KEPT: usize = 256;

/// A map whose keys are addresses.
pub(super) type ByAddress<T> = HashMap<usize, T, BuildHasherDefault<AddressHasher>>;

#[derive(Default)]
pub(super) struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, word: usize) {
        self.0 = (self.0 ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// One bit for each word.
#[derive(Default)]
pub(super) struct Addresses {
    bitmaps: Vec<[u64; PAGE / WORD / 64]>,
    /// From a page's key to its bitmap.
    pages: ByAddress<usize>,
    recent: [(usize, usize); RECENT],
}

/// Never zero, which marks an unused place in `recent`.
fn key(address: usize) -> usize {
    address / PAGE + 1
}

fn bit(address: usize) -> (usize, u64) {
    let word = address % PAGE / WORD;
    (word / 64, 1 << (word % 64))
}

impl Addresses {
    #[inline]
    pub fn contains(&mut self, address: usize) -> bool {
        let (word, bit) = bit(address);
        self.bitmap(address).is_some_and(|index| self.bitmaps[index][word] & bit != 0)
    }

    /// Says whether it is new.
    #[inline]
    pub fn insert(&mut self, address: usize) -> bool {
        let (word, bit) = bit(address);
        let word = &mut self.bitmap_to_change(address)[word];
        std::mem::replace(word, *word | bit) & bit == 0
    }

    /// The word and the bit of an address whose page was used lately.
    #[inline(always)]
    pub fn recent_bit(&mut self, address: usize) -> Option<(&mut u64, u64)> {
        let ((known, index), (word, bit)) = (self.recent[key(address) % RECENT], bit(address));
        (known == key(address)).then(|| Some((&mut self.bitmaps.get_mut(index)?[word], bit)))?
    }

    pub fn insert_all(&mut self, range: Range<usize>) {
        let mut at = range.start;
        while at < range.end {
            let end = (at + 1).next_multiple_of(64 * WORD).min(range.end);
            let (word, first) = bit(at);
            self.bitmap_to_change(at)[word] |= (u64::MAX >> (64 - (end - at) / WORD)) * first;
            at = end;
        }
    }

    pub fn clear(&mut self) {
        if self.bitmaps.len() > MOST_PAGES_KEPT {
            *self = Self::default();
        } else if !self.bitmaps.is_empty() {
            self.bitmaps.clear();
            self.pages.clear();
            self.recent = Default::default();
        }
    }

    #[inline]
    fn bitmap(&mut self, address: usize) -> Option<usize> {
        let key = key(address);
        let recent = &mut self.recent[key % RECENT];
        if recent.0 != key {
            *recent = (key, *self.pages.get(&key)?);
        }
        Some(recent.1)
    }

    #[inline]
    fn bitmap_to_change(&mut self, address: usize) -> &mut [u64] {
        let index = self.bitmap(address).unwrap_or_else(|| self.add_page(address));
        &mut self.bitmaps[index]
    }

    fn add_page(&mut self, address: usize) -> usize {
        let (key, index) = (key(address), self.bitmaps.len());
        self.bitmaps.push(Default::default());
        self.pages.insert(key, index);
        self.recent[key % RECENT] = (key, index);
        index
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let (mut set, mut plain) = (Addresses::default(), BTreeSet::new());
        let mut state = 1u64;
        let mut words = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            ((state >> 33) % limit) as usize * WORD
        };
        for round in 0..20_000 {
            let address = words(40_000);
            assert_eq!(set.contains(address), plain.contains(&address));
            if round % 1000 == 999 {
                set.clear();
                plain.clear();
            } else if round % 50 == 0 {
                let range = address..address + words(700);
                plain.extend(range.clone().step_by(WORD));
                set.insert_all(range);
            } else {
                assert_eq!(set.insert(address), plain.insert(address));
            }
        }
    }
}
