//! The NIF of the module `checked`.
// Rustler's macros name a target that this compiler may not know.
#![allow(unexpected_cfgs)]

use std::sync::Mutex;

use rustler::env::SavedTerm;
use rustler::{Encoder, Env, OwnedEnv, Resource, ResourceArc, Term};

rustler::init!("checked", load = load);

/// Made before `init`.
static EARLY: Mutex<Option<(OwnedEnv, SavedTerm)>> = Mutex::new(None);

struct Counter;

#[rustler::resource_impl]
impl Resource for Counter {}

fn load<'a>(_: Env<'a>, wants_init: Term<'a>) -> bool {
    let own = OwnedEnv::new();
    let saved = own.save((wants_init, "early"));
    *EARLY.lock().unwrap() = Some((own, saved));
    wants_init.decode().ok() != Some(true) || lastgasp::init().is_ok()
}

/// Sends `{Term, Early}` from a thread, and returns it with a resource.
#[rustler::nif(schedule = "DirtyCpu")]
fn honest<'a>(env: Env<'a>, term: Term<'a>) -> (Term<'a>, ResourceArc<Counter>) {
    let early = EARLY.lock().unwrap();
    let (own, saved) = early.as_ref().unwrap();
    let pair = (term, own.run(|own| saved.load(own).in_env(env))).encode(env);
    let (mut message, to) = (OwnedEnv::new(), env.pid());
    let saved = message.save(pair);
    let sender = std::thread::spawn(move || message.send_and_clear(&to, |env| saved.load(env)));
    sender.join().unwrap().unwrap();
    (pair, ResourceArc::new(Counter))
}

#[rustler::nif]
fn freed(env: Env<'_>) -> Term<'_> {
    let term = OwnedEnv::new().run(|own| (1, 2.5).encode(own).as_c_arg());
    // SAFETY: none; its environment is gone.
    (0, unsafe { Term::new(env, term) }).encode(env)
}

#[rustler::nif]
fn released(counter: ResourceArc<Counter>) -> bool {
    // SAFETY: none; `counter` releases it again.
    unsafe { rustler::sys::enif_release_resource(counter.as_c_arg()) };
    true
}
