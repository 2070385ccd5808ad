//! `LASTGASP_CHECK`: wrappers around what guest libraries call, which stop the process at the first error.
//!
//! The wrappers are stacked: a NIF calls those of `nif`, which call those of `heap`, which call the VM.
//! So `nif` sees the pointers that the NIF sees, and the data of an owned binary or of a resource may
//! be in our memory, with no header of the VM's before it: see [`heap::vm_resource`].

mod guests;
mod heap;
pub(crate) mod nif;
pub(crate) mod origin;
pub(crate) mod redirect;
mod stacks;
pub(crate) mod stop;
pub(crate) mod thread;

use crate::base::Check;

/// Runs once, in the copy of lastgasp that writes the reports, and only if checks are wanted.
pub(crate) fn install(mode: Check) {
    if thread::prepare(mode).is_none() || stacks::prepare(mode).is_none() {
        return stop::note("heap and NIF checks: there was no memory for their tables");
    }
    guests::prepare();
    redirect::apply(&stacks::rows());
    heap::install(mode);
    if mode == Check::On {
        nif::install();
    }
}
