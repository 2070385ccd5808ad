//! Lean's heap objects, as include/lean/lean.h (4.33) lays them out. Every read checks the shape.

use super::name::{Name, Part};
use crate::process::{Address, Memory, MemoryExt};

const ARRAY_TAG: u8 = 246;
const CLOSURE_TAG: u8 = 245;
const STRING_TAG: u8 = 249;
/// `Name.anonymous.hash`, from Init/Prelude.lean (4.33).
const ANONYMOUS_HASH: u64 = 1723;
const MURMUR: u64 = 0xc6a4_a793_5bd1_e995;
const LONGEST_PART: u64 = 4096;
const MOST_PARTS: usize = 512;

/// A `lean_object *`: an address, or a small number with its lowest bit set.
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    memory: &'a dyn Memory,
    word: u64,
}

impl<'a> Object<'a> {
    pub fn new(memory: &'a dyn Memory, word: u64) -> Self {
        Self { memory, word }
    }

    pub fn number(self) -> Option<u64> {
        (self.word & 1 == 1).then_some(self.word >> 1)
    }

    /// The tag and the number of object fields.
    #[inline(never)]
    pub fn shape(self) -> Option<(u8, u8)> {
        let [.., fields, tag] = self.raw(0)?.to_le_bytes();
        Some((tag, fields))
    }

    /// This object, if it was built by the constructor with this tag and this many object fields.
    pub fn constructor(self, tag: u8, fields: u8) -> Option<Self> {
        (self.shape()? == (tag, fields)).then_some(self)
    }

    pub fn field(self, index: u64) -> Option<Self> {
        Some(Self { word: self.raw(1 + index)?, ..self })
    }

    pub fn is_closure(self) -> bool {
        self.shape().is_some_and(|(tag, _)| tag == CLOSURE_TAG)
    }

    /// `None` unless this is an array.
    pub fn length(self) -> Option<u64> {
        (self.shape()?.0 == ARRAY_TAG).then(|| self.raw(1))?.filter(|&length| length < 1 << 48)
    }

    pub fn element(self, index: u64) -> Option<Self> {
        self.field(2 + index)
    }

    /// A string of at most `limit` bytes.
    pub fn string(self, limit: u64) -> Option<String> {
        (self.shape()?.0 == STRING_TAG).then_some(())?;
        let size = self.raw(1).filter(|&size| size <= limit)?;
        let mut bytes = vec![0; size as usize];
        self.memory.read(Address(self.word) + 32, &mut bytes)?;
        (bytes.pop() == Some(0)).then(|| String::from_utf8(bytes).ok())?
    }

    /// A name, proved by the hash of its parts that Lean stores in it.
    pub fn name(self) -> Option<Name> {
        let mut parts = Vec::new();
        let mut prefix = self;
        while prefix.number() != Some(0) && parts.len() < MOST_PARTS {
            parts.push(match prefix.shape()? {
                (1, 2) => Part::Text(prefix.field(1)?.string(LONGEST_PART)?),
                (2, 2) => Part::Number(prefix.field(1)?.number()?),
                _ => return None,
            });
            prefix = prefix.field(0)?;
        }
        parts.reverse();
        (self.raw(3)? == name_hash(&parts)).then_some(Name(parts))
    }

    #[inline(never)]
    fn raw(self, index: u64) -> Option<u64> {
        let is_pointer = self.word.is_multiple_of(8) && (1 << 12..1 << 56).contains(&self.word);
        self.memory.read_u64(is_pointer.then(|| Address(self.word) + index * 8)?)
    }
}

/// As many words as are readable from `start`, up to `bytes`.
#[inline(never)]
pub(super) fn words(memory: &dyn Memory, start: Address, bytes: u64) -> Vec<u64> {
    let bytes = memory.read_up_to(start, bytes as usize);
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

fn name_hash(parts: &[Part]) -> u64 {
    parts.iter().fold(ANONYMOUS_HASH, |hash, part| {
        let key = match part {
            Part::Text(text) => string_hash(text.as_bytes()),
            Part::Number(number) => *number,
        };
        // `lean_uint64_mix_hash`.
        (hash ^ fold_high_bits(key.wrapping_mul(MURMUR)) ^ MURMUR).wrapping_mul(MURMUR)
    })
}

/// MurmurHash64A with the seed 11, as in runtime/hash.cpp.
fn string_hash(bytes: &[u8]) -> u64 {
    let (blocks, tail) = bytes.as_chunks();
    let mut hash = 11 ^ (bytes.len() as u64).wrapping_mul(MURMUR);
    for &block in blocks {
        let key = fold_high_bits(u64::from_le_bytes(block).wrapping_mul(MURMUR));
        hash = (hash ^ key.wrapping_mul(MURMUR)).wrapping_mul(MURMUR);
    }
    if !tail.is_empty() {
        let key = tail.iter().rev().fold(0, |key, &byte| key << 8 | u64::from(byte));
        hash = (hash ^ key).wrapping_mul(MURMUR);
    }
    fold_high_bits(fold_high_bits(hash).wrapping_mul(MURMUR))
}

fn fold_high_bits(value: u64) -> u64 {
    value ^ (value >> 47)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Regions;

    /// `Name.str prefix text` at 0x1000, with the hash that Lean gives `` `interpreter ``.
    fn name_with(prefix: u64, text: &[u8; 11]) -> Option<Name> {
        let words = [0x0102 << 48, prefix, 0x1020, HASH, u64::from(STRING_TAG) << 56, 12, 12, 11];
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(text.iter().chain(&[0]));
        let memory = Regions::of(Address(0x1000), bytes);
        Object::new(&memory, 0x1000).name()
    }

    const HASH: u64 = 15543695762065283380;

    #[test]
    fn a_name_is_believed_only_if_its_hash_fits() {
        assert_eq!(name_with(1, b"interpreter").unwrap().to_string(), "interpreter");
        assert_eq!(name_with(1, b"interpretex"), None);
        assert_eq!(name_with(0x1000, b"interpreter"), None, "a name that is its own prefix");
    }
}
