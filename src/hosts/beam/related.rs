//! The Erlang processes that a check noted earlier, which may have exited since.

use super::globals::{self, Globals};
use super::terms::{self, Terms};
use super::words;
use crate::process::Address;
use crate::report::Fact;

/// No facts if `pid` is none.
pub(super) fn process_facts(terms: &Terms<'_>, globals: &Globals, pid: u64) -> Vec<Fact> {
    /// `init`, which is <0.0.0>, shows which table is the processes'.
    const INIT: u64 = 3;
    let is = |process: u64, pid| terms.memory.read_u64(Address(process)) == Some(pid);
    let mut firsts = globals.id_tables.iter().filter_map(|it| terms.memory.read_u64(it.slots));
    let text = terms.pid(pid, Address(firsts.find(|&first| is(first, INIT)).unwrap_or(0)));
    // A `RegProc` is next, hash, process, port, name (`register.h`, OTP 25 to 29).
    let name = globals.registry.filter(|_| terms::is_pid(pid)).and_then(|registry| {
        let entries = globals::entries(&words::read::<13>(terms.memory, registry)?, terms.memory)?;
        terms.atom(entries.iter().find(|(_, entry)| is(entry[2], pid))?.1[4])
    });
    let facts = [("erlang_process", text), ("registered_name", name)];
    facts.into_iter().filter_map(|(name, value)| Some(Fact::new(name, value?))).collect()
}
