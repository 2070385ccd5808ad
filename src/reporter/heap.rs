//! Reads the tables of [`Allocator`](crate::Allocator) out of a process that may have overwritten them.

use std::collections::BTreeMap;
use std::mem::offset_of;

use crate::handler::incident::UNLOADED_FRAME;
use crate::process::{Address, Memory, Module, module_at};
use crate::report::{
    ENIF_ALLOC, Frame, HeapStack, Holder, MALLOC, Missing, Report, SMALLEST_HOLDER,
};
use crate::watch::allocator::table::{DEPTH, FAILURES, Failure, Profile, SAMPLES, Sample, VERSION};

/// A report keeps this many of the largest stacks whole...
const WHOLE_STACKS: usize = 64;
/// ...and this many of the rest by their innermost frames, so that a holder with many callers still shows.
const SHORT_STACKS: usize = 32;
const SHORT_DEPTH: usize = 8;
/// More bytes than an address space holds.
const HEAVIEST_SAMPLE: u64 = 1 << 48;

/// Adds to `facts` what the profiles hold. `rust` has one for each library that has the allocator.
/// `guests` are those of `LASTGASP_HEAP_PROFILE`, whose libraries become holders.
pub(super) fn read(
    memory: &dyn Memory,
    modules: &[Module],
    rust: &[Address],
    guests: [Option<Address>; 2],
    facts: &mut Report,
) {
    let crashed = facts.crashed_thread().map(|thread| thread.id);
    let mut stacks = Stacks::default();
    for &profile in rust {
        read_profile(memory, profile, &mut stacks, facts);
        if let Some(size) = crashed.and_then(|thread| failed_size(memory, profile, thread)) {
            facts.memory.failed_allocation = Some(size);
        }
    }
    let base = |address| module_at(modules, address).map(|module| module.base);
    let has_allocator: Vec<_> = rust.iter().filter_map(|&profile| base(profile)).collect();
    for (profile, allocator) in guests.into_iter().zip([MALLOC, ENIF_ALLOC]) {
        let Some(profile) = profile.filter(|_| cfg!(checks)) else { continue };
        let mut theirs = Stacks::default();
        read_profile(memory, profile, &mut theirs, facts);
        facts.memory.holders.extend(libraries(&theirs, modules, allocator));
        for (addresses, estimate) in theirs {
            // Such a library's blocks have been counted once already.
            if addresses
                .first()
                .and_then(|&at| base(at))
                .is_none_or(|it| !has_allocator.contains(&it))
            {
                stacks.entry(addresses).or_default().add(estimate);
            }
        }
    }
    facts.memory.heap = condense(stacks);
}

fn read_profile(memory: &dyn Memory, profile: Address, stacks: &mut Stacks, facts: &mut Report) {
    let mut missing = |text| facts.missing.push(Missing::HeapProfile { text });
    let field = |offset: usize| memory.read_u64(profile + offset as u64);
    if field(offset_of!(Profile, version)) != Some(VERSION) {
        let cause = "it was overwritten, or is from another version of lastgasp";
        return missing(format!("the heap profile at {profile}: {cause}"));
    }
    let used = field(offset_of!(Profile, used)).unwrap_or(0).min(SAMPLES as u64);
    let samples = profile + offset_of!(Profile, samples) as u64;
    let addresses = (0..used).map(|number| samples + number * size_of::<Sample>() as u64);
    let damaged = addresses.filter(|&at| read_sample(memory, at, stacks).is_none()).count();
    if damaged > 0 {
        missing(format!("{damaged} samples of the heap profile: they were overwritten"));
    }
    if let Some(dropped @ 1..) = field(offset_of!(Profile, dropped)) {
        missing(format!("{dropped} samples of the heap profile: its table was full"));
    }
}

/// What each library holds, less one standard error: then a passing block that happened to be sampled
/// adds next to nothing, and does not look like growth.
fn libraries(stacks: &Stacks, modules: &[Module], allocator: &str) -> Vec<Holder> {
    let mut by_name = BTreeMap::<String, Estimate>::new();
    for (addresses, &estimate) in stacks {
        let names = addresses.iter().map_while(|&at| Some(module_at(modules, at)?.name()));
        if let Some(name) = Holder::library_among(names) {
            by_name.entry(name).or_default().add(estimate);
        }
    }
    let holders = by_name.into_iter().map(|(name, Estimate { bytes, variance, .. })| {
        Holder::library(&name, allocator, bytes.saturating_sub(variance.sqrt() as u64))
    });
    holders.filter(|holder| holder.bytes >= SMALLEST_HOLDER).collect()
}

/// The last allocation that failed on `thread`, whether or not the program got over it.
fn failed_size(memory: &dyn Memory, profile: Address, thread: u64) -> Option<u64> {
    let failure = offset_of!(Profile, failures) + thread as usize % FAILURES * size_of::<Failure>();
    let field = |offset: usize| memory.read_u64(profile + (failure + offset) as u64);
    let size = field(offset_of!(Failure, size))?;
    let is_layout = (1..=isize::MAX as u64).contains(&size);
    (is_layout && field(offset_of!(Failure, thread))? == thread).then_some(size)
}

#[derive(Clone, Copy, Default)]
struct Estimate {
    bytes: u64,
    allocations: f64,
    variance: f64,
}

impl Estimate {
    fn add(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.allocations += other.allocations;
        self.variance += other.variance;
    }

    /// Whether it comes from only a sample or two, each standing for far more than its own block.
    fn is_imprecise(&self) -> bool {
        3.0 * self.variance > (self.bytes as f64).powi(2)
    }
}

type Stacks = BTreeMap<Vec<Address>, Estimate>;

/// `None` if the sample cannot be one that the allocator wrote.
fn read_sample(memory: &dyn Memory, address: Address, stacks: &mut Stacks) -> Option<()> {
    let mut bytes = [0; size_of::<Sample>()];
    memory.read(address, &mut bytes)?;
    let (words, _) = bytes.as_chunks::<8>();
    let word = |offset: usize| u64::from_le_bytes(words[offset / 8]);
    let (weight, size) = (word(offset_of!(Sample, weight)), word(offset_of!(Sample, size)));
    let depth = word(offset_of!(Sample, depth));
    if weight == 0 {
        return Some(());
    }
    if weight > HEAVIEST_SAMPLE || !(1..=HEAVIEST_SAMPLE).contains(&size) || depth > DEPTH as u64 {
        return None;
    }
    let frames =
        (0..depth as usize).map(|index| Address(word(offset_of!(Sample, frames) + 8 * index)));
    let mut frames: Vec<_> = frames.collect();
    frames.dedup();
    stacks.entry(frames).or_default().add(Estimate {
        bytes: weight,
        allocations: weight as f64 / size as f64,
        // As if samples were independent, which overstates it.
        variance: weight as f64 * weight.abs_diff(size) as f64,
    });
    Some(())
}

/// Cuts the stacks down to the number that a report keeps. Largest first, with no byte lost.
fn condense(stacks: Stacks) -> Vec<HeapStack> {
    let mut kept = Vec::new();
    let (stacks, pooled) = pool_imprecise(stacks);
    let mut rest = keep_largest(stacks, WHOLE_STACKS, DEPTH, SHORT_DEPTH, &mut kept);
    for (addresses, estimate) in pooled {
        rest.entry(addresses).or_default().add(estimate);
    }
    let room = WHOLE_STACKS + SHORT_STACKS - kept.len();
    let rest = keep_largest(rest, room, SHORT_DEPTH, 0, &mut kept);
    kept.sort_by_cached_key(|stack| !stack.bytes);
    kept.extend(rest.into_values().map(|rest| heap_stack(&[], Some("smaller stacks"), rest)));
    kept
}

/// When there are too many stacks, sets apart the imprecise ones that share their innermost frames, and cuts
/// them to those frames. Otherwise a caller that was sampled by chance would be listed as a large holder.
fn pool_imprecise(stacks: Stacks) -> (Stacks, Vec<(Vec<Address>, Estimate)>) {
    if stacks.len() <= WHOLE_STACKS {
        return (stacks, Vec::new());
    }
    let innermost = |addresses: &[Address]| addresses[..addresses.len().min(SHORT_DEPTH)].to_vec();
    let (mut whole, mut pooled) = (Stacks::default(), Vec::new());
    // They are in order, so those that share their innermost frames are neighbours.
    let (mut stacks, mut previous) = (stacks.into_iter().peekable(), None);
    while let Some((addresses, estimate)) = stacks.next() {
        let inner = innermost(&addresses);
        let is_shared = previous.replace(inner.clone()).is_some_and(|it| it == inner)
            || stacks.peek().is_some_and(|(next, _)| innermost(next) == inner);
        if estimate.is_imprecise() && is_shared {
            pooled.push((inner, estimate));
        } else {
            whole.insert(addresses, estimate);
        }
    }
    (whole, pooled)
}

/// Moves `count` of the stacks, which were cut to `depth`, to `kept`. Returns the rest cut to `next_depth`.
fn keep_largest(
    stacks: Stacks,
    count: usize,
    depth: usize,
    next_depth: usize,
    kept: &mut Vec<HeapStack>,
) -> Stacks {
    let mut stacks: Vec<_> = stacks.into_iter().collect();
    stacks.sort_by_cached_key(|(_, estimate)| !estimate.bytes);
    let mut rest = Stacks::default();
    for (rank, (mut addresses, estimate)) in stacks.into_iter().enumerate() {
        if rank < count {
            let note = match addresses.len() {
                0 => Some("no stack could be taken"),
                length => (length == depth).then_some("callers left out"),
            };
            kept.push(heap_stack(&addresses, note, estimate));
        } else {
            addresses.truncate(next_depth);
            rest.entry(addresses).or_default().add(estimate);
        }
    }
    rest
}

fn heap_stack(addresses: &[Address], note: Option<&str>, estimate: Estimate) -> HeapStack {
    let noted = |note: &str| Frame { note: Some(note.to_owned()), ..Frame::default() };
    let frames = addresses.iter().map(|&address| match address {
        UNLOADED_FRAME => noted("in a library that has been unloaded"),
        _ => Frame { address: Some(address), ..Frame::default() },
    });
    let note = note.map(noted);
    HeapStack {
        bytes: estimate.bytes,
        standard_error: estimate.variance.sqrt() as u64,
        allocations: (estimate.allocations.round() as u64).max(1),
        frames: frames.chain(note).collect(),
    }
}

#[cfg(test)]
mod tests {
    use harness::Random;

    use super::*;
    use crate::process::Regions;

    fn read_table(bytes: Vec<u8>) -> Report {
        let (memory, mut facts) = (Regions::of(Address(0x1000), bytes), Report::default());
        read(&memory, &[], &[Address(0x1000)], [None; 2], &mut facts);
        facts
    }

    #[test]
    fn an_overwritten_table_is_named_and_not_believed() {
        let mut random = Random(4);
        let mut bytes: Vec<u8> = (0..20_000).flat_map(|_| random.word().to_le_bytes()).collect();
        assert!(read_table(bytes.clone()).missing[0].to_string().contains("overwritten"));

        bytes[..8].copy_from_slice(&VERSION.to_le_bytes());
        let facts = read_table(bytes);
        assert_eq!(facts.memory.heap, []);
        assert!(facts.missing[0].to_string().starts_with("8192 samples"), "{:?}", facts.missing);
    }

    #[test]
    fn a_holder_with_a_thousand_callers_comes_first_and_no_byte_is_lost() {
        let estimate = |bytes| Estimate { bytes, ..Estimate::default() };
        let shared = (0..1000).map(|caller| {
            let mut stack = vec![Address(7); SHORT_DEPTH];
            stack.push(Address(caller));
            (stack, estimate(10))
        });
        let lone = (0..200).map(|own| (vec![Address(100 + own)], estimate(20)));
        let heap = condense(shared.chain(lone).collect());
        assert_eq!((heap[0].bytes, heap[0].frames[0].address), (10_000, Some(Address(7))));
        assert_eq!(heap.iter().map(|stack| stack.bytes).sum::<u64>(), 14_000);
        assert_eq!(heap.len(), WHOLE_STACKS + SHORT_STACKS + 1);
    }

    #[test]
    fn a_holder_sampled_once_under_each_of_many_callers_is_not_split() {
        let stack =
            |inner, caller| [vec![Address(inner); SHORT_DEPTH], vec![Address(caller)]].concat();
        let sampled = |bytes: u64, samples: f64| Estimate {
            bytes,
            allocations: 1.0,
            variance: (bytes as f64).powi(2) / samples,
        };
        let shared = |callers| (0..callers).map(|caller| (stack(7, caller), sampled(1000, 1.0)));
        let others = [(stack(7, 500), sampled(900, 9.0)), (stack(8, 0), sampled(800, 1.0))];
        let heap = condense(shared(100).chain(others).collect());
        let shown: Vec<_> = heap.iter().map(|it| (it.bytes, it.frames[8].address)).collect();
        assert_eq!(shown, [(100_000, None), (900, Some(Address(500))), (800, Some(Address(0)))]);
        assert_eq!(condense(shared(10).collect()).len(), 10, "with room, each keeps its callers");
    }
}
