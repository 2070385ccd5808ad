//! ETS tables, found through their owners (`erl_db_util.h` and its neighbours, OTP 25 to 29).

use super::binaries::Walked;
use super::ranking::{Groups, Largest};
use super::{plausible, scaled};
use crate::hosts::beam::terms::{self, Terms};
use crate::hosts::beam::words;
use crate::process::{Address, Memory};
use crate::report::{HOLDERS_OF_A_KIND, SMALLEST_HOLDER};

/// `ERTS_PSD_ETS_OWNED_TABLES` (`erl_process.h`).
const OWNED_TABLES: u64 = 6;
const MOST_TABLES: usize = 1 << 18;
/// So many of the largest are glanced at for binaries. The very largest get a close look, and so do
/// those in which the glance finds some.
const SEARCHED: usize = 256;
const CLOSE_LOOKS: usize = 32;
/// The objects that each reads.
const GLANCE: u64 = 8;
const CLOSE_LOOK: u64 = 256;

// Words of a `DbTableCommon`. Those after the locks are counted from `owner`.
const WORDS: usize = 52;
const NEXT_OWNED: usize = 4;
const OWNER: std::ops::Range<usize> = 14..28;
const NAME: usize = 4;
const COUNTERS: usize = 7;
const STATUS: usize = 13;
const END: usize = 16;

// Bits of `status`.
const ORDERED: u64 = 1 << 7;
const CONCURRENT_ORDERED: u64 = 1 << 8;

#[derive(Clone, Copy)]
pub(super) struct Table {
    pub address: Address,
    pub owner: Address,
    /// An atom.
    pub name: u64,
    pub objects: u64,
    /// What `ets:info` gives as `memory`, in bytes.
    pub bytes: u64,
    pub binaries: u64,
}

/// Their owners' lists, while the processes are gone through.
#[derive(Default)]
pub(super) struct Tables {
    /// The first table of each list, with its owner's address and pid.
    found: Vec<(Address, Address, u64)>,
}

impl Tables {
    pub fn add_those_of(&mut self, terms: &Terms<'_>, owner: Address, pid: u64, data: Address) {
        let first = (data.0 != 0).then(|| terms.memory.read_address(words::at(data, OWNED_TABLES)));
        self.found.extend(first.flatten().filter(|first| first.0 != 0).map(|it| (it, owner, pid)));
    }

    /// The largest, and all of them by name. `counters` is how many a table may spread its size over.
    pub fn weigh(self, terms: &Terms<'_>, counters: u64) -> (Vec<Table>, Groups) {
        let (mut largest, mut groups, mut seen) = (Largest::new(SEARCHED), Groups::default(), 0);
        for (first, owner, pid) in self.found {
            let mut address = first;
            while seen < MOST_TABLES
                && let Some(record) = Record::read(terms.memory, address, pid)
            {
                if let Some([objects, bytes]) = record.counters(terms.memory, counters) {
                    let name = record.field(NAME);
                    let table = Table { address, owner, name, objects, bytes, binaries: 0 };
                    largest.offer(bytes, (table, pid));
                    groups.add([name, 0, 0], [bytes; 2], owner);
                }
                (address, seen) = (Address(record.fields[NEXT_OWNED]), seen + 1);
                if address == first {
                    break;
                }
            }
        }
        let mut close_looks = 0;
        let search = |(rank, (_, (table, pid))): (usize, (u64, (Table, u64)))| {
            let record =
                Record::read(terms.memory, table.address, pid).filter(|_| table.objects > 0);
            let sample = |samples| record.as_ref()?.binaries(terms, table.objects, samples);
            let mut binaries = sample(GLANCE).unwrap_or(0);
            if (rank < HOLDERS_OF_A_KIND || binaries >= SMALLEST_HOLDER / 4)
                && close_looks < CLOSE_LOOKS
            {
                (binaries, close_looks) = (sample(CLOSE_LOOK).unwrap_or(binaries), close_looks + 1);
            }
            Table { binaries, ..table }
        };
        (largest.items.into_iter().enumerate().map(search).collect(), groups)
    }
}

struct Record {
    fields: [u64; WORDS],
    owner: usize,
}

impl Record {
    /// Proved by its owner's pid, its name, and its number of counters.
    fn read(memory: &dyn Memory, address: Address, pid: u64) -> Option<Self> {
        let fields = words::read::<WORDS>(memory, address)?;
        let owner = OWNER.clone().find(|&at| {
            fields[at] == pid
                && terms::is_atom(fields[at + NAME])
                && fields[at + COUNTERS] as u32 == 2
        })?;
        Some(Self { fields, owner })
    }

    fn field(&self, index: usize) -> u64 {
        self.fields.get(self.owner + index).copied().unwrap_or(0)
    }

    /// Objects and bytes. Decentralized counters have a cache line for each scheduler (`erl_flxctr.h`).
    fn counters(&self, memory: &dyn Memory, most: u64) -> Option<[u64; 2]> {
        let mut sums = [self.field(COUNTERS + 1), self.field(COUNTERS + 2)];
        if (self.field(COUNTERS) >> 32) as u8 != 0 {
            let array = Address(std::mem::take(&mut sums)[0]);
            // The allocator's header has the block's size, which includes a line for alignment.
            let block = memory.read_u64(memory.read_address(array)? - 8)? as u32;
            let lines = (u64::from(block).saturating_sub(16) / 64).saturating_sub(1).min(most);
            for line in words::read_up_to(memory, array + 16, lines as usize * 8).as_chunks::<8>().0
            {
                sums = [0, 1].map(|counter| sums[counter].wrapping_add(line[counter]));
            }
        }
        Some([plausible(sums[0]).unwrap_or(0), plausible(sums[1])?])
    }

    /// Its share in binaries outside it, from an even sample of its objects.
    fn binaries(&self, terms: &Terms<'_>, objects: u64, samples: u64) -> Option<u64> {
        let (memory, status) = (terms.memory, self.field(STATUS));
        let share = |list: u64| Walked::list(terms, Address(list), 16).share;
        // OTP 25 has one more common field, which is null but during a long insertion.
        let mut own = (END..END + 2).map(|index| self.field(index)).filter(|&word| word != 0);
        if status & (ORDERED | CONCURRENT_ORDERED) == 0 {
            let (sum, read) = self.in_hash(memory, samples, share)?;
            return Some(scaled(sum, objects, read));
        }
        let mut nodes = vec![own.next()?];
        if status & CONCURRENT_ORDERED != 0 {
            nodes = self.subtrees(memory, nodes[0], samples as usize)?;
        }
        // The top of a balanced tree is spread evenly over its keys.
        let (mut sum, mut read) = (0, 0);
        while read < samples
            && let Some(&node) = nodes.get(read as usize)
        {
            let [left, right, _, list] = words::read(memory, Address(node))?;
            nodes.extend([left, right].into_iter().filter(|&child| child != 0));
            (sum, read) = (sum + share(list), read + 1);
        }
        Some(scaled(sum, objects, read))
    }

    /// The shares of some objects, and how many those are.
    /// `DbTableHash` has a mask, the count of slots that it covers, a limit, and the segments.
    fn in_hash(
        &self,
        memory: &dyn Memory,
        samples: u64,
        share: impl Fn(u64) -> u64,
    ) -> Option<(u64, u64)> {
        const FIRST_SEGMENT: u64 = 256;
        const SEGMENT: u64 = 2048;
        const LONGEST_CHAIN: usize = 16;
        let mask = (END..END + 3).find(|&at| {
            let size = self.field(at).wrapping_add(1);
            size >= FIRST_SEGMENT
                && size.is_power_of_two()
                && (size / 2..=size).contains(&self.field(at + 1))
        })?;
        let (slots, segments) = (plausible(self.field(mask + 1))?, Address(self.field(mask + 3)));
        // A few objects are easily missed, and their slots are in one page.
        let samples = if slots == FIRST_SEGMENT { slots } else { samples };
        let (mut sum, mut read) = (0, 0);
        for slot in (0..samples).map(|nth| nth * slots / samples) {
            let shifted = slot + SEGMENT - FIRST_SEGMENT;
            let segment = memory.read_address(words::at(segments, shifted / SEGMENT))?;
            let index = if slot < FIRST_SEGMENT { slot } else { shifted % SEGMENT };
            let mut object = memory.read_u64(words::at(segment, index))?;
            for _ in 0..LONGEST_CHAIN {
                if object == 0 {
                    break;
                }
                let [next, _, list] = words::read(memory, Address(object))?;
                (sum, read, object) = (sum + share(list), read + 1, next);
            }
        }
        Some((sum, read))
    }

    /// The roots of the plain trees under a `DbTableCATreeNode`. Its locks are as the table's own.
    fn subtrees(&self, memory: &dyn Memory, root: u64, most: usize) -> Option<Vec<u64>> {
        const READ_WRITE_LOCK: usize = 10;
        let mutex = self.owner.checked_sub(7 + READ_WRITE_LOCK)?;
        let (mut nodes, mut roots) = (vec![root], Vec::new());
        for index in 0..most {
            let Some(&node) = nodes.get(index) else { break };
            let fields: [u64; 20] = words::read(memory, Address(node))?;
            match fields[0] as u8 {
                0 => nodes.extend(fields.get(6 + mutex..8 + mutex)?),
                _ => roots.extend(Some(fields[3 + READ_WRITE_LOCK]).filter(|&root| root != 0)),
            }
        }
        Some(roots)
    }
}
