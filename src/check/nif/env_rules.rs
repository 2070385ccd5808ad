//! What is checked where an environment from `enif_alloc_env` begins and ends.

use std::ffi::c_int;

use super::judge::{Home, Judge};
use super::misuse::{self, Verdict};
use super::owned::{self, Ending, Status};
use super::rules::{is_true, rules};
use super::vm::Term;
use super::wrappers::{Next, Request};

rules! {
    fn alloc_env(_, request, []) {
        let env = request.run();
        owned::add(env);
        Ok(Next::Return(env))
    }

    fn clear_env(judge, _, [env]) {
        end(judge, env, Ending::Cleared)
    }

    fn free_env(judge, _, [env]) {
        end(judge, env, Ending::Freed)
    }

    fn send(judge, request, [caller, _, env, message]) {
        judge.enter(caller)?;
        // On a dirty scheduler the VM now takes the call's fragments off its environment.
        if judge.home == Home::Call {
            judge.thread().call.note_fragments();
        }
        hand_over(judge, request, env, message, is_true)
    }

    /// The VM copies the message, and leaves its environment as it is.
    fn port_command(judge, _, [caller, _, env, message]) {
        judge.enter(caller)?;
        judge.enter(env)?;
        judge.read(message).map(|_| Next::Real)
    }

    fn select(judge, request, [caller, _, mode, _, _, message]) {
        judge.enter(caller)?;
        if sends_message(mode) { hand_over(judge, request, 0, message, is_true) } else { Ok(Next::Real) }
    }

    fn select_with_message(judge, request, [caller, _, mode, _, _, message]) {
        const CUSTOM_MESSAGE: usize = 16;
        judge.enter(caller)?;
        if !sends_message(mode) {
            return Ok(Next::Real);
        }
        let env = if mode & CUSTOM_MESSAGE == 0 { 0 } else { request.call.argument(6) };
        hand_over(judge, request, env, message, |result| result as c_int >= 0)
    }
}

/// `mode` is an `ErlNifSelectFlags`.
fn sends_message(mode: usize) -> bool {
    const STOP_OR_CANCEL: usize = 4 | 8;
    mode & STOP_OR_CANCEL == 0
}

/// A freed environment is only cleared for now, which lets go of all that it holds.
unsafe fn end(judge: &mut Judge, env: usize, ending: Ending) -> Verdict<Next> {
    if !matches!(judge.thread().owned.status(env), Status::Ended((Ending::Sent, _))) {
        judge.enter_owned(env)?;
        if judge.home != Home::Owned(env) {
            return Ok(Next::Real);
        }
    }
    let (api, fragments) = (&judge.vm.api, owned::withdraw(env));
    // SAFETY: the NIF asked for the one, and did so for the other long ago.
    unsafe {
        (api.clear_env)(env as _);
        if let Some(oldest) = owned::record_loss(env, fragments, (ending, misuse::here())) {
            (api.free_env)(oldest as _);
        }
    }
    Ok(Next::Return(0))
}

/// Lets a function run that takes `message` with all the terms of `env`, or copies it if that is null.
unsafe fn hand_over(
    judge: &mut Judge,
    request: &Request<'_>,
    env: usize,
    message: Term,
    has_succeeded: fn(usize) -> bool,
) -> Verdict<Next> {
    judge.enter_owned(env)?;
    if judge.home == Home::Absent {
        return judge.read(message).map(|_| Next::Real);
    }
    judge.keep(message)?;
    if judge.home == Home::Unknown {
        return Ok(Next::Real);
    }
    let fragments = owned::withdraw(env);
    // SAFETY: it is the call that the NIF asked for, and the environment is the NIF's to use.
    unsafe {
        let result = request.run();
        if has_succeeded(result) {
            owned::record_loss(env, fragments, (Ending::Sent, misuse::here()));
        } else {
            owned::note_fragments(env);
        }
        Ok(Next::Return(result))
    }
}
