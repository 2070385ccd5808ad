//! `LASTGASP_CHECK`: wrappers around what guest libraries call, which stop the process at the first error.
//!
//! The wrappers are stacked: a NIF calls those of `nif`, which call those of `heap`, which call the VM.
//! So `nif` sees the pointers that the NIF sees, and the data of an owned binary or of a resource may
//! be in our memory, with no header of the VM's before it: see [`heap::vm_resource`].

pub(crate) mod allocators;
mod guests;
mod heap;
pub(crate) mod nif;
pub(crate) mod origin;
pub(crate) mod redirect;
pub(crate) mod stacks;
pub(crate) mod stop;
pub(crate) mod thread;
#[cfg(target_env = "gnu")]
pub(crate) mod unloaded;

use self::allocators::Wrappers;
use crate::base::Check;

/// Runs once, in the copy of lastgasp that writes the reports, and only if checks or the heap profile
/// are wanted. The profile's wrappers go on top, where they see the blocks that a guest sees.
pub(crate) fn install(mode: Check, profile: Option<Wrappers>) {
    let has_checks = mode != Check::Off;
    if (has_checks && thread::prepare(mode).is_none()) || stacks::prepare(mode).is_none() {
        return stop::note("checks or a profile of the heap: there was no memory for their tables");
    }
    guests::prepare();
    redirect::apply(&stacks::rows());
    let checks = has_checks.then(|| heap::prepare(mode)).flatten();
    let has_arena = checks.is_some();
    allocators::wrap(checks.into_iter().chain(profile).collect());
    if mode == Check::On {
        if has_arena {
            heap::install_rest();
        }
        nif::install();
    }
}
