//! The Erlang processes that a check noted earlier, which may have exited since.

use super::globals::Globals;
use super::process::ErlangProcess;
use super::terms::{self, Terms};
use super::words;
use crate::process::Address;
use crate::report::Fact;

/// No facts if `pid` is none.
pub(super) fn process_facts(terms: &Terms<'_>, globals: &Globals, pid: u64) -> Vec<Fact> {
    let holder = |id: u64| {
        globals.id_tables.iter().find_map(|table| {
            let slot = words::at(table.slots, (id >> 4) & (table.size - 1));
            let process = terms.memory.read_address(slot)?;
            (terms.memory.read_u64(process)? == id).then_some(process)
        })
    };
    // `init`, which is <0.0.0>, shows which table is the processes'.
    const INIT: u64 = 3;
    let text = terms.pid(pid, holder(INIT).unwrap_or(Address(0)));
    let alive = holder(pid).filter(|_| terms::is_pid(pid));
    let name = alive.and_then(|at| ErlangProcess::read(terms, at)?.registered_name());
    let facts = [("erlang_process", text), ("registered_name", name)];
    facts.into_iter().filter_map(|(name, value)| Some(Fact::new(name, value?))).collect()
}
