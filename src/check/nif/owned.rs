//! The environments that NIFs own, from `enif_alloc_env`: where their terms are, and how each ended.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use once_cell::sync::Lazy;

use super::addresses::ByAddress;
use super::lock;
use super::vm::Env;
use crate::check::origin::Origin;

/// How many freed environments are held back, so that no new one gets their address. Each is 1 KiB.
const HELD_BACK: usize = 1024;
/// How many of the last fragments to be lost are remembered.
const LOST_FRAGMENTS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Cleared,
    Sent,
    Freed,
}

/// How and where an environment lost its terms.
pub(super) type Loss = (Ending, Origin);

/// What a thread may read of an environment without the lock.
#[derive(Default)]
struct State {
    has_ended: AtomicBool,
    /// Changes whenever it loses its terms.
    generation: AtomicU64,
    newest_fragment: AtomicUsize,
}

#[derive(Default)]
struct Record {
    state: Arc<State>,
    fragments: Vec<Range<usize>>,
    ending: Option<Loss>,
}

#[derive(Default)]
struct Registry {
    envs: ByAddress<Record>,
    /// From a fragment's start to its end and its environment.
    fragments: BTreeMap<usize, (usize, usize)>,
    held_back: VecDeque<usize>,
    /// Each with its number among all losses.
    lost: VecDeque<(Range<usize>, Loss, u64)>,
}

static REGISTRY: Lazy<Mutex<Registry>> = Lazy::new(Mutex::default);
static LOSSES: AtomicU64 = AtomicU64::new(0);
/// What `LOSSES` was when a term was last made in an environment that we do not know.
static LOSSES_BEFORE_STRANGER: AtomicU64 = AtomicU64::new(0);

pub(super) enum Status {
    Unknown,
    Usable,
    Ended(Loss),
}

/// One thread's last answers.
#[derive(Default)]
pub(super) struct Recent {
    env: Option<(usize, Arc<State>)>,
    fragment: Option<(Range<usize>, usize, Arc<State>, u64)>,
}

impl Recent {
    #[inline]
    pub fn status(&mut self, env: usize) -> Status {
        match &self.env {
            Some((known, state)) if *known == env && !state.has_ended.load(Acquire) => {
                Status::Usable
            }
            _ => self.look_up(env),
        }
    }

    fn look_up(&mut self, env: usize) -> Status {
        let registry = lock(&REGISTRY);
        let Some(record) = registry.envs.get(&env) else { return Status::Unknown };
        self.env = Some((env, record.state.clone()));
        record.ending.map_or(Status::Usable, Status::Ended)
    }

    /// The environment whose terms include `address`.
    pub fn owner(&mut self, address: usize) -> Option<usize> {
        if let Some((memory, env, state, generation)) = &self.fragment
            && memory.contains(&address)
            && state.generation.load(Acquire) == *generation
        {
            return Some(*env);
        }
        let registry = lock(&REGISTRY);
        let (&start, &(end, env)) = registry.fragments.range(..=address).next_back()?;
        let state = &registry.envs.get(&env).filter(|_| address < end)?.state;
        self.fragment = Some((start..end, env, state.clone(), state.generation.load(Acquire)));
        Some(env)
    }

    /// Notes the fragments that the environment has gained.
    ///
    /// # Safety
    /// This thread may make terms in `env`, and has just found it usable.
    #[inline]
    pub unsafe fn note_fragments(&self, env: usize) {
        // SAFETY: the caller vouches for it.
        let newest = unsafe { (*(env as *const Env)).fragment };
        if self.env.as_ref().is_some_and(|it| it.1.newest_fragment.load(Relaxed) != newest) {
            // SAFETY: the same.
            unsafe { note_fragments(env) };
        }
    }
}

/// # Safety
/// This thread may make terms in `env`.
pub(super) unsafe fn note_fragments(env: usize) {
    let Registry { envs, fragments, .. } = &mut *lock(&REGISTRY);
    let Some(record) = envs.get_mut(&env) else { return };
    // SAFETY: the caller vouches for it.
    let now = unsafe { *(env as *const Env) };
    let known = record.state.newest_fragment.swap(now.fragment, Relaxed);
    // SAFETY: the same.
    for memory in unsafe { now.fragments_since(known) } {
        fragments.insert(memory.start, (memory.end, env));
        record.fragments.push(memory);
    }
}

pub(super) fn add(env: usize) {
    withdraw(env);
    lock(&REGISTRY).envs.insert(env, Record::default());
}

/// Takes the environment's fragments off the list. It comes before the VM can hand their memory on.
pub(super) fn withdraw(env: usize) -> Vec<Range<usize>> {
    let Registry { envs, fragments, .. } = &mut *lock(&REGISTRY);
    let Some(record) = envs.get_mut(&env) else { return Vec::new() };
    record.state.generation.fetch_add(1, Release);
    record.state.newest_fragment.store(0, Relaxed);
    for memory in &record.fragments {
        fragments.remove(&memory.start);
    }
    std::mem::take(&mut record.fragments)
}

/// Records a loss. It may return an environment, freed long ago, to give back to the VM.
pub(super) fn record_loss(env: usize, fragments: Vec<Range<usize>>, loss: Loss) -> Option<usize> {
    let Registry { envs, held_back, lost, .. } = &mut *lock(&REGISTRY);
    let number = LOSSES.fetch_add(1, Relaxed) + 1;
    for memory in fragments {
        if lost.len() == LOST_FRAGMENTS {
            lost.pop_front();
        }
        lost.push_back((memory, loss, number));
    }
    let record = envs.get_mut(&env)?;
    record.ending = (loss.0 != Ending::Cleared).then_some(loss);
    record.state.has_ended.store(record.ending.is_some(), Release);
    held_back.extend((loss.0 == Ending::Freed).then_some(env));
    let oldest = (held_back.len() > HELD_BACK).then(|| held_back.pop_front())??;
    envs.remove(&oldest);
    Some(oldest)
}

/// The last loss of the memory at `address`, and whether no unknown environment can have it now.
pub(super) fn loss_at(address: usize) -> Option<(Loss, bool)> {
    let registry = lock(&REGISTRY);
    let &(_, loss, number) = registry.lost.iter().rfind(|it| it.0.contains(&address))?;
    Some((loss, number > LOSSES_BEFORE_STRANGER.load(Relaxed)))
}

/// Notes that a term was made in an environment that we do not know.
pub(super) fn note_stranger() {
    let losses = LOSSES.load(Relaxed);
    if LOSSES_BEFORE_STRANGER.load(Relaxed) < losses {
        LOSSES_BEFORE_STRANGER.fetch_max(losses, Relaxed);
    }
}
