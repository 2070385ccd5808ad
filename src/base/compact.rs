//! Finds the entry for an address in a Mach-O `__unwind_info` section, whatever its bytes are.
//!
//! The layout is that of LLVM 14, libunwind/include/mach-o/compact_unwind_encoding.h. It allocates
//! nothing and cannot panic, so the signal handler uses it too.
#![allow(clippy::arithmetic_side_effects, reason = "each number is bounded by a read before it")]

use core::ops::Range;

use super::Arch;

pub(crate) const REGULAR_PAGE: u32 = 2;
const COMPRESSED_PAGE: u32 = 3;

/// One function, or several in a row that unwind alike.
#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    /// From the image's header.
    pub code: Range<u32>,
    pub encoding: u32,
}

/// `None` unless the table says how to unwind at `offset` from the image's header.
pub(crate) fn entry(table: &[u8], offset: u32) -> Option<Entry> {
    let word = |start: u32, index: u32| {
        let place = u64::from(start) + 4 * u64::from(index);
        Some(u32::from_le_bytes(*table.get(usize::try_from(place).ok()?..)?.first_chunk()?))
    };
    let (common, common_count, index) = (word(0, 1)?, word(0, 2)?, word(0, 5)?);
    // Each page has three words in the index, and a last entry marks the end.
    let page_start = |number: u32| word(index, number.checked_mul(3)?);
    let number = last_at_or_before(word(0, 6)?.checked_sub(1)?, offset, page_start)?;
    let page = word(index, number * 3 + 1)?;
    let halves =
        |index| word(page, index).map(|word| (page.wrapping_add(word & 0xffff), word >> 16));
    let (entries, count) = halves(1)?;
    let is_regular = match word(page, 0)? {
        REGULAR_PAGE => true,
        COMPRESSED_PAGE => false,
        _ => return None,
    };
    let start = |entry: u32| match entry < count {
        true if is_regular => word(entries, 2 * entry),
        true => page_start(number)?.checked_add(word(entries, entry)? & 0xff_ffff),
        false => page_start(number + 1),
    };
    let found = last_at_or_before(count, offset, start)?;
    let encoding = match word(entries, found)? >> 24 {
        _ if is_regular => word(entries, 2 * found + 1)?,
        choice if choice < common_count => word(common, choice)?,
        choice => word(halves(2)?.0, choice - common_count)?,
    };
    let entry = Entry { code: start(found)?..start(found + 1)?, encoding };
    (entry.code.contains(&offset) && entry.mode() != 0).then_some(entry)
}

impl Entry {
    /// How the frame is laid out, in numbers that differ by architecture. Zero is "not known".
    pub fn mode(&self) -> u32 {
        self.encoding >> 24 & 0xf
    }

    /// The offset of the function's DWARF entry, if that is what describes it.
    pub fn in_eh_frame(&self, arch: Arch) -> Option<usize> {
        matches!((arch, self.mode()), (Arch::X86_64, 4) | (Arch::Aarch64, 3))
            .then_some(self.encoding as usize & 0xff_ffff)
    }
}

/// Among `count` ascending values.
fn last_at_or_before(count: u32, wanted: u32, value: impl Fn(u32) -> Option<u32>) -> Option<u32> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if value(middle)? <= wanted { low = middle + 1 } else { high = middle }
    }
    low.checked_sub(1)
}
