//! Made-up memory, for tests.

use std::collections::BTreeMap;

use super::{Address, Memory};

/// Pieces may touch, but should not overlap.
#[derive(Clone, Debug, Default)]
pub(crate) struct Regions(BTreeMap<Address, Vec<u8>>);

impl Regions {
    pub fn of(start: Address, bytes: Vec<u8>) -> Self {
        Self([(start, bytes)].into())
    }

    pub fn insert(&mut self, start: Address, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.0.insert(start, bytes);
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Address, &mut [u8])> {
        self.0.iter_mut().map(|(&start, bytes)| (start, bytes.as_mut_slice()))
    }

    /// The rest of the piece that holds `address`.
    pub fn bytes_from(&self, address: Address) -> Option<&[u8]> {
        let (&start, bytes) = self.0.range(..=address).next_back()?;
        bytes.get(usize::try_from(address - start).ok()?..).filter(|rest| !rest.is_empty())
    }
}

impl Memory for Regions {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len()
            && let Some(bytes) = self.bytes_from(address + done as u64)
        {
            done += super::text::copy(&mut buffer[done..], bytes);
        }
        done
    }
}
