//! From what was weighed to the report's holders, with their names and places.

use super::allocators::{Allocator, Allocators};
use super::ets::Table;
use super::processes::{Scan, Weights, by_allocator};
use super::ranking::{Group, Groups, SAMPLES};
use super::record;
use super::{Census, scaled};
use crate::hosts::beam::code::Code;
use crate::hosts::beam::globals::Globals;
use crate::hosts::beam::process::{self, ErlangProcess};
use crate::hosts::beam::stack;
use crate::hosts::beam::terms::Terms;
use crate::process::Address;
use crate::report::{Fact, Frame, HOLDERS_OF_A_KIND, Holder, Language, SMALLEST_HOLDER};

/// Fewer processes or tables of one origin are not a holder together.
const SMALLEST_GROUP: u64 = 24;
const STACK_WORDS: u64 = 256;
const FRAMES: usize = 8;
/// A process with fewer messages is not said to have any.
const MANY_MESSAGES: u64 = 100;
/// Terms cannot be measured while they are collected, so a message is then taken to be this large at most.
const LARGE_MESSAGE: u64 = 4 << 10;

pub(super) fn list(
    terms: &Terms<'_>,
    globals: &Globals,
    mut scan: Scan,
    allocators: Option<&Allocators>,
    census: &mut Census,
) {
    let counters = allocators.map_or(1024, |it| it.width);
    let (tables, by_name) = std::mem::take(&mut scan.tables).weigh(terms, counters);
    let mut list = List { terms, code: Code::new(terms, globals), holders: Vec::new() };
    if let Some(allocators) = allocators {
        let in_tables: u64 = tables.iter().map(|table| table.binaries).sum();
        let binaries = unclaimed(&scan, 1, allocators.size(Allocator::Binary));
        let heaps = settle_heaps(&mut scan, allocators.size(Allocator::Heap));
        let apart = [
            Allocator::Heap,
            Allocator::Ets,
            Allocator::Binary,
            Allocator::Literal,
            Allocator::Driver,
        ];
        let records = scan.count.saturating_mul(record::OWN_SIZE);
        let apart = apart.iter().fold(records, |sum, &it| sum.saturating_add(allocators.size(it)));
        let rest = [
            ("native", crate::report::ENIF_ALLOC, allocators.size(Allocator::Driver)),
            (
                "native",
                "NIF resources, and binaries whose holder was not found",
                binaries.saturating_sub(in_tables),
            ),
            (
                "persistent_term",
                "persistent terms, with the literals of loaded code",
                allocators.size(Allocator::Literal),
            ),
            ("vm", crate::report::LOOSE_TERMS, heaps),
            (
                "vm",
                "the VM's own tables, monitors, timers and ports",
                allocators.total().saturating_sub(apart),
            ),
        ];
        for (kind, name, bytes) in rest {
            list.add(Holder::whole(kind, name, bytes), None);
        }
    }
    scan.largest.iter().for_each(|process| list.process(process));
    list.groups(scan.groups);
    list.tables(tables, by_name);
    census.holders = list.holders;
}

/// What is left of an allocator's `total` after the processes' parts of it.
fn unclaimed(scan: &Scan, allocator: usize, total: u64) -> u64 {
    let parts = scan.largest.iter().map(|it| by_allocator(it)[allocator]);
    parts.fold(total.saturating_sub(scan.others[allocator]), u64::saturating_sub)
}

/// Corrects the long mailboxes, which were only sampled, by the allocator's total. Returns the rest.
fn settle_heaps(scan: &mut Scan, total: u64) -> u64 {
    // Then the rest is the heap that is being filled.
    if scan.largest.iter().any(|it| it.is_collecting && it.heap > total / 32) {
        return 0;
    }
    let sampled = || scan.largest.iter().map(|it| it.mailbox).filter(|it| it.most > 0);
    let estimated: u64 = sampled().map(|it| it.bytes).sum();
    let room: u64 = sampled().map(|it| it.most.saturating_sub(it.bytes)).sum();
    let found = unclaimed(scan, 0, total + estimated);
    let more = found.saturating_sub(estimated);
    for it in scan.largest.iter_mut().map(|it| &mut it.mailbox).filter(|it| it.most > 0) {
        it.bytes = match more {
            0 => scaled(it.bytes, found, estimated),
            _ => it.bytes + scaled(more.min(room), it.most.saturating_sub(it.bytes), room),
        };
    }
    more.saturating_sub(room)
}

struct List<'a> {
    terms: &'a Terms<'a>,
    code: Code<'a>,
    holders: Vec<Holder>,
}

impl List<'_> {
    /// Adds the facts of `process`. `None` if the holder is too small to list.
    fn add(&mut self, mut holder: Holder, process: Option<Address>) -> Option<&mut Holder> {
        (holder.bytes >= SMALLEST_HOLDER).then_some(())?;
        if let Some(address) = process {
            let [pid, name] = process::names(self.terms, address).unwrap_or_default();
            let process = ErlangProcess::read(self.terms, address);
            let facts = [
                ("erlang_process", pid),
                ("registered_name", name),
                ("initial_call", process.as_ref().and_then(ErlangProcess::initial_call)),
                ("started_as", process.as_ref().and_then(ErlangProcess::started_as)),
            ];
            holder
                .facts
                .extend(facts.into_iter().filter_map(|(name, it)| Some(Fact::new(name, it?))));
        }
        self.holders.push(holder);
        self.holders.last_mut()
    }

    fn place(&mut self, address: Address, is_running: bool) -> Vec<Frame> {
        let Some(process) = ErlangProcess::read(self.terms, address) else { return Vec::new() };
        let in_nif = || {
            let function = Some(process.current_function().filter(|_| !is_running)?.0);
            Some(Frame { language: Language::Erlang, function, ..Frame::default() })
        };
        let mut frames =
            Vec::from_iter(self.code.running(process.saved_instruction()).or_else(in_nif));
        if !is_running {
            frames.extend(stack::walk(
                &mut self.code,
                self.terms.memory,
                process.stack(),
                STACK_WORDS,
            ));
        }
        frames.truncate(FRAMES);
        frames
    }

    fn process(&mut self, it: &Weights) {
        let mailbox = it.mailbox;
        let on_heap =
            if it.is_collecting { mailbox.count * LARGE_MESSAGE } else { mailbox.on_heap };
        let queued = mailbox.bytes + mailbox.binaries;
        let count = Some(mailbox.count);
        // A heap that is mostly waiting messages counts as the mailbox. Each part is a kind, its
        // bytes, those that are filled, its messages, and its bytes in binaries.
        let parts = match on_heap >= it.filled / 2 {
            true => {
                let outside = queued + it.binaries;
                vec![(
                    "mailbox",
                    it.heap + outside,
                    it.filled + outside,
                    count,
                    mailbox.binaries + it.binaries,
                )]
            }
            false => vec![
                ("process", it.heap, it.filled, count.filter(|&count| count >= MANY_MESSAGES), 0),
                ("mailbox", queued, queued, count, mailbox.binaries),
                ("binaries", it.binaries, it.binaries, None, 0),
            ],
        };
        let id = self.terms.pid(it.pid, it.address).unwrap_or_else(|| it.address.to_string());
        for (index, (kind, bytes, in_use, count, binaries)) in parts.into_iter().enumerate() {
            if bytes < SMALLEST_HOLDER {
                continue;
            }
            let holder = Holder {
                in_use,
                count,
                binaries: (binaries > 0).then_some(binaries),
                collecting: it.is_collecting && index == 0,
                frames: self.place(it.address, it.is_running || it.is_collecting),
                ..Holder::whole(kind, &id, bytes)
            };
            if let Some(holder) = self.add(holder, Some(it.address)) {
                holder.name = holder.fact("registered_name").unwrap_or(&id).to_owned();
            }
        }
    }

    /// One of the group's processes that was started as most of them were, if most were started alike.
    fn typical(&self, group: &Group) -> Option<Address> {
        let start_of = |&address| {
            let process = ErlangProcess::read(self.terms, address)?;
            Some([process.started_as(), process.initial_call(), process.registered_name()])
        };
        let started: Vec<_> = group.samples.iter().map(start_of).collect();
        let is_usual = |it: &Option<_>| {
            it.is_some() && started.iter().filter(|other| *other == it).count() > SAMPLES / 2
        };
        Some(group.samples[started.iter().position(is_usual)?])
    }

    fn groups(&mut self, groups: Groups) {
        for group in largest(groups) {
            let ([module, function, parent], typical) = (group.key, self.typical(&group));
            let holder = Holder {
                in_use: group.in_use,
                count: Some(group.members),
                frames: typical.map_or_else(Vec::new, |it| self.place(it, false)),
                ..Holder::whole(
                    "processes",
                    &format!("{module:x}:{function:x}:{parent:x}"),
                    group.bytes,
                )
            };
            if let Some(holder) = self.add(holder, typical) {
                let started = holder.fact("started_as").or(holder.fact("initial_call"));
                holder.name = started.unwrap_or("various functions").to_owned();
            }
        }
    }

    fn tables(&mut self, mut tables: Vec<Table>, mut by_name: Groups) {
        let terms = self.terms;
        let name = |atom| terms.atom(atom).unwrap_or_else(|| "?".to_owned());
        tables.sort_by_cached_key(|table| !(table.bytes + table.binaries));
        for table in tables.iter().take(HOLDERS_OF_A_KIND) {
            by_name.remove([table.name, 0, 0], [table.bytes; 2]);
            let holder = Holder {
                name: name(table.name),
                count: Some(table.objects),
                binaries: (table.binaries > 0).then_some(table.binaries),
                ..Holder::whole("ets", &table.address.to_string(), table.bytes + table.binaries)
            };
            self.add(holder, Some(table.owner));
        }
        for group in largest(by_name) {
            let holder = Holder {
                name: name(group.key[0]),
                count: Some(group.members),
                ..Holder::whole("ets_tables", &format!("{:x}", group.key[0]), group.bytes)
            };
            self.add(holder, self.typical(&group));
        }
    }
}

fn largest(Groups(mut groups): Groups) -> impl Iterator<Item = Group> {
    groups.retain(|group| group.members >= SMALLEST_GROUP);
    groups.sort_by_cached_key(|group| !group.bytes);
    groups.into_iter().take(HOLDERS_OF_A_KIND)
}
