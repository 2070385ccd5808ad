//! Gets between the VM and each NIF library's `nif_init`, and knows whether any library got past us.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{self, Role};
use crate::check::redirect::{Callers, Real, Row};
use crate::check::{guests, stop};
use crate::handler::cpu::{self, Call, Preamble};
use crate::handler::modules;
use crate::loader::{imports, loaded};

const INIT: &CStr = c"nif_init";

static HAS_MISSED_ONE: AtomicBool = AtomicBool::new(false);
static IS_OWN_WRAPPED: AtomicBool = AtomicBool::new(false);

/// If so, every environment that a NIF can hold is a callback's or known to us.
pub(super) fn are_all_seen() -> bool {
    !HAS_MISSED_ONE.load(Relaxed)
}

/// `note` says what that costs, and why.
pub(super) fn miss_one(note: &'static str) {
    HAS_MISSED_ONE.store(true, Relaxed);
    stop::note(note);
}

/// Looks for the NIF libraries that were loaded before the checks began.
pub(super) fn take_stock() {
    let own = modules::own().map(|own| own.base);
    loaded::each(|path, image| {
        if !guests::is_guest(path, image) || imports::defined_in(image, INIT).is_none() {
            return;
        }
        // Our own may have made environments already, but its calls are seen.
        HAS_MISSED_ONE.store(true, Relaxed);
        if Some(image.base) != own || !IS_OWN_WRAPPED.load(Relaxed) {
            stop::note(
                "checks of the calls of NIF libraries that were loaded before the checks began: preload the plugin, with LASTGASP_CHECK set",
            );
        }
    });
}

/// For a NIF library that links lastgasp. The VM has its functions before `load` calls `init`, so this
/// runs earlier, as a constructor. The stubs check nothing unless `init` then installs the checks.
pub(crate) fn wrap_own_library(is_wanted: fn() -> bool) {
    let Some(own) = modules::own() else { return };
    if let Some((init, _)) = imports::defined_in(&own, INIT).filter(|_| is_wanted()) {
        imports::redefine(&own, &[(INIT, init, entry::wrap(init.0 as usize, Role::Init))]);
        IS_OWN_WRAPPED.store(true, Relaxed);
    }
}

/// The VM's `dlsym`. It is a preamble, since with `RTLD_NEXT` the answer depends on who calls.
pub(super) fn row() -> Row {
    static REAL: Real = Real::new();
    struct Lookup;
    impl Preamble for Lookup {
        extern "C" fn run(call: &mut Call) -> usize {
            // SAFETY: `dlsym` is given a C string.
            let is_init = unsafe { CStr::from_ptr(call.arguments[1] as _) } == INIT;
            if is_init { look_up_init as *const () as usize } else { REAL.get() }
        }
    }
    unsafe extern "C" fn look_up_init(library: usize, name: usize) -> usize {
        type Function = unsafe extern "C" fn(usize, usize) -> usize;
        // SAFETY: it is `dlsym`, with the VM's arguments.
        let init = unsafe { std::mem::transmute::<usize, Function>(REAL.get())(library, name) };
        if super::proved_vm().is_some() { entry::wrap(init, Role::Init) } else { init }
    }
    let wrapper = cpu::after_preamble::<Lookup> as *const () as usize;
    Row { name: c"dlsym", callers: Callers::Executable, wrapper, real: &REAL }
}
