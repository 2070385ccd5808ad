//! What went wrong with a block, in words, and the stop that follows.

use std::fmt;
use std::ops::Range;

use super::arena::{self, Slot};
use super::block::{Block, Family, NEAR, Placed, RED, State, changed};
use super::policy;
use crate::base::Address;
use crate::base::report::Kind;
use crate::check::origin::Origin;
use crate::check::stop::{self, stop};
use crate::check::{stacks, thread};
use crate::handler::cause::{Access, SIGSEGV};
use crate::handler::incident::{Incident, PLAN};
use crate::loader::imports;

/// How many packed slots back an overflow is followed to its start.
const LONGEST_OVERFLOW: usize = 1 << 16;

struct Bytes(usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} byte{}", self.0, if self.0 == 1 { "" } else { "s" })
    }
}

/// Such as "a block of 256 bytes that was freed".
struct Named<'a>(&'a Block);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = match self.0.family {
            Family::Binary => "binary",
            Family::Resource => "resource",
            _ => "block",
        };
        let fate = match self.0.state {
            State::Freed => " that was freed",
            State::Moved => " that a reallocation had moved",
            _ => "",
        };
        write!(f, "a {noun} of {}{fate}", Bytes(self.0.size as usize))
    }
}

/// Such as "heap overflow: write 8 bytes past a block of 256 bytes".
struct Stray<'a> {
    verb: &'a str,
    bytes: Range<usize>,
    start: usize,
    block: &'a Block,
}

impl fmt::Display for Stray<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, ref bytes, start, block } = *self;
        let end = start + block.size as usize;
        let error = match block.state {
            State::Freed => "use after free",
            State::Moved => "stale pointer",
            _ if bytes.start < start => "heap underflow",
            _ => "heap overflow",
        };
        let (up_to, distance, side) = match bytes.start {
            first if first < start => ("", start - first, "before"),
            first if first < end => ("", first - start, "into"),
            first if first == end && bytes.len() > 1 => ("up to ", bytes.len(), "past"),
            first => ("", first - end, "past"),
        };
        write!(f, "{error}: {verb} {up_to}{} {side} {}", Bytes(distance), Named(block))
    }
}

fn history(block: &Block) -> [(&'static str, Origin); 2] {
    let freed = if block.state == State::Live { Origin::default() } else { block.freed };
    [("allocated", block.allocated), ("freed", freed)]
}

fn fail(block: &Block, message: fmt::Arguments<'_>) -> ! {
    stop(Kind::MemoryError, message, &history(block))
}

/// Stops if the block's patterns have changed. `when` says what this look is for.
#[inline]
pub(super) fn verify(placed: &Placed, when: &str) {
    verify_within(placed, usize::MAX, when);
}

#[inline]
pub(super) fn verify_within(placed: &Placed, reach: usize, when: &str) {
    if let Some(bytes) = placed.damage(reach) {
        blame(placed, bytes, when);
    }
}

/// Damage that runs in from the slot before is that of an overflow further back.
#[cold]
fn blame(placed: &Placed, bytes: Range<usize>, when: &str) -> ! {
    let slot = placed.slot;
    let is_run_over = !slot.class.is_guarded() && !has_front(placed) && {
        let before = slot.index().checked_sub(1).map(|index| Placed::peek(slot.class.slot(index)));
        before.is_some_and(|before| overflow_of(&before).is_some())
    };
    let culprit = is_run_over.then(|| overflow_before(slot.class, slot.index())).flatten();
    let (placed, bytes) = culprit.unwrap_or((*placed, placed.damage(usize::MAX).unwrap_or(bytes)));
    if policy::is_on() && !slot.class.is_guarded() {
        stop::note(
            "the line of the write: this block had red zones but no guard page, as most blocks from a busy stack do",
        );
    }
    damaged(placed.start, &placed.block, bytes, when)
}

#[cold]
pub(super) fn damaged(start: usize, block: &Block, bytes: Range<usize>, when: &str) -> ! {
    let write = Stray { verb: "write", bytes, start, block };
    fail(block, format_args!("{write}, found {when}"))
}

fn has_front(packed: &Placed) -> bool {
    let [before, _] = packed.red_zones(NEAR);
    // SAFETY: a packed slot is always open.
    unsafe { changed(before, RED) }.is_none()
}

fn overflow_of(packed: &Placed) -> Option<Range<usize>> {
    let [_, after] = packed.red_zones(NEAR);
    // SAFETY: a packed slot is always open.
    unsafe { changed(after, RED) }.filter(|_| packed.block.state != State::Unused)
}

/// The nearest packed block before `index` that an overflow began in.
fn overflow_before(class: arena::Class, index: usize) -> Option<(Placed, Range<usize>)> {
    let earlier = (0..index.min(class.carved())).rev().take(LONGEST_OVERFLOW);
    let blocks = earlier.map(|index| Placed::peek(class.slot(index)));
    let mut overrun = blocks.map_while(|placed| Some((placed, overflow_of(&placed)?)));
    overrun.find(|(placed, _)| has_front(placed))
}

#[inline]
pub(super) fn require_live(placed: &Placed, address: usize, function: &str) {
    if placed.block.state != State::Live || placed.start != address {
        not_live(placed, address, function);
    }
}

#[cold]
fn not_live(placed: &Placed, address: usize, function: &str) -> ! {
    let (block, named) = (&placed.block, Named(&placed.block));
    let frees = ["free", "delete", "release_binary"].iter().any(|word| function.contains(word));
    let (distance, side) = match address.checked_sub(placed.start) {
        Some(distance) => (Bytes(distance), "after"),
        None => (Bytes(placed.start - address), "before"),
    };
    match block.state {
        State::Unused => not_a_block(function, address),
        _ if address != placed.start => fail(
            block,
            format_args!(
                "invalid pointer: {function} of an address {distance} {side} the start of {named}"
            ),
        ),
        _ if frees => fail(block, format_args!("double free: {function} of {named}")),
        _ => fail(block, format_args!("use after free: {function} of {named}")),
    }
}

#[cold]
pub(super) fn not_a_block(function: &str, address: usize) -> ! {
    let address = Address(address as u64);
    stop(
        Kind::MemoryError,
        format_args!("invalid pointer: {function} of {address}, which is in no block"),
        &[],
    )
}

/// Stops if `function`, which is of `family`, may not take this block back.
#[inline]
pub(super) fn require_family(placed: &Placed, family: Family, function: &str, caller: Origin) {
    if placed.block.family != family {
        mismatch(&placed.block, family, function, caller);
    }
}

#[cold]
fn mismatch(block: &Block, family: Family, function: &str, caller: Origin) {
    // `new` is `malloc` underneath, and a library may have operators of its own that say so. Only one
    // that has none, and makes both calls itself, is sure to be wrong. It does no damage, so production
    // goes on.
    let is_malloc = |family| matches!(family, Family::Malloc | Family::New | Family::NewArray);
    // The real `new[]`, which serves where we do not, jumps to `new`.
    if (block.family, family) == (Family::New, Family::NewArray) {
        return;
    }
    if is_malloc(family) && is_malloc(block.family) {
        let module = |origin: Origin| stacks::module_at(stacks::frames(origin.stack)[0]);
        let Some((one, other)) = module(block.allocated).zip(module(caller)) else { return };
        let operators = [c"_Znwm", c"_Znam", c"_ZdlPv", c"_ZdaPv"];
        let has_operators = || operators.iter().any(|it| imports::defined_in(&one, it).is_some());
        let has_operators = thread::current().and_then(|thread| thread.busy(has_operators));
        // Under the profile, the innermost frame is its wrapper's.
        let is_profiled = PLAN.get().is_some_and(|plan| plan.settings.heap_profile);
        if !policy::is_on() || is_profiled || one.base != other.base || has_operators != Some(false)
        {
            return;
        }
    }
    let source = match block.family {
        Family::Malloc => "malloc",
        Family::New => "new",
        Family::NewArray => "new[]",
        Family::Enif => "enif_alloc",
        Family::Binary => "enif_alloc_binary",
        Family::Resource => "enif_alloc_resource",
    };
    fail(block, format_args!("mismatched free: {function} of {} from {source}", Named(block)))
}

#[cold]
pub(super) fn too_long(placed: &Placed, size: usize, function: &str) -> ! {
    let (size, named) = (Bytes(size), Named(&placed.block));
    fail(&placed.block, format_args!("heap overflow: {function} of {size} from {named}"))
}

/// Turns a fault in the arena into a report of the block. It runs in the signal handler, under its guard
/// against faults, and neither allocates nor takes a lock.
pub(super) fn explain_fault(incident: &mut Incident) {
    let address = incident.fault.known_address().filter(|_| incident.fault.signal == SIGSEGV);
    let Some(address) = address.map(|it| it.0 as usize).filter(|&it| arena::owns(it)) else {
        return;
    };
    let verb = match incident.fault.access {
        Access::Read => "read",
        Access::Write => "write",
        Access::Execute => return,
        Access::Unknown => "access",
    };
    let (class, index) = Slot::place_of(address);
    let culprit = if class.is_guarded() {
        let beside = (index.saturating_sub(1)..=index).filter(|&index| index < class.carved());
        let blocks = beside.map(|index| Placed::peek(class.slot(index)));
        let distance =
            |it: &Placed| it.start.saturating_sub(address).max(address.saturating_sub(it.end()));
        // A guest may protect the pages of a live block itself.
        blocks
            .filter(|it| it.block.state != State::Unused)
            .min_by_key(distance)
            .filter(|it| it.block.state != State::Live || !it.room().contains(&address))
    } else {
        overflow_before(class, index).map(|(placed, _)| placed)
    };
    if let Some(Placed { start, block, .. }) = culprit {
        let access = Stray { verb, bytes: address..address + 1, start, block: &block };
        stop::describe(incident, Kind::MemoryError, format_args!("{access}"), &history(&block));
    }
}
