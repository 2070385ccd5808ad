//! Tells one NIF call or Lean declaration from the next, by words that the host keeps anyway.

use super::{Address, Memory};

/// How many words of a record are read.
pub(crate) const WORDS: usize = 80;

/// It goes on while `anchor` points to `record`, and the chosen words of that do not change.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Call {
    anchor: Address,
    record: Address,
    /// A bit for each word.
    chosen: u128,
    digest: u64,
    /// Another record that must not change at all, and its digest.
    other: Option<(Address, u64)>,
}

impl Call {
    /// `words` were read from `record`.
    pub fn new(anchor: Address, record: Address, words: &[u64], chosen: u128) -> Self {
        let words = (0..).zip(words).filter(|&(index, _)| chosen.wrapping_shr(index) & 1 == 1);
        Self { anchor, record, chosen, digest: digest(words.map(|(_, &word)| word)), other: None }
    }

    pub fn with_other(self, other: Option<Address>, memory: &dyn Memory) -> Self {
        Self { other: other.map(|record| (record, digest(read(memory, record)))), ..self }
    }

    pub fn goes_on(&self, memory: &dyn Memory) -> bool {
        let now = Self::new(self.anchor, self.record, &read(memory, self.record), self.chosen);
        now.with_other(self.other.map(|(record, _)| record), memory) == *self
            && memory.read_address(self.anchor) == Some(self.record)
    }
}

/// Words that cannot be read are zero.
fn read(memory: &dyn Memory, record: Address) -> [u64; WORDS] {
    let mut bytes = [[0; 8]; WORDS];
    memory.read_some(record, bytes.as_flattened_mut());
    bytes.map(u64::from_le_bytes)
}

pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    words.into_iter().fold(1, mix)
}
