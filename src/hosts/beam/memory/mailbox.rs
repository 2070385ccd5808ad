//! The messages that wait for a process, weighed by a sample (`erl_message.h`, OTP 25 to 29).

use super::binaries::Walked;
use super::record::{Queue, Record};
use super::{plausible, scaled};
use crate::hosts::beam::terms::{self, Terms};
use crate::hosts::beam::words;
use crate::process::Address;

/// `ErtsMessageRef`, and what an `ErlHeapFragment` and its block add to that.
const MESSAGE: u64 = 40;
const FRAGMENT: u64 = 48;
/// `data` of a message that has its fragment inside it.
const COMBINED: u64 = 1;
/// The low bits of the tag of a signal that is no message.
const OTHER_SIGNAL: u64 = 0x30;
const BUFFERS: usize = 64;
const BUFFER_WORDS: usize = 16;
/// How many words of the terms on its heap are followed, for each message that may be read.
const TERM_WORDS: usize = 64;

#[derive(Clone, Copy, Default)]
pub(super) struct Mailbox {
    pub count: u64,
    /// Outside the process's heap.
    pub bytes: u64,
    /// The most that `bytes` may be, if the sample was not typical. Zero if all were read.
    pub most: u64,
    pub on_heap: u64,
    pub binaries: u64,
}

impl Mailbox {
    /// Reads `limit` messages at the front of each queue, and the last.
    pub fn of(terms: &Terms<'_>, record: &Record<'_>, limit: usize) -> Self {
        let mut reader = Reader { terms, record, term_words: limit * TERM_WORDS, sized: (0, 0) };
        let (buffered, buffers) = buffers(terms, record.signal_buffers());
        let (mut seen, mut read, mut unsized_on_heap, mut largest) = (Self::default(), 0, 0, None);
        let queues = record.queues().into_iter().map(|queue| (queue, limit));
        for (queue, limit) in queues.chain(buffers.into_iter().map(|it| (it, limit.div_ceil(16)))) {
            let mut next = queue.first;
            for _ in 0..limit {
                let Some((message, link)) = reader.message(next) else { break };
                (seen.count, seen.bytes) = (seen.count + message.count, seen.bytes + message.bytes);
                seen.binaries += message.binaries;
                (read, unsized_on_heap, next) = (read + 1, unsized_on_heap + message.on_heap, link);
            }
            if next.0 != 0 {
                largest = largest.max(Some(reader.message(queue.last).map_or(0, |it| it.0.bytes)));
            }
        }
        seen.on_heap = scaled(reader.sized.1, unsized_on_heap, reader.sized.0);
        let Some(largest) = largest else { return seen };
        let count = seen.count.max(record.message_count() + buffered);
        let [bytes, on_heap, binaries] = [seen.bytes, seen.on_heap, seen.binaries]
            .map(|sum| scaled(sum, count, if seen.count > 0 { seen.count } else { read }));
        // The collector moves the oldest to the heap, and a sender may put the last there. Those in
        // between are outside if the heap is too small for all.
        let overflow = on_heap.saturating_sub(record.size().map_or(on_heap, |(_, filled)| filled));
        let most = if largest > MESSAGE {
            2 * (bytes + on_heap).max(scaled(largest, count, 1))
        } else {
            bytes + 2 * overflow
        };
        Self { count, bytes, most, on_heap, binaries }
    }
}

struct Reader<'a> {
    terms: &'a Terms<'a>,
    record: &'a Record<'a>,
    /// How many more may be followed.
    term_words: usize,
    /// How many terms on the heap were measured, and their bytes.
    sized: (u64, u64),
}

impl Reader<'_> {
    /// A mailbox of this signal alone, whose `on_heap` is 1 or 0; and the next signal.
    fn message(&mut self, at: Address) -> Option<(Mailbox, Address)> {
        let memory = self.terms.memory;
        let [next, data, term] = (at.0 != 0).then(|| words::read(memory, at))??;
        let mut it = Mailbox { count: 1, bytes: MESSAGE, ..Mailbox::default() };
        if term & 0x3f == OTHER_SIGNAL {
            it.count = 0;
        } else if data == 0 {
            it.on_heap = 1;
            self.measure(term);
        } else {
            // Tracing probes add a term to the message. A fragment starts with a pointer.
            let has_probes = || memory.read_u64(at + MESSAGE).is_some_and(|word| word & 3 != 0);
            let fragment = match data {
                COMBINED => at + MESSAGE + if has_probes() { 8 } else { 0 },
                _ => Address(data),
            };
            let [_, binaries, binary_words, size, used] = words::read(memory, fragment)?;
            it.bytes += FRAGMENT + plausible(size.saturating_mul(8))?;
            it.binaries = Walked::list(self.terms, Address(binaries), 2)
                .extended_to(plausible(binary_words.saturating_mul(8))?);
            if term & 3 == 0 {
                it.binaries += self.undecoded(words::at(fragment + 40, used)).unwrap_or(0);
            }
        }
        Some((it, Address(next)))
    }

    /// The size of a message from another node, unless that was copied into the fragment. Its
    /// `ErtsDistExternal` is followed by the data's numbers, bounds and binary (`external.h`).
    fn undecoded(&self, external: Address) -> Option<u64> {
        let fields: [u64; 6] = words::read(self.terms.memory, external)?;
        let data =
            fields.into_iter().find(|&word| (1..256).contains(&(Address(word) - external)))?;
        let [_, pieces, start, end, binary] = words::read(self.terms.memory, Address(data))?;
        plausible(end.checked_sub(start)?.checked_mul(pieces.max(1))?).filter(|_| binary != 0)
    }

    /// The collector moves waiting messages to the heap, unless the process has asked it not to.
    fn measure(&mut self, term: u64) {
        if self.term_words == 0 || self.record.is_collecting() {
            return;
        }
        let (memory, heaps) = (self.terms.memory, self.record.heaps());
        let is_on_heap = |&term: &u64| {
            matches!(term & 3, 1 | 2) && heaps.iter().any(|heap| (heap[0]..heap[2]).contains(&term))
        };
        let (mut pending, mut size) = (vec![term], 0);
        while self.term_words > 0
            && let Some(term) = pending.pop()
        {
            let start = Address(term & !7);
            let Some(header) = is_on_heap(&term).then(|| memory.read_u64(start)).flatten() else {
                continue;
            };
            let (length, is_terms) = match terms::boxed(term) {
                None => (2, true),
                Some(_) => self.boxed_size(start, header),
            };
            let followed = if is_terms { (length as usize).min(self.term_words) } else { 0 };
            pending
                .extend(words::read_up_to(memory, start, followed).into_iter().filter(is_on_heap));
            self.term_words -= followed.max(1);
            size += 8 * length;
        }
        if pending.is_empty() || self.sized.0 == 0 {
            self.sized = (self.sized.0 + 1, self.sized.1 + size);
        }
    }

    /// In words, and whether they are terms (`erl_term.h` and `erl_map.h`).
    fn boxed_size(&self, start: Address, header: u64) -> (u64, bool) {
        const TUPLE: u64 = 0;
        const MAP: u64 = 0x3c;
        let (arity, bitmap) = (header >> 6, u64::from((header >> 16) as u16).count_ones().into());
        let (length, is_terms) = match (header & 0x3f, arity & 3) {
            (TUPLE, _) => (arity, true),
            (MAP, 0) => (self.terms.memory.read_u64(start + 8).unwrap_or(0).min(32) + 2, true),
            (MAP, 1) => (bitmap, true),
            (MAP, _) => (1 + bitmap, true),
            _ => (arity & 0xff, false),
        };
        (1 + length.min(1 << 24), is_terms)
    }
}

/// How many messages are in the buffers, and their queues.
fn buffers(terms: &Terms<'_>, array: Address) -> (u64, Vec<Queue>) {
    let length = if array.0 == 0 { 0 } else { BUFFERS * BUFFER_WORDS };
    let all = words::read_up_to(terms.memory, array, length);
    // The queue follows a mutex. Some buffers are always empty, and point to themselves.
    let is_empty = |&at: &usize| all[at] == 0 && all[at + 1] == words::at(array, at as u64).0;
    let place = (0..all.len().saturating_sub(1)).find(is_empty).map(|at| at % BUFFER_WORDS);
    let queues = all.chunks(BUFFER_WORDS).filter_map(|buffer| buffer.get(place?..place? + 3));
    let queues = queues.filter(|queue| queue[0] != 0 && queue[2] < 1 << 32);
    let queue = |queue: &[u64]| Queue { first: Address(queue[0]), last: Address(queue[1]) };
    (queues.clone().map(|queue| queue[2]).sum(), queues.map(queue).collect())
}
