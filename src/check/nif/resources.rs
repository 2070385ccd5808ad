//! The references that NIFs hold to resources, which the VM counts together with those of terms.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use once_cell::sync::Lazy;

use super::addresses::ByAddress;
use super::lock;
use super::misuse::{self, Misuse, Verdict};
use crate::check::heap::vm_resource;
use crate::check::origin::Origin;
use crate::report::misuse::Problem;

const SHARDS: usize = 16;
/// How many resources that no NIF holds are remembered, in each shard.
const MOST_LET_GO: usize = 4096;

/// What the VM keeps just before a resource (`erl_binary.h` and `global.h`, OTP 25 to 29).
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct Header {
    references: usize,
    size: usize,
    destructor: usize,
    /// The reference that names it, which no other resource has.
    identity: [u32; 4],
    resource_type: usize,
    monitors: usize,
}

impl Header {
    /// # Safety
    /// The memory before `resource` can be read.
    unsafe fn of(resource: usize) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { (resource as *const Self).sub(1).read_volatile() }
    }
}

struct Record {
    held: usize,
    /// The VM's object, and its header as it was at first. `None` if that was not where we expect it.
    object: Option<(usize, Header)>,
    allocated: Origin,
    /// Where `held` last fell to zero.
    released: Option<Origin>,
    /// The memory that binaries of it point into.
    shared: Range<usize>,
}

#[derive(Default)]
struct Shard {
    records: ByAddress<Record>,
    /// The records that `held` fell to zero in, oldest first. Each is here once.
    let_go: VecDeque<usize>,
}

static TABLE: Lazy<[Mutex<Shard>; SHARDS]> = Lazy::new(Default::default);

fn shard(resource: usize) -> MutexGuard<'static, Shard> {
    lock(&TABLE[(resource >> 4 ^ resource >> 9 ^ resource >> 14) % SHARDS])
}

impl Record {
    /// The VM's count is zero from before the destructor runs, and memory that it has freed or used
    /// again has that zero or another header.
    fn is_dead(&self, resource: usize) -> bool {
        let Some((object, first)) = self.object.filter(|_| self.held == 0) else { return false };
        if vm_resource(resource) != Some(object) {
            return true;
        }
        // SAFETY: it was a resource, and the VM is about to read the same words.
        let now = unsafe { Header::of(object) };
        now.references == 0 || Header { references: 1, ..now } != first
    }

    #[cold]
    fn misuse(&self, problem: Problem) -> Misuse {
        let released = self.released.unwrap_or_default();
        Misuse::from(problem).with("released", released).with("allocated", self.allocated)
    }
}

/// # Safety
/// `resource` is new from `enif_alloc_resource`.
pub(super) unsafe fn add(resource: usize, resource_type: usize) {
    // SAFETY: it is inside the VM's block.
    let object = vm_resource(resource).map(|object| (object, unsafe { Header::of(object) }));
    let object = object.filter(|(_, it)| it.references == 1 && it.resource_type == resource_type);
    if object.is_none() {
        crate::check::stop::note("checks for dead resources: this VM's have an unknown layout");
    }
    let (allocated, mut shard) = (misuse::here(), shard(resource));
    // An earlier resource at this address leaves its place in `let_go`.
    let released =
        shard.records.get(&resource).and_then(|it| it.released.map(|_| Origin::default()));
    shard.records.insert(resource, Record { held: 1, object, allocated, released, shared: 0..0 });
}

/// Checks that the resource is alive, and then changes its record.
fn with_living(resource: usize, change: impl FnOnce(&mut Record)) -> Verdict {
    match shard(resource).records.get_mut(&resource) {
        Some(record) if record.is_dead(resource) => Err(record.misuse(Problem::DeadResource)),
        record => {
            record.map(change);
            Ok(())
        }
    }
}

pub(super) fn check(resource: usize) -> Verdict {
    with_living(resource, |_| {})
}

pub(super) fn keep(resource: usize) -> Verdict {
    with_living(resource, |record| record.held += 1)
}

pub(super) fn share(resource: usize, start: usize, len: usize) -> Verdict {
    with_living(resource, |Record { shared, .. }| {
        let first = if shared.end == 0 { start } else { start.min(shared.start) };
        *shared = first..shared.end.max(start.saturating_add(len));
    })
}

pub(super) fn release(resource: usize) -> Verdict {
    let Shard { records, let_go } = &mut *shard(resource);
    let Some(record) = records.get_mut(&resource) else { return Ok(()) };
    record.held =
        record.held.checked_sub(1).ok_or_else(|| record.misuse(Problem::ReleasedResource))?;
    if record.held == 0 && record.released.replace(misuse::here()).is_none() {
        let_go.push_back(resource);
    }
    if let Some(oldest) = (let_go.len() > MOST_LET_GO).then(|| let_go.pop_front()).flatten() {
        match records.get_mut(&oldest) {
            Some(record) if record.held > 0 => record.released = None,
            _ => drop(records.remove(&oldest)),
        }
    }
    Ok(())
}

/// Whether `test` holds of the memory behind any resource's binaries.
pub(super) fn has_binary(test: impl Fn(&Range<usize>) -> bool) -> bool {
    TABLE.iter().any(|shard| lock(shard).records.values().any(|record| test(&record.shared)))
}
