//! The binaries and NIF resources that a heap, a message or an ETS object refers to.

use super::{plausible, scaled};
use crate::hosts::beam::terms::{self, Terms};
use crate::hosts::beam::words;
use crate::process::Address;

// The low bits of headers (`erl_term.h`): a magic reference, a `ProcBin`, and since OTP 27 a `BinRef`.
const REFERENCE: u64 = 0x10;
const PROC_BIN: u64 = 0x20;
const BIN_REF: u64 = 0x28;

/// The start of a list of `erl_off_heap_header`s, as far as it was walked.
#[derive(Default)]
pub(super) struct Walked {
    /// Each binary's size, divided among all that refer to it.
    pub share: u64,
    /// The whole sizes and the shares in the second half of a walk that was cut short. The
    /// newest binaries come first, and their makers may not have let go of them yet.
    later: Option<(u64, u64)>,
    pub whole: u64,
}

impl Walked {
    pub fn list(terms: &Terms<'_>, mut next: Address, limit: usize) -> Self {
        let (mut walked, mut later) = (Self::default(), (0, 0));
        for nth in 0..limit {
            let Some([header, second, link, fourth]) = entry(terms, next) else { return walked };
            let binary = match (header & 0x3f, terms.release >= 27) {
                (PROC_BIN, false) => Some(fourth),
                (BIN_REF, true) | (REFERENCE, _) => Some(second),
                _ => None,
            };
            let (whole, share) =
                binary.and_then(|at| sizes(terms, Address(at))).unwrap_or_default();
            (walked.whole, walked.share) = (walked.whole + whole, walked.share + share);
            if nth >= limit / 2 {
                later = (later.0 + whole, later.1 + share);
            }
            next = Address(link);
        }
        Self { later: (next.0 != 0).then_some(later), ..walked }
    }

    /// The share in the whole list, given the whole sizes of all in it.
    pub fn extended_to(&self, all: u64) -> u64 {
        let rest = all.saturating_sub(self.whole);
        match self.later {
            None => self.share,
            Some((0, _)) => self.share + rest,
            Some((whole, share)) => self.share + scaled(rest, share, whole),
        }
    }
}

/// In the middle of a collection, the header of one that was copied points to the copy.
fn entry(terms: &Terms<'_>, at: Address) -> Option<[u64; 4]> {
    let mut entry: [u64; 4] = (at.0 != 0).then(|| words::read(terms.memory, at))??;
    if let Some(copy) = terms::boxed(entry[0]) {
        entry[0] = terms.memory.read_u64(copy)?;
    }
    Some(entry)
}

/// A `Binary` has its flags, since OTP 27 another size, its count and its size (`erl_binary.h`).
fn sizes(terms: &Terms<'_>, binary: Address) -> Option<(u64, u64)> {
    let [count, size] =
        words::read(terms.memory, binary + if terms.release < 27 { 8 } else { 16 })?;
    Some((plausible(size)?, size.checked_div(plausible(count)?)?))
}
