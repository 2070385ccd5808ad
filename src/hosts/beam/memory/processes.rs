//! One pass over every process, which weighs each roughly and keeps the largest.

use super::binaries::Walked;
use super::ets::Tables;
use super::mailbox::Mailbox;
use super::ranking::{Groups, Key, Largest};
use super::record::{self, Layout, Record};
use super::scaled;
use crate::hosts::beam::terms::{self, Terms};
use crate::process::{Address, Memory};
use crate::report::HOLDERS_OF_A_KIND;

/// Records are read in the order of their addresses, so many at a time and this many bytes at once.
const BATCH: usize = 64 << 10;
const READ: usize = 128 << 10;
/// Following pointers is slow, so the pass does it for only so many processes, and a little way.
const GLANCES: u32 = 4000;
const GLANCE: usize = 2;
/// How far they are followed for the largest.
const MESSAGES: usize = 512;
const BINARIES: usize = 2048;
/// Fewer bytes of binaries are not worth a glance.
const FEW_BINARIES: u64 = 32 << 10;
/// For a message that was not read.
const USUAL_MESSAGE: u64 = 200;

#[derive(Clone, Copy)]
pub(super) struct ProcessTable {
    slots: Address,
    pub size: u64,
}

impl ProcessTable {
    /// `ErtsPTabReadOnlyData` (`erl_ptab.h`), whose masks have 32 bits in OTP 25. The table of ports
    /// looks the same, but does not start with the process `init`.
    pub fn find(memory: &dyn Memory, variables: &[u64]) -> Option<Self> {
        variables.windows(4).find_map(|fields| {
            let (slots, size) = (Address(fields[0]), fields[2] & 0xffff_ffff);
            (size >= 1024 && size.is_power_of_two()).then_some(())?;
            [fields[2] >> 32, fields[3]].contains(&(size - 1)).then_some(())?;
            terms::is_pid(memory.read_u64(memory.read_address(slots)?)?)
                .then_some(Self { slots, size })
        })
    }

    /// Visits the processes' addresses, in sorted batches.
    fn each_batch(self, memory: &dyn Memory, mut visit: impl FnMut(&[u64])) {
        let (mut batch, mut buffer) = (Vec::new(), vec![0; READ]);
        for start in (0..self.size * 8).step_by(READ) {
            let room = &mut buffer[..READ.min((self.size * 8 - start) as usize)];
            let length = memory.read_some(self.slots + start, room);
            let slots = room[..length].as_chunks().0.iter().map(|&slot| u64::from_le_bytes(slot));
            batch.extend(slots.filter(|&slot| slot != 0));
            if batch.len() >= BATCH || start + READ as u64 >= self.size * 8 {
                batch.sort_unstable();
                visit(&batch);
                batch.clear();
            }
        }
    }
}

/// What one process holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Weights {
    pub address: Address,
    pub pid: u64,
    pub origin: Key,
    pub heap: u64,
    pub filled: u64,
    pub binaries: u64,
    pub mailbox: Mailbox,
    pub is_collecting: bool,
    pub is_running: bool,
}

impl Weights {
    /// Without what takes following pointers.
    fn of(address: Address, record: &Record<'_>) -> Option<Self> {
        let (heap, filled) = record.size()?;
        Some(Self {
            address,
            pid: record.pid()?,
            origin: record.origin(),
            heap,
            filled,
            is_collecting: record.is_collecting(),
            is_running: record.is_running(),
            ..Self::default()
        })
    }

    /// All that it holds, and how much of that is filled.
    pub fn sums(&self) -> [u64; 2] {
        let outside = self.binaries + self.mailbox.bytes + self.mailbox.binaries;
        [self.heap + outside, self.filled + outside]
    }
}

#[derive(Default)]
pub(super) struct Scan {
    /// By heap, by mailbox and by binaries, each weighed with care.
    pub largest: Vec<Weights>,
    /// The others, by where they came from.
    pub groups: Groups,
    /// The others' bytes in heaps and messages, and in binaries.
    pub others: [u64; 2],
    pub tables: Tables,
    pub count: u64,
}

impl Scan {
    pub fn of(terms: &Terms<'_>, table: ProcessTable) -> Option<Self> {
        let mut scan = Self::default();
        let mut largest = [(); 3].map(|()| Largest::new(HOLDERS_OF_A_KIND));
        let (mut layout, mut glances, mut buffer) = (None, Glances::default(), vec![0; READ]);
        table.each_batch(terms.memory, |batch| {
            let prove =
                || batch.iter().take(4096).find_map(|&at| Layout::prove(terms, Address(at)));
            layout = layout.or_else(prove);
            let Some(layout) = &layout else { return };
            each_record(terms.memory, batch, &mut buffer, |address, bytes| {
                let record = Record { layout, bytes };
                let Some(it) = glances.weigh(terms, address, &record) else { return };
                let sizes = [it.heap, it.mailbox.bytes + it.mailbox.binaries, it.binaries];
                largest.iter_mut().zip(sizes).for_each(|(list, size)| list.offer(size, it));
                scan.groups.add(it.origin, it.sums(), address);
                for (sum, part) in scan.others.iter_mut().zip(by_allocator(&it)) {
                    *sum = sum.saturating_add(part);
                }
                scan.count += 1;
                scan.tables.add_those_of(terms, address, it.pid, record.rare_data());
            });
        });
        let layout = layout?;
        for (_, rough) in largest.iter().flat_map(|list| &list.items) {
            if scan.largest.iter().all(|known| known.address != rough.address) {
                scan.groups.remove(rough.origin, rough.sums());
                for (sum, part) in scan.others.iter_mut().zip(by_allocator(rough)) {
                    *sum = sum.saturating_sub(part);
                }
                scan.largest.push(weigh_closely(terms, &layout, rough).unwrap_or(*rough));
            }
        }
        Some(scan)
    }
}

/// Its bytes in `eheap_alloc`, and in `binary_alloc`.
pub(super) fn by_allocator(it: &Weights) -> [u64; 2] {
    [it.heap - record::OWN_SIZE + it.mailbox.bytes, it.binaries + it.mailbox.binaries]
}

fn each_record(
    memory: &dyn Memory,
    mut addresses: &[u64],
    buffer: &mut [u8],
    mut visit: impl FnMut(Address, &[u8; record::WORDS * 8]),
) {
    const SIZE: usize = record::WORDS * 8;
    while let Some(&first) = addresses.first() {
        // Few records among much else are quicker to read one by one.
        let is_near =
            |pair: &[u64]| pair[1] - pair[0] < 8192 && pair[1] - first <= (READ - SIZE) as u64;
        let (run, rest) =
            addresses.split_at(1 + addresses.windows(2).take_while(|it| is_near(it)).count());
        let span = (run[run.len() - 1] - first) as usize + SIZE;
        let length = memory.read_some(Address(first), &mut buffer[..span]);
        for &address in run {
            let bytes = buffer[..length].get((address - first) as usize..);
            bytes.and_then(<[u8]>::first_chunk).inspect(|bytes| visit(Address(address), bytes));
        }
        addresses = rest;
    }
}

/// What the pass has learned by following pointers.
#[derive(Default)]
struct Glances {
    taken: u32,
    /// The most messages, and bytes of binaries, of a process that was looked at.
    most: [u64; 2],
    /// The sums of the binaries' whole sizes, and of the shares in them.
    binaries: (u64, u64),
}

impl Glances {
    fn weigh(
        &mut self,
        terms: &Terms<'_>,
        address: Address,
        record: &Record<'_>,
    ) -> Option<Weights> {
        let mut it = Weights::of(address, record)?;
        let (count, whole) = (record.message_count(), record.binary_bytes());
        if count > 0 || record.signal_buffers().0 != 0 {
            it.mailbox = match self.allows(0, count) {
                true => Mailbox::of(terms, record, GLANCE),
                false => Mailbox { count, bytes: count * USUAL_MESSAGE, ..Mailbox::default() },
            };
        }
        it.binaries = if whole < FEW_BINARIES && record.binary_lists()[1].0 == 0 {
            whole
        } else if self.allows(1, whole) {
            let share = binaries(terms, record, 4 * GLANCE);
            self.binaries = (self.binaries.0 + whole, self.binaries.1 + share.min(whole));
            share
        } else {
            scaled(whole, self.binaries.1, self.binaries.0)
        };
        Some(it)
    }

    /// One that stands out is looked at even when the others have used up the glances.
    fn allows(&mut self, measure: usize, value: u64) -> bool {
        let is_allowed = self.taken < GLANCES || value / 2 > self.most[measure];
        if is_allowed {
            (self.taken, self.most[measure]) = (self.taken + 1, self.most[measure].max(value));
        }
        is_allowed
    }
}

fn weigh_closely(terms: &Terms<'_>, layout: &Layout, rough: &Weights) -> Option<Weights> {
    let mut bytes = [0; record::WORDS * 8];
    terms.memory.read(rough.address, &mut bytes)?;
    let record = Record { layout, bytes: &bytes };
    Some(Weights {
        binaries: binaries(terms, &record, BINARIES),
        mailbox: Mailbox::of(terms, &record, MESSAGES),
        ..Weights::of(rough.address, &record).filter(|now| now.pid == rough.pid)?
    })
}

fn binaries(terms: &Terms<'_>, record: &Record<'_>, limit: usize) -> u64 {
    let [fixed, growing] = record.binary_lists().map(|list| Walked::list(terms, list, limit));
    fixed.extended_to(record.binary_bytes().saturating_sub(growing.whole)) + growing.share
}
