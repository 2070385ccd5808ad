//! The usual case of the functions that are called most, decided without a call or a lock.
//!
//! Each test is given the thread's open call and the function's first arguments. It is true if the function
//! may run with nothing more checked. Otherwise its rule decides.

use super::call::{Call, SHORT_TUPLE};
use super::vm;

pub(super) type Arguments = [usize; 5];

#[inline(always)]
pub(super) fn takes_env(call: &mut Call, [env, ..]: Arguments) -> bool {
    env == call.env
}

#[inline(always)]
pub(super) fn reads(call: &mut Call, [env, term, ..]: Arguments) -> bool {
    env == call.env && call.surely_holds(term)
}

#[inline(always)]
pub(super) fn compares(call: &mut Call, [left, right, ..]: Arguments) -> bool {
    call.surely_holds(left) && call.surely_holds(right)
}

#[inline(always)]
pub(super) fn make_list_cell(call: &mut Call, arguments @ [_, _, tail, ..]: Arguments) -> bool {
    reads(call, arguments) && call.surely_holds(tail)
}

/// The parts of a list's cell or of a short tuple are noted before the function hands them out.
#[inline(always)]
pub(super) fn takes_apart(call: &mut Call, arguments @ [_, term, ..]: Arguments) -> bool {
    if !reads(call, arguments) {
        return false;
    }
    // SAFETY: the term is the call's.
    let parts = unsafe { vm::parts(term) };
    parts.len() <= SHORT_TUPLE && parts.iter().all(|&part| call.hand_out_nearby(part))
}

#[inline(always)]
pub(super) fn make_sub_binary(call: &mut Call, [env, term, position, size, _]: Arguments) -> bool {
    let (known, whole) = call.binaries.sized;
    env == call.env
        && term == known
        && term & 3 == vm::BOXED
        && position.saturating_add(size) <= whole
}
