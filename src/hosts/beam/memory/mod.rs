//! Who holds the VM's memory: its own totals, and the largest processes and ETS tables.
//!
//! The VM may be running meanwhile, so every walk is bounded and a record that makes no sense is
//! passed over. Sizes and names are kept, and nothing of a term's contents.

mod allocators;
mod binaries;
mod carriers;
mod ets;
mod holders;
mod mailbox;
mod processes;
mod ranking;
mod record;
mod totals;

use std::collections::BTreeMap;
use std::ops::Range;

use self::allocators::Allocators;
use self::processes::ProcessTable;
use super::emulator::Emulator;
use super::globals::{self, Globals};
use super::terms::Terms;
use crate::process::{Address, Memory, Module};
use crate::report::Holder;
use crate::symbols::Symbolizer;

/// One look at a VM's memory.
#[derive(Default)]
pub(crate) struct Census {
    pub holders: Vec<Holder>,
    /// By the names of `erlang:memory()`.
    pub totals: BTreeMap<String, u64>,
    /// All that the VM's allocators have from the system, if that is known.
    pub carriers: Option<Vec<Range<Address>>>,
    pub missing: Vec<&'static str>,
}

impl Census {
    /// `None` if there is no VM that can be read. The threads' findings say why.
    pub fn take(modules: &[Module], memory: &dyn Memory, symbols: &Symbolizer) -> Option<Self> {
        let emulator = Emulator::find(modules, symbols)?;
        emulator.build.unrecognised().is_none().then_some(())?;
        let globals = Globals::find(&emulator, memory);
        let terms = Terms::new(memory, emulator.build.release, &globals)?;
        let variables = globals::variables(&emulator, memory);
        let mut allocators = Allocators::find(memory, &variables);
        let table = ProcessTable::find(memory, &variables);
        let mut census = Self::default();
        if let Some(allocators) = &allocators {
            census.totals = totals::of(&emulator, &terms, &globals, &variables, allocators, table);
            census.carriers = carriers::all(memory, &variables, allocators);
        } else {
            census.missing.push(
                "the totals of erlang:memory(), and what NIFs hold: the VM's allocators are turned off, \
                 or are not as expected",
            );
        }
        let scan = table.and_then(|table| processes::Scan::of(&terms, table));
        allocators.iter_mut().for_each(|it| it.drop_what_was_freed(memory));
        match scan {
            Some(scan) => holders::list(&terms, &globals, scan, allocators.as_ref(), &mut census),
            None => census.missing.push(
                "what processes and ETS tables hold: the VM's records of processes are not as expected",
            ),
        }
        Some(census)
    }
}

/// `whole * part / of`, which does not overflow.
#[inline(never)]
fn scaled(whole: u64, part: u64, of: u64) -> u64 {
    (whole as f64 * part as f64 / of.max(1) as f64).min(MOST_BYTES as f64) as u64
}

/// No real size is larger. Cutting torn values down to it keeps their sums from overflowing.
const MOST_BYTES: u64 = 1 << 42;

/// `None` for a value that cannot be a size or a count.
fn plausible(value: u64) -> Option<u64> {
    (value < MOST_BYTES).then_some(value)
}
