//! What is checked at the `enif_` functions for terms and resources. Like functions share a rule.

use std::ffi::c_int;
use std::slice::from_raw_parts;

use super::entry::{self, Role};
use super::judge::{Home, Judge};
use super::misuse::Verdict;
use super::resources;
use super::vm::{Env, Term};
use super::wrappers::{Next, Request};
use crate::report::misuse::Problem;

/// # Safety
/// The request is a call of a function that the rule is listed for, so its pointers are that function's.
pub(super) type Rule = unsafe fn(&mut Judge, &Request<'_>) -> Verdict<Next>;

/// Defines [`Rule`]s, with names for the first arguments. Each body is unsafe code.
macro_rules! rules {
    ($($(#[$doc:meta])* fn $name:ident($judge:pat_param, $request:pat_param, [$($argument:pat),*]) $body:block)*) => {$(
        $(#[$doc])*
        #[allow(unsafe_op_in_unsafe_fn)]
        pub(super) unsafe fn $name($judge: &mut Judge, request: &Request<'_>) -> Verdict<Next> {
            let [$($argument,)* ..] = request.call.arguments;
            let $request = request;
            $body
        }
    )*};
}
pub(super) use rules;

/// Lets a function run that may make terms.
#[inline]
pub(super) unsafe fn make(judge: &mut Judge, request: &Request<'_>) -> Verdict<Next> {
    if judge.home == Home::Call {
        return Ok(Next::Real);
    }
    // SAFETY: it is the call that the NIF asked for.
    let result = unsafe { request.run() };
    judge.note_made();
    Ok(Next::Return(result))
}

/// Lets a function run that stores parts of `whole` at `places`, if it succeeds.
#[inline]
unsafe fn take_apart(
    judge: &mut Judge,
    request: &Request<'_>,
    whole: Term,
    places: &[usize],
) -> Verdict<Next> {
    if !judge.read(whole)? {
        return Ok(Next::Real);
    }
    // SAFETY: it is the call that the NIF asked for, and has written to these places.
    unsafe {
        let result = request.run();
        for &place in places.iter().filter(|_| is_true(result)) {
            judge.thread().call.hand_out(*(place as *const Term));
        }
        Ok(Next::Return(result))
    }
}

pub(super) fn is_true(result: usize) -> bool {
    result as c_int != 0
}

/// # Safety
/// `start` is an array of `count` terms, or there are none.
pub(super) unsafe fn array(start: usize, count: usize) -> impl Iterator<Item = Term> {
    // SAFETY: the caller vouches for it.
    (0..count).map(move |index| unsafe { *(start as *const Term).add(index) })
}

rules! {
    fn takes_env(judge, _, [env]) {
        judge.enter(env).map(|()| Next::Real)
    }

    fn reads(judge, _, [env, term]) {
        judge.enter(env)?;
        judge.read(term).map(|_| Next::Real)
    }

    fn reads_first(judge, _, [term]) {
        judge.read(term).map(|_| Next::Real)
    }

    fn reads_second(judge, _, [_, term]) {
        judge.read(term).map(|_| Next::Real)
    }

    fn compares(judge, _, [left, right]) {
        judge.read(left)?;
        judge.read(right).map(|_| Next::Real)
    }

    fn get_list_cell(judge, request, [env, list, head, tail]) {
        judge.enter(env)?;
        take_apart(judge, request, list, &[head, tail])
    }

    fn get_tuple(judge, request, [env, tuple, arity, elements]) {
        judge.enter(env)?;
        if !judge.read(tuple)? {
            return Ok(Next::Real);
        }
        let result = request.run();
        if is_true(result) {
            let elements = from_raw_parts(*(elements as *const *const Term), *(arity as *const c_int) as usize);
            judge.thread().call.hand_out_elements(elements);
        }
        Ok(Next::Return(result))
    }

    fn get_map_value(judge, request, [env, map, key, value]) {
        judge.enter(env)?;
        judge.read(key)?;
        take_apart(judge, request, map, &[value])
    }

    /// An iterator begins with its map.
    fn iterates(judge, _, [env, iterator]) {
        judge.enter(env)?;
        judge.read(*(iterator as *const Term)).map(|_| Next::Real)
    }

    fn get_pair(judge, request, [env, iterator, key, value]) {
        judge.enter(env)?;
        take_apart(judge, request, *(iterator as *const Term), &[key, value])
    }

    fn makes(judge, request, [env]) {
        judge.enter(env)?;
        make(judge, request)
    }

    fn make_copy(judge, request, [_, term]) {
        judge.read(term)?;
        makes(judge, request)
    }

    fn make_list_cell(judge, request, [env, head, tail]) {
        judge.enter(env)?;
        judge.keep(head).map_err(|it| it.noting(format_args!("the head")))?;
        judge.keep(tail).map_err(|it| it.noting(format_args!("the tail")))?;
        make(judge, request)
    }

    fn make_reverse_list(judge, request, [env, list]) {
        judge.enter(env)?;
        judge.keep(list)?;
        make(judge, request)
    }

    fn makes_from_array(judge, request, [env, terms, count]) {
        judge.enter(env)?;
        judge.keep_all("element", array(terms, count as u32 as usize))?;
        make(judge, request)
    }

    fn make_tuple(judge, request, []) {
        makes_from_arguments(judge, request, judge.vm.api.make_tuple)
    }

    fn make_list(judge, request, []) {
        makes_from_arguments(judge, request, judge.vm.api.make_list)
    }

    fn make_map_from_arrays(judge, request, [env, keys, values, count]) {
        judge.enter(env)?;
        judge.keep_all("key", array(keys, count))?;
        judge.keep_all("value", array(values, count))?;
        make(judge, request)
    }

    fn changes_map(judge, request, [env, map, key, value]) {
        judge.enter(env)?;
        for (name, term) in [("map", map), ("key", key), ("value", value)] {
            judge.keep(term).map_err(|it| it.noting(format_args!("the {name}")))?;
        }
        make(judge, request)
    }

    fn make_map_remove(judge, request, [env, map, key]) {
        judge.enter(env)?;
        judge.keep(map)?;
        judge.read(key)?;
        make(judge, request)
    }

    fn raise_exception(judge, _, [env, reason]) {
        judge.enter(env)?;
        judge.keep(reason).map(|()| Next::Real)
    }

    fn needs_call(judge, _, [env]) {
        judge.enter(env)?;
        match judge.home {
            Home::Owned(_) => Err(Problem::NotCallEnv.into()),
            _ => Ok(Next::Real),
        }
    }

    fn schedule_nif(judge, request, [env, name, flags, function, count, terms]) {
        needs_call(judge, request)?;
        judge.keep_all("argument", array(terms, (count as c_int).clamp(0, 255) as usize))?;
        let is_this_call = judge.home == Home::Call;
        judge.thread().call.is_rescheduled |= is_this_call;
        let function = entry::wrap(function, Role::Nif);
        Ok(Next::Return(request.run_with([env, name, flags, function, count, terms])))
    }

    fn opens_resource_type(judge, _, [env]) {
        judge.enter(env)?;
        let is_load = judge.thread().call.is_load;
        match judge.home {
            Home::Call if is_load => Ok(Next::Real),
            Home::Call | Home::Owned(_) => Err(Problem::NotLoading.into()),
            Home::Unknown | Home::Absent => Ok(Next::Real),
        }
    }

    fn alloc_resource(_, request, [resource_type]) {
        let resource = request.run();
        resources::add(resource, resource_type);
        Ok(Next::Return(resource))
    }

    fn keep_resource(_, _, [resource]) {
        resources::keep(resource).map(|()| Next::Real)
    }

    fn release_resource(_, _, [resource]) {
        resources::release(resource).map(|()| Next::Real)
    }

    fn make_resource(judge, request, [_, resource]) {
        resources::check(resource)?;
        makes(judge, request)
    }

    fn make_resource_binary(judge, request, [_, resource, data, size]) {
        resources::share(resource, data, size)?;
        makes(judge, request)
    }

    fn monitor_process(judge, request, [_, resource]) {
        resources::check(resource)?;
        takes_env(judge, request)
    }

    fn dynamic_resource_call(judge, _, [env, _, _, resource]) {
        judge.enter(env)?;
        judge.read(resource).map(|_| Next::Real)
    }
}

/// For the two functions that take any number of terms, which `from_array` is the same as.
#[inline]
unsafe fn makes_from_arguments(
    judge: &mut Judge,
    request: &Request<'_>,
    from_array: unsafe extern "C" fn(*mut Env, *const Term, u32) -> Term,
) -> Verdict<Next> {
    let [env, count, ..] = request.call.arguments;
    // SAFETY: the NIF has passed that many.
    let terms =
        || (0..count as u32 as usize).map(|index| unsafe { request.call.argument(2 + index) });
    judge.enter(env)?;
    judge.keep_all("element", terms())?;
    if judge.home == Home::Call {
        return Ok(Next::Real);
    }
    // SAFETY: it is what the NIF asked for.
    let result =
        unsafe { from_array(env as _, terms().collect::<Vec<_>>().as_ptr(), count as u32) };
    judge.note_made();
    Ok(Next::Return(result))
}
