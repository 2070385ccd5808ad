//! The fields of `struct process` that tell its size (`erl_process.h`, OTP 25 to 29).
//!
//! Their places are proved once, on a process at rest, and then hold for all.

use super::plausible;
use crate::hosts::beam::process::ErlangProcess;
use crate::hosts::beam::terms::{self, Terms};
use crate::hosts::beam::words;
use crate::process::Address;

/// Every field that we read is among this many words.
pub(super) const WORDS: usize = 92;
/// About the size of the record itself.
pub(super) const OWN_SIZE: u64 = 768;
/// What `live_hf_end` holds unless a collection is put off.
const NO_FRAGMENT: u64 = !7;
/// `ERTS_PSFLG_RUNNING` and `ERTS_PSFLG_GC`.
const RUNNING: u64 = 1 << 15;
const COLLECTING: u64 = 1 << 17;

/// Indexes of words: `stop`, `heap`, `sig_qs.first`, `sig_qs.cont`, `u.initial` and `live_hf_end`.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    stack_top: usize,
    heap: usize,
    inner_queue: usize,
    middle_queue: usize,
    initial_call: usize,
    fragment_end: usize,
}

impl Layout {
    /// `None` unless the process has no signals, since an empty queue points to itself.
    pub fn prove(terms: &Terms<'_>, address: Address) -> Option<Self> {
        let [stack_top, heap, instruction, initial_call] =
            ErlangProcess::read(terms, address)?.places()?;
        let fields: [u64; WORDS] = words::read(terms.memory, address)?;
        let is_empty_queue =
            |&at: &usize| fields.get(at..at + 2) == Some(&[0, words::at(address, at as u64).0]);
        let inner_queue = (instruction..initial_call).find(is_empty_queue)?;
        let middle_queue = (inner_queue + 3..=inner_queue + 4).find(is_empty_queue)?;
        // The counts of collections moved out of the way in OTP 27.
        let fragment_end = initial_call + if terms.release < 27 { 15 } else { 14 };
        let fits = fragment_end + 17 <= WORDS
            && fields[fragment_end] == NO_FRAGMENT
            && is_empty_queue(&(fragment_end + 11));
        fits.then_some(Self {
            stack_top,
            heap,
            inner_queue,
            middle_queue,
            initial_call,
            fragment_end,
        })
    }
}

/// One process's record, as it was read.
pub(super) struct Record<'a> {
    pub layout: &'a Layout,
    pub bytes: &'a [u8; WORDS * 8],
}

/// A list of signals.
pub(super) struct Queue {
    pub first: Address,
    pub last: Address,
}

impl Record<'_> {
    fn word(&self, index: usize) -> u64 {
        self.bytes.as_chunks().0.get(index).map_or(0, |&word| u64::from_le_bytes(word))
    }

    /// By its distance from `live_hf_end`.
    fn late(&self, distance: isize) -> u64 {
        self.word(self.layout.fragment_end.wrapping_add_signed(distance))
    }

    pub fn pid(&self) -> Option<u64> {
        Some(self.word(0)).filter(|&id| terms::is_pid(id))
    }

    /// The young heap with the stack, and the old heap: where each starts, is filled to, and ends.
    pub fn heaps(&self) -> [[u64; 3]; 2] {
        let Layout { stack_top, heap, initial_call, .. } = *self.layout;
        [[heap, stack_top - 1, heap + 1], [initial_call + 9, initial_call + 8, initial_call + 7]]
            .map(|fields| fields.map(|index| self.word(index)))
    }

    /// What `process_info` gives as `memory`, but for the messages; and how much of that is filled.
    pub fn size(&self) -> Option<(u64, u64)> {
        let [[start, top, end], [old_start, old_top, old_end]] = self.heaps();
        let young = plausible(self.word(self.layout.heap + 3))? * 8;
        let rest = OWN_SIZE + plausible(self.late(2))? * 8;
        let stack = end.saturating_sub(self.word(self.layout.stack_top));
        let is_abandoned = self.word(self.layout.heap + 2) != 0;
        let filled =
            if is_abandoned { young } else { top.saturating_sub(start).saturating_add(stack) };
        let old = plausible(old_end.wrapping_sub(old_start))?;
        let old_filled = old_top.saturating_sub(old_start).min(old);
        Some((plausible(young + old + rest)?, filled.min(young) + old_filled + rest))
    }

    /// The bytes of the binaries that its heaps refer to, by the collector's account.
    pub fn binary_bytes(&self) -> u64 {
        [-3, 6].into_iter().filter_map(|field| plausible(self.late(field).saturating_mul(8))).sum()
    }

    /// The list of its binaries, and that of those which are being appended to.
    pub fn binary_lists(&self) -> [Address; 2] {
        [-4, -2].map(|field| Address(self.late(field)))
    }

    /// The mailbox, and the two queues of signals on their way to it.
    pub fn queues(&self) -> [Queue; 3] {
        let Layout { inner_queue, middle_queue, fragment_end, .. } = *self.layout;
        [inner_queue, middle_queue, fragment_end + 11]
            .map(|at| Queue { first: Address(self.word(at)), last: Address(self.word(at + 1)) })
    }

    /// A little low while other signals are on their way among the messages.
    pub fn message_count(&self) -> u64 {
        let Layout { inner_queue, middle_queue, fragment_end, .. } = *self.layout;
        // Since OTP 27 the mailbox has a count of its own, before the middle queue.
        let counts: &[usize] = match middle_queue - inner_queue {
            3 => &[middle_queue + 5, fragment_end + 13],
            _ => &[inner_queue + 3, middle_queue + 4, fragment_end + 13],
        };
        counts.iter().map(|&at| self.word(at)).filter(|&count| count < 1 << 32).sum()
    }

    /// The buffers that contending senders fill in place of the outer queue.
    pub fn signal_buffers(&self) -> Address {
        Address(self.late(16))
    }

    /// Its `ErtsPSD`, which few processes have.
    pub fn rare_data(&self) -> Address {
        Address(self.late(3))
    }

    pub fn is_collecting(&self) -> bool {
        self.late(9) & COLLECTING != 0
    }

    /// On a normal scheduler, where its saved stack is out of date.
    pub fn is_running(&self) -> bool {
        self.late(9) & RUNNING != 0
    }

    /// The module and function that it started in, and its parent.
    pub fn origin(&self) -> [u64; 3] {
        [0, 1, 4].map(|field| self.word(self.layout.initial_call + field))
    }
}
