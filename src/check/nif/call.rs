//! Which terms belong to a NIF call: its arguments, what it took out of them, and what it made.
//!
//! This needs no knowledge of a process's heaps, and a term kept from an earlier call is told from a
//! valid one even while it still lies in the same heap.

use std::ops::Range;

use super::addresses::Addresses;
use super::binaries::Binaries;
use super::vm::{Env, Shape, Term, Vm, shape};

/// The elements of a longer tuple are noted once, however often the NIF opens it.
pub(super) const SHORT_TUPLE: usize = 8;

#[derive(Default)]
pub(super) struct Call {
    /// Zero between calls.
    pub env: usize,
    pub is_load: bool,
    /// The VM lets a tracer use terms from anywhere.
    pub is_tracer: bool,
    pub is_rescheduled: bool,
    pub binaries: Binaries,
    arguments: Vec<Term>,
    /// What was free in the process's heap when the call began.
    room: Range<usize>,
    /// The terms that the NIF has been handed, and the fragments up to `newest_fragment`.
    known: Addresses,
    newest_fragment: usize,
    opened_tuples: Addresses,
}

impl Call {
    /// # Safety
    /// `env` is valid until [`Self::end`].
    #[inline]
    pub unsafe fn begin(&mut self, env: *mut Env, arguments: &[Term], is_load: bool) {
        self.env = env as usize;
        let env = *self.env();
        (self.is_load, self.is_tracer, self.is_rescheduled) = (is_load, env.tracee != 0, false);
        (self.room, self.newest_fragment) = (env.top..env.end, 0);
        self.arguments.extend_from_slice(arguments);
        arguments.iter().for_each(|&term| self.hand_out(term));
    }

    #[inline]
    pub fn end(&mut self) {
        self.env = 0;
        self.arguments.clear();
        self.known.clear();
        self.opened_tuples.clear();
        self.binaries.clear();
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.env != 0
    }

    /// Only for an open call.
    #[inline]
    pub fn env(&self) -> &Env {
        // SAFETY: the caller of `begin` vouched for it.
        unsafe { &*(self.env as *const Env) }
    }

    /// Notes a term that the NIF has taken out of one of this call's.
    #[inline]
    pub fn hand_out(&mut self, term: Term) {
        if let Shape::At(address) = shape(term) {
            self.known.insert(address);
        }
    }

    /// The same if that is quick. Says whether it was.
    #[inline(always)]
    pub fn hand_out_nearby(&mut self, term: Term) -> bool {
        let Shape::At(address) = shape(term) else { return true };
        self.known.recent_bit(address).map(|(word, bit)| *word |= bit).is_some()
    }

    pub fn hand_out_elements(&mut self, elements: &[Term]) {
        if elements.len() <= SHORT_TUPLE || self.opened_tuples.insert(elements.as_ptr() as usize) {
            elements.iter().for_each(|&term| self.hand_out(term));
        }
    }

    /// The quickest answer, whose "no" says nothing.
    #[inline(always)]
    pub fn surely_holds(&mut self, term: Term) -> bool {
        match shape(term) {
            Shape::At(address) => {
                self.known.recent_bit(address).is_some_and(|(word, bit)| *word & bit != 0)
                    || self.has_just_made(address)
            }
            shape => matches!(shape, Shape::Immediate),
        }
    }

    /// Its "no" is not yet a proof: see [`Self::can_reach`].
    #[inline]
    pub fn holds(&mut self, address: usize) -> bool {
        self.has_just_made(address)
            || self.known.contains(address)
            || (self.note_fragments() && self.known.contains(address))
    }

    #[inline(always)]
    fn has_just_made(&self, address: usize) -> bool {
        let env = self.env();
        let made_on_heap = self.room.start..if env.fragment == 0 { env.top } else { self.room.end };
        env.newest_fragment().contains(&address) || made_on_heap.contains(&address)
    }

    /// Says whether there were new ones.
    pub fn note_fragments(&mut self) -> bool {
        let env = *self.env();
        let known = std::mem::replace(&mut self.newest_fragment, env.fragment);
        // SAFETY: the call is open, on this thread.
        unsafe { env.fragments_since(known) }.for_each(|memory| self.known.insert_all(memory));
        known != env.fragment
    }

    /// Whether the arguments lead to `address`. The NIF may have got there unseen, as on another thread.
    #[cold]
    pub fn can_reach(&mut self, vm: &Vm, address: usize) -> bool {
        let (mut visited, mut pending) = (Addresses::default(), self.arguments.clone());
        while let Some(term) = pending.pop() {
            if matches!(shape(term), Shape::At(at) if visited.insert(at)) {
                self.hand_out(term);
                // SAFETY: the arguments and their parts are valid while the call is open.
                unsafe { vm.each_part(self.env as _, term, |part| pending.push(part)) };
            }
        }
        visited.contains(address)
    }
}
