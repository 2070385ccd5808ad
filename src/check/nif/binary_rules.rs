//! What is checked at the `enif_` functions for binaries.

use std::ffi::c_int;
use std::slice::from_raw_parts;
use std::sync::{Mutex, MutexGuard};

use once_cell::sync::Lazy;

use super::binaries::Source;
use super::judge::{Home, Judge};
use super::lock;
use super::misuse::{self, Misuse, Verdict};
use super::rules::{is_true, make, rules};
use super::vm::{Binary, Term};
use super::wrappers::{Next, Request};
use crate::check::origin::Origin;
use crate::report::misuse::Problem;

/// The start of an `ErlNifIOVec`.
#[repr(C)]
struct Vector {
    count: c_int,
    size: usize,
    parts: *const [usize; 2],
}

rules! {
    fn inspects(judge, request, [env, term, binary]) {
        judge.enter(env)?;
        // Only then are the bytes sure to be there when the call returns.
        if !(judge.read(term)? && judge.home == Home::Call) {
            return Ok(Next::Real);
        }
        let result = request.run();
        if is_true(result) {
            let Binary { data, size, .. } = *(binary as *const Binary);
            let binaries = &mut judge.thread().call.binaries;
            binaries.sized = (term, size);
            binaries.watch(data, size, Source::Inspected);
        }
        Ok(Next::Return(result))
    }

    fn inspect_iovec(judge, request, [env, _, list, tail, vector]) {
        judge.enter(env)?;
        let is_calls = judge.read(list)?;
        let result = request.run();
        judge.note_made();
        if is_calls && is_true(result) {
            judge.thread().call.hand_out(*(tail as *const Term));
            let (vector, is_kept) = (&**(vector as *const *const Vector), judge.home == Home::Call);
            for &[data, size] in from_raw_parts(vector.parts, vector.count as usize).iter().filter(|_| is_kept) {
                judge.thread().call.binaries.watch(data, size, Source::Inspected);
            }
        }
        Ok(Next::Return(result))
    }

    fn make_new_binary(judge, request, [env, size]) {
        judge.enter(env)?;
        let data = request.run();
        judge.note_made();
        let call = &mut judge.thread().call;
        if call.is_open() {
            call.binaries.allow_writes(data, size);
        }
        Ok(Next::Return(data))
    }

    fn make_sub_binary(judge, request, [env, term, position, size]) {
        const BITSTRING: c_int = 2;
        judge.enter(env)?;
        judge.keep(term)?;
        if (judge.vm.api.term_type)(env as _, term) != BITSTRING {
            return Err(Problem::NotABinary.into());
        }
        if let Some(whole) = size_of_binary(judge, term).filter(|&whole| position.saturating_add(size) > whole) {
            let misuse = Misuse::from(Problem::BeyondBinary);
            return Err(misuse.noting(format_args!("{size} bytes at {position}, of {whole}")));
        }
        make(judge, request)
    }

    fn alloc_binary(_, request, [_, binary]) {
        Ok(obtain(request, binary))
    }

    fn term_to_binary(judge, request, [env, term, binary]) {
        judge.enter(env)?;
        judge.read(term)?;
        Ok(obtain(request, binary))
    }

    fn realloc_binary(_, request, [binary]) {
        give_up(binary, "reallocated")?;
        let result = request.run();
        own(binary);
        Ok(Next::Return(result))
    }

    fn release_binary(_, _, [binary]) {
        give_up(binary, "released").map(|_| Next::Real)
    }

    fn enqueue_binary(_, _, [_, binary]) {
        give_up(binary, "queued").map(|_| Next::Real)
    }

    fn make_binary(judge, request, [env, binary]) {
        judge.enter(env)?;
        let was_owned = give_up(binary, "made")?;
        let before = *(binary as *const Binary);
        let term = request.run();
        judge.note_made();
        // The heap checks may have moved the bytes, and the NIF can write through either pointer.
        for Binary { data, size, .. } in [before, *(binary as *const Binary)] {
            if was_owned && judge.home == Home::Call {
                judge.thread().call.binaries.watch(data, size, Source::Made);
            }
        }
        Ok(Next::Return(term))
    }
}

/// `None` for a bitstring that does not end on a byte.
unsafe fn size_of_binary(judge: &mut Judge, term: Term) -> Option<usize> {
    let (api, is_calls) = (&judge.vm.api, judge.home == Home::Call);
    let sized = &mut judge.thread().call.binaries.sized;
    if !is_calls || sized.0 != term {
        let mut binary = Binary::default();
        // SAFETY: the term is valid. Any copy of its bytes goes with the environment.
        let is_binary = unsafe {
            let scratch = (api.alloc_env)();
            let is_binary = (api.inspect_binary)(scratch, term, &mut binary) != 0;
            (api.free_env)(scratch);
            is_binary
        };
        *sized = if is_calls && is_binary { (term, binary.size) } else { *sized };
        return is_binary.then_some(binary.size);
    }
    Some(sized.1)
}

/// A binary that was lately given up, with the role and the origin of that.
type GivenUp = Option<(usize, &'static str, Origin)>;

/// By a hash of the binary's address. A newer entry takes an older one's place.
fn given_up(owned: usize) -> MutexGuard<'static, GivenUp> {
    const PLACES: usize = 4093;
    static TABLE: Lazy<Vec<Mutex<GivenUp>>> =
        Lazy::new(|| (0..PLACES).map(|_| Mutex::default()).collect());
    lock(&TABLE[owned % PLACES])
}

/// Says whether the NIF owned it. An inspected binary may be released any number of times.
unsafe fn give_up(binary: usize, role: &'static str) -> Verdict<bool> {
    // SAFETY: the VM is about to read it too.
    let owned = unsafe { (*(binary as *const Binary)).owned };
    if owned == 0 {
        return Ok(false);
    }
    let entry = (owned, role, misuse::here());
    match given_up(owned).replace(entry) {
        Some((known, role, origin)) if known == owned => {
            Err(Misuse::from(Problem::ReleasedBinary).with(role, origin))
        }
        _ => Ok(true),
    }
}

unsafe fn own(binary: usize) {
    // SAFETY: the VM has just written it.
    let owned = unsafe { (*(binary as *const Binary)).owned };
    given_up(owned).take_if(|entry| entry.0 == owned);
}

/// Lets a function run that gives the NIF a binary, if it succeeds.
unsafe fn obtain(request: &Request<'_>, binary: usize) -> Next {
    // SAFETY: it is the call that the NIF asked for.
    unsafe {
        let result = request.run();
        is_true(result).then(|| own(binary));
        Next::Return(result)
    }
}
