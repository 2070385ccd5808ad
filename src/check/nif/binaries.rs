//! The binaries that a call may only read. Each is summed when the NIF gets it, and again when it returns.

use std::ops::Range;
use std::time::Instant;

use super::misuse::{self, Misuse, Verdict};
use super::resources;
use super::vm::Term;
use crate::check::origin::Origin;
use crate::report::misuse::Problem;

/// Bytes at each end of a binary that are always summed.
const EDGE: usize = 256;
/// The rest comes out of an allowance, so that a NIF which looks at a huge binary again and again stays
/// quick. It is earned back at about a twentieth of the speed of summing.
const ALLOWANCE: usize = 64 << 20;
const NANOSECONDS_PER_BYTE: u128 = 2;
/// For one call.
const MOST_WATCHED: usize = 1 << 16;
/// A stack costs more than the sum of a small binary, so only a call's first few get one.
const MOST_SMALL_WITH_STACK: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Inspected,
    Made,
}

struct Watched {
    bytes: Range<usize>,
    is_whole: bool,
    sum: u64,
    source: Source,
    origin: Origin,
}

#[derive(Default)]
pub(super) struct Binaries {
    watched: Vec<Watched>,
    /// From `enif_make_new_binary`: the NIF may write them until it returns.
    writable: Vec<Range<usize>>,
    /// How much of the allowance was in use, and when.
    spent: Option<(usize, Instant)>,
    /// The last binary whose size was learned.
    pub sized: (Term, usize),
}

impl Binaries {
    /// # Safety
    /// The bytes can be read until the call returns.
    pub unsafe fn watch(&mut self, start: usize, len: usize, source: Source) {
        let bytes = start..start + len;
        let is_again = self.watched.last().is_some_and(|last| last.bytes == bytes);
        if len == 0 || is_again || self.watched.len() == MOST_WATCHED {
            return;
        }
        let is_small = len <= 2 * EDGE;
        let is_whole = is_small || self.can_afford(len);
        let has_stack = !is_small || self.watched.len() < MOST_SMALL_WITH_STACK;
        let origin = if has_stack { misuse::here() } else { Origin::default() };
        // SAFETY: the caller vouches for them.
        let sum = unsafe { sum(&bytes, is_whole) };
        self.watched.push(Watched { bytes, is_whole, sum, source, origin });
    }

    pub fn allow_writes(&mut self, start: usize, len: usize) {
        self.writable.push(start..start + len);
    }

    fn can_afford(&mut self, len: usize) -> bool {
        let now = Instant::now();
        let (spent, since) = self.spent.unwrap_or((0, now));
        let earned = (now - since).as_nanos() / NANOSECONDS_PER_BYTE;
        let spent = spent.saturating_sub(earned as usize);
        let can_afford = spent + len <= ALLOWANCE;
        self.spent = Some((if can_afford { spent + len } else { spent }, now));
        can_afford
    }

    /// For the call's return.
    #[inline]
    pub fn verify(&self) -> Verdict {
        // SAFETY: the caller of `watch` vouched for them.
        let has_changed = |it: &&Watched| unsafe { sum(&it.bytes, it.is_whole) } != it.sum;
        let mut changed = self.watched.iter().filter(has_changed);
        changed.find(|it| !self.may_change(&it.bytes)).map_or(Ok(()), |it| Err(it.misuse()))
    }

    /// A resource's memory is its library's own, which another thread may have changed.
    #[cold]
    fn may_change(&self, bytes: &Range<usize>) -> bool {
        let overlaps = |other: &Range<usize>| other.start < bytes.end && bytes.start < other.end;
        self.writable.iter().any(overlaps) || resources::has_binary(overlaps)
    }

    #[inline]
    pub fn clear(&mut self) {
        self.watched.clear();
        self.writable.clear();
        self.writable.shrink_to(MOST_WATCHED);
        self.sized = Default::default();
    }
}

impl Watched {
    #[cold]
    fn misuse(&self) -> Misuse {
        let (problem, role) = match self.source {
            Source::Inspected => (Problem::InspectedChanged, "inspected"),
            Source::Made => (Problem::MadeChanged, "made"),
        };
        let size = crate::report::counted(self.bytes.len() as u64, "byte");
        Misuse::from(problem).with(role, self.origin).noting(format_args!("{size}"))
    }
}

/// # Safety
/// The bytes can be read.
#[inline]
unsafe fn sum(bytes: &Range<usize>, is_whole: bool) -> u64 {
    // SAFETY: the caller vouches for them.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.start as *const u8, bytes.len()) };
    let crc = |bytes| u64::from(crc32fast::hash(bytes));
    // Most are short strings, for which a CRC is slow to start.
    let mix =
        |sum: u64, word: u64| (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    match (bytes.last_chunk(), bytes.len()) {
        (None, _) => bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
        (Some(&last), ..EDGE) => {
            bytes.as_chunks().0.iter().chain([&last]).map(|&it| u64::from_ne_bytes(it)).fold(0, mix)
        }
        _ if is_whole => crc(bytes),
        (_, len) => crc(&bytes[..EDGE]) << 32 | crc(&bytes[len - EDGE..]),
    }
}
