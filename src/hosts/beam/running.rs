//! The NIF call that a scheduler is in, read while the VM runs. Nothing here allocates.

use std::ops::Range;

use super::process::{self, FIELDS};
use super::scheduler::{CURRENT_PROCESS, Scheduler, SchedulerKind};
use super::words;
use crate::base::call::{Call, WORDS};
use crate::process::{Address, Memory};

/// More words of `ErtsSchedulerData`: `tid`, `no`, which `dirty_no` follows, and `current_nif`.
const PTHREAD: u64 = 4;
const NUMBERS: u64 = 23;
const CURRENT_NIF: u64 = 26;

/// The kind, the number and the `pthread_t` of the scheduler whose data is at `address`, if one's is.
pub(crate) fn scheduler_at(memory: &dyn Memory, address: Address) -> Option<(usize, u64, Address)> {
    let scheduler = Scheduler::read(memory, address, &(Address(0)..Address(1 << 56)))?;
    let [normal, dirty] = words::read(memory, words::at(address, NUMBERS))?;
    Some((
        scheduler.kind as usize,
        normal | dirty,
        memory.read_address(words::at(address, PTHREAD))?,
    ))
}

/// Calls in a row share their environment and their arguments' places. But each costs its process
/// reductions: `fcalls` counts them down while it runs, and `reds` adds them up when it is scheduled out.
///
/// `permanent` need only read the scheduler's data, which is never freed.
pub(crate) fn nif_call(
    permanent: &dyn Memory,
    memory: &dyn Memory,
    scheduler: Range<Address>,
    kind: usize,
) -> Option<Call> {
    permanent.read_u64(words::at(scheduler.start, CURRENT_NIF)).filter(|&env| env != 0)?;
    let anchor = words::at(scheduler.start, CURRENT_PROCESS);
    let record = permanent.read_address(anchor)?;
    let fields: [u64; FIELDS] = words::read(memory, record)?;
    let (stack_top, heap) = process::layout(memory, &fields)?;
    let bits = |range: Range<usize>| (1u128 << range.end) - (1 << range.start);
    let instruction = process::instruction_field(stack_top, heap);
    let (pid, around_reds) = (1, bits(instruction + 1..instruction + 4));
    // During a dirty call other threads may work on the process, but each such call is scheduled anew.
    let is_dirty = kind != SchedulerKind::Normal as usize;
    let around_fcalls = if is_dirty { 0 } else { bits(stack_top..heap) };
    // A step that `enif_schedule_nif` asked for costs no reduction. Its `i` is just past its `current`.
    // Only the scheduler's clock and counters show it, and they are at the end of its data.
    let precedes_i = |word: &u64| (1..=64).contains(&fields[instruction].wrapping_sub(*word));
    let is_step = !is_dirty && fields[instruction + 1..].iter().any(precedes_i);
    let counters = (is_step && !scheduler.is_empty()).then(|| scheduler.end - 8 * WORDS as u64);
    let call = Call::new(anchor, record, &fields, pid | around_reds | around_fcalls);
    Some(call.with_other(counters, permanent))
}
