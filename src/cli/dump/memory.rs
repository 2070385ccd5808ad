//! A dump's memory, read in place: a full-memory dump may be larger than this machine's.

use crate::process::{self, Address, Mapping, Memory};

/// Sorted by address, and none lies within another.
pub(super) struct Pieces<'a>(Vec<(Address, &'a [u8])>);

impl<'a> Pieces<'a> {
    /// Writers list a stack twice, and some add small pieces that lie inside it.
    pub fn new(mut pieces: Vec<(Address, &'a [u8])>) -> Self {
        let end = |(start, bytes): (Address, &[u8])| start.0.saturating_add(bytes.len() as u64);
        pieces.sort_by_key(|&(start, bytes)| (start, std::cmp::Reverse(bytes.len())));
        pieces.dedup_by(|later, earlier| end(*later) <= end(*earlier));
        Self(pieces)
    }

    /// From the start of the first piece to the end of the last.
    pub fn extent(&self) -> Option<std::ops::Range<Address>> {
        let (&(first, _), &(last, bytes)) = self.0.first().zip(self.0.last())?;
        Some(first..last + bytes.len() as u64)
    }

    fn bytes_from(&self, address: Address) -> Option<&[u8]> {
        let &(start, bytes) =
            self.0[..self.0.partition_point(|piece| piece.0 <= address)].last()?;
        bytes.get(usize::try_from(address - start).ok()?..).filter(|rest| !rest.is_empty())
    }
}

impl Memory for Pieces<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while let Some(piece) =
            self.bytes_from(address + done as u64).filter(|_| done < buffer.len())
        {
            done += crate::base::text::copy(&mut buffer[done..], piece);
        }
        done
    }
}

/// Says which addresses could be read in the process, though a dump may hold few of them.
pub(in crate::cli) struct Mapped<'a>(pub &'a dyn Memory, pub &'a [Mapping]);

impl Memory for Mapped<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let held = self.0.read_some(address, buffer);
        let is_readable = process::mapping_at(self.1, address).is_some_and(|it| it.readable);
        if is_readable { buffer.len() } else { held }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::MemoryExt;

    #[test]
    fn a_read_crosses_pieces_that_touch_or_overlap_and_stops_at_a_gap() {
        let pieces: [(u64, &[u8]); 5] =
            [(12, b"c"), (10, b"abcd"), (13, b"de"), (15, b"f"), (17, b"h")];
        let memory = Pieces::new(pieces.map(|(start, bytes)| (Address(start), bytes)).into());
        assert_eq!(memory.read_up_to(Address(11), 100), b"bcdef");
        assert_eq!(memory.read_up_to(Address(12), 2), b"cd");
        assert_eq!(memory.read_up_to(Address(9), 4), b"");
    }
}
