//! The addresses that `init` would have looked up, for a process that never ran it.

use crate::handler::incident::Landmarks;
use crate::process::{self, Address, Memory, Module};
use crate::symbols::Symbolizer;

/// The entry of an auxiliary vector, or 0.
pub(crate) fn auxiliary(vector: &[u8], key: libc::c_ulong) -> Address {
    let entries = vector.as_chunks::<8>().0.as_chunks::<2>().0.iter();
    let mut entries = entries.map(|entry| entry.map(u64::from_le_bytes));
    Address(entries.find(|entry| entry[0] == key).map_or(0, |entry| entry[1]))
}

pub(crate) fn find(
    vector: &[u8],
    modules: &[Module],
    memory: &dyn Memory,
    symbols: &Symbolizer,
) -> Landmarks {
    let executable = process::module_at(modules, auxiliary(vector, libc::AT_ENTRY));
    let is_libc = |module: &&Module| {
        ["libc.", "libc-2", "ld-musl"].iter().any(|start| module.name().starts_with(start))
    };
    // An executable that uses a variable of the C library has the only live copy of it.
    let variable = |name| {
        let holders = executable.into_iter().chain(modules.iter().filter(is_libc));
        let mut places = holders.filter_map(|module| Some(symbols.find(module, name)?.0));
        places.find(|&place| memory.read_u64(place).is_some_and(|value| value != 0))
    };
    let start = auxiliary(vector, libc::AT_RANDOM);
    Landmarks {
        executable: executable.map(|module| module.base).unwrap_or_default(),
        environment: variable("environ").unwrap_or_default(),
        startup_strings: (start, auxiliary(vector, libc::AT_EXECFN).max(start)),
        abort_message: variable("__abort_msg").unwrap_or_default(),
        ..Landmarks::default()
    }
}
