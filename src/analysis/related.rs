//! Names the stacks that a check stored while the process ran.

use super::heap::name_return_address;
use crate::process::Module;
use crate::report::Related;
use crate::symbols::{Detail, Symbolizer};

/// Replaces each frame that has only an address with the calls there.
pub(super) fn name(
    stacks: &mut [Related],
    modules: &[Module],
    symbols: &Symbolizer,
    detail: Detail,
) {
    for stack in stacks {
        let named = stack.frames.drain(..).flat_map(|frame| match frame.address {
            Some(address) if frame.function.is_none() && frame.module.is_none() => {
                name_return_address(address, modules, symbols, detail)
            }
            _ => vec![frame],
        });
        stack.frames = named.collect();
    }
}
