//! The NIFs of the module `lastgasp_nif` in `packages/beam`, which documents them.

mod api;

use std::borrow::Cow;
use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;

use api::{DIRTY_IO, Entry, Env, Function, QUICK, Term};
use lastgasp::{Config, Error, StoredReport};

macro_rules! nif {
    ($name:literal, $flags:ident, $function:ident($($argument:ident),*)) => {{
        const ARITY: usize = <[&str]>::len(&[$(stringify!($argument)),*]);
        extern "C" fn call(env: Env, _count: c_int, arguments: *const [Term; ARITY]) -> Term {
            // SAFETY: the VM passes as many arguments as the arity says.
            let [$($argument),*] = unsafe { *arguments };
            $function(env, $($argument),*)
        }
        Function::new($name, call, $flags)
    }};
}

static ENTRY: Entry = Entry::new(
    c"lastgasp_nif",
    &[
        nif!(c"start", DIRTY_IO, start(variables, values)),
        nif!(c"annotate", QUICK, annotate(key, value)),
        nif!(c"breadcrumb", QUICK, breadcrumb(message)),
        nif!(c"snapshot", DIRTY_IO, snapshot(reason)),
        nif!(c"reports", DIRTY_IO, reports()),
        nif!(c"unseen_reports", DIRTY_IO, unseen_reports()),
    ],
);

#[unsafe(no_mangle)]
extern "C" fn nif_init() -> Option<&'static Entry> {
    api::connect().then_some(&ENTRY)
}

/// A bad setting is passed over and an unusable directory replaced, since a node that starts anyway
/// should still get reports.
fn start(env: Env, variables: Term, values: Term) -> Term {
    let (mut config, mut problems) = (Config::new(), Vec::new());
    for (variable, value) in env.elements(variables).zip(env.elements(values)) {
        let problem = match config.set(&text(&env, variable), OsStr::from_bytes(env.bytes(value))) {
            Ok(true) => continue,
            Ok(false) => "there is no such setting".to_owned(),
            Err(Error::Setting { problem, .. }) => problem,
            Err(error) => error.to_string(),
        };
        problems.push(env.tuple(&[variable, env.binary(problem)]));
    }
    let was_running = lastgasp::is_running();
    let started = crate::start::with_fallback(config).map(|fallback| {
        problems.extend(fallback.map(|(warning, _)| env.binary(warning)));
        env.tuple(&[env.boolean(was_running), env.list(problems)])
    });
    outcome(env, started)
}

fn annotate(env: Env, key: Term, value: Term) -> Term {
    lastgasp::annotate(text(&env, key), text(&env, value));
    env.atom(c"ok")
}

fn breadcrumb(env: Env, message: Term) -> Term {
    lastgasp::breadcrumb(text(&env, message));
    env.atom(c"ok")
}

fn snapshot(env: Env, reason: Term) -> Term {
    let dir = lastgasp::snapshot(text(&env, reason));
    outcome(env, dir.map(|dir| env.binary(dir.as_os_str().as_bytes())))
}

fn reports(env: Env) -> Term {
    outcome(env, lastgasp::reports().map(|reports| report_list(env, reports)))
}

fn unseen_reports(env: Env) -> Term {
    outcome(env, lastgasp::unseen_reports().map(|reports| report_list(env, reports)))
}

fn report_list(env: Env, reports: Vec<StoredReport>) -> Term {
    env.list(reports.into_iter().map(|report| {
        env.tuple(&[
            env.binary(report.path.as_os_str().as_bytes()),
            env.binary(report.kind),
            env.binary(report.message),
            env.binary(report.signature),
            env.binary(report.time),
            env.binary(report.head),
            env.boolean(report.crashed),
            report.crash_loop.map_or(env.boolean(false), |crashes| env.number(crashes)),
        ])
    }))
}

fn outcome(env: Env, result: Result<Term, Error>) -> Term {
    match result {
        Ok(term) => env.tuple(&[env.atom(c"ok"), term]),
        Err(error) => env.tuple(&[env.atom(c"error"), env.binary(error.to_string())]),
    }
}

/// No text that we keep is this long, and checking a huge binary would hold up the scheduler.
fn text(env: &Env, term: Term) -> Cow<'_, str> {
    const LONGEST: usize = 4096;
    let bytes = env.bytes(term);
    String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)])
}
