//! The checks for misuse of the NIF API. docs/contributing/nif-checks.md has the design.

mod addresses;
mod binaries;
mod binary_rules;
mod call;
mod entry;
mod env_rules;
mod judge;
mod lent;
mod libraries;
mod misuse;
mod owned;
mod quick;
mod resources;
mod rules;
mod thread;
mod vm;
mod wrappers;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;

pub(crate) use self::libraries::wrap_own_library;
pub(crate) use self::thread::PerThread;
use self::vm::{Api, Vm};
use super::{redirect, stop};
use crate::handler::modules::ElfImage;

/// The functions are on the heap, where [`redirect::apply`] does not replace them.
static FOUND: OnceCell<Box<(Api, ElfImage)>> = OnceCell::new();
/// Set once every wrapper is in place: a NIF that is seen to release a resource was seen to keep it.
static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

/// Does nothing outside the Erlang VM. It comes after the other checks, so that ours see a call first.
pub(super) fn install() {
    let Some((image, _)) = redirect::definition(c"enif_alloc_env") else { return };
    // SAFETY: these are the VM's functions, or the heap checks' wrappers of them.
    let Some(api) = (unsafe { Api::find(|name| Some(redirect::definition(name)?.1)) }) else {
        return stop::note("checks of the NIF API: this VM is too old");
    };
    FOUND.get_or_init(|| Box::new((api, image)));
    let mut rows = wrappers::rows();
    rows.push(libraries::row());
    redirect::apply(&rows);
    libraries::take_stock();
    IS_INSTALLED.store(true, Release);
}

#[inline]
fn is_installed() -> bool {
    IS_INSTALLED.load(Acquire)
}

/// The proof waits for the first NIF: a preloaded plugin starts before the VM does.
fn proved_vm() -> Option<&'static Vm> {
    static PROVED: OnceCell<Option<Box<Vm>>> = OnceCell::new();
    let (api, image) = &**FOUND.get()?;
    PROVED.get_or_init(|| Vm::prove(*api, image).map(Box::new).map_err(stop::note).ok()).as_deref()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
