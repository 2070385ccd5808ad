//! The environments that NIF calls are given.
//!
//! The VM keeps a call's environment on its stack, at the same address for every call, so one that was
//! kept from an earlier call would pass for the present one. Each call gets a copy instead, at the next
//! place in its scheduler's ring. The copy is a real environment, which every `enif_` function takes.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use once_cell::sync::OnceCell;

use super::vm::Env;
use crate::handler::os;

/// A prime, so that a program's own rhythm does not keep meeting the same place.
const PLACES: usize = 101;
/// The VM has at most 1024 schedulers of each of three kinds. Only the pages in use take memory.
const MOST_RINGS: usize = 3072;

#[repr(C)]
struct Place {
    env: UnsafeCell<Env>,
    is_lent: AtomicBool,
}

/// All zeros at first.
#[repr(C, align(64))]
pub(super) struct Ring {
    /// Only the ring's thread changes these two.
    calls: AtomicUsize,
    next: AtomicUsize,
    places: [Place; PLACES],
}

static START: OnceCell<usize> = OnceCell::new();
static TAKEN: AtomicUsize = AtomicUsize::new(0);

fn rings() -> &'static [Ring] {
    let count = TAKEN.load(Acquire).min(MOST_RINGS);
    // SAFETY: the mapping has that many rings, and stays for good.
    START.get().map_or(&[], |&start| unsafe { std::slice::from_raw_parts(start as _, count) })
}

pub(super) enum Loan {
    Over,
    Open(&'static Ring),
}

/// `None` unless `env` was given to a call.
pub(super) fn loan_of(env: usize) -> Option<Loan> {
    let ring = rings().get(env.wrapping_sub(*START.get()?) / size_of::<Ring>())?;
    let place = ring.places.iter().find(|place| place.env.get() as usize == env)?;
    Some(if place.is_lent.load(Acquire) { Loan::Open(ring) } else { Loan::Over })
}

/// Whether a thread other than that of `own` is in a call.
pub(super) fn is_any_other_open(own: Option<&Ring>) -> bool {
    let is_other = |ring: &&Ring| own.is_none_or(|own| !std::ptr::eq(own, *ring));
    rings().iter().filter(is_other).any(|ring| ring.calls.load(Acquire) != 0)
}

impl Ring {
    /// A ring for the calling thread, for good.
    pub fn take() -> Option<&'static Self> {
        START.get_or_try_init(|| os::map_pages(MOST_RINGS * size_of::<Self>())).ok()?;
        let index = TAKEN.fetch_add(1, Relaxed);
        rings().get(index)
    }

    /// `None` if calls are nested too deeply.
    #[inline]
    pub fn lend(&self, env: Env) -> Option<*mut Env> {
        let mut order = (self.next.load(Relaxed)..).take(PLACES).map(|index| index % PLACES);
        let index = order.find(|&index| !self.places[index].is_lent.load(Relaxed))?;
        let place = &self.places[index];
        self.next.store(index + 1, Relaxed);
        self.calls.store(self.calls.load(Relaxed) + 1, Release);
        place.is_lent.store(true, Release);
        // SAFETY: the place was free, and only this thread lends it.
        unsafe { *place.env.get() = env };
        Some(place.env.get())
    }

    /// # Safety
    /// `env` is from this ring's [`Self::lend`].
    #[inline]
    pub unsafe fn take_back(&self, env: *mut Env) -> Env {
        self.calls.store(self.calls.load(Relaxed) - 1, Release);
        // SAFETY: an environment is the first field of its place.
        unsafe {
            (*env.cast::<Place>()).is_lent.store(false, Release);
            *env
        }
    }
}
