//! Tells that NIF code was entered by something other than a NIF call, from the `ErlNifEnv` that the
//! VM keeps on its stack for the callback (`erl_nif.c`, OTP 25 to 29).

use std::ops::Range;

use serde::Serialize;

use super::terms::is_pid;
use super::words;
use crate::process::{Address, Memory, MemoryExt};

/// The words of an `ErlNifEnv`.
const ENV_WORDS: usize = 9;
const LARGEST_FRAME: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(super) enum Callback {
    Load,
    /// One that no process calls: a resource's destructor, `down` or `stop`, or `unload`.
    WithoutProcess {
        /// Whether a caller in the VM that has no name must be the one that runs destructors.
        unnamed_is_destructor: bool,
    },
}

impl Callback {
    /// `frame` is the stack frame of the VM's function that called into the library.
    pub fn find(
        memory: &dyn Memory,
        frame: Range<Address>,
        process: Option<Address>,
        release: u32,
    ) -> Option<Self> {
        let size = (frame.end - frame.start).min(LARGEST_FRAME) as usize / 8;
        let stack = words::read_up_to(memory, frame.start, size);
        (0..).zip(stack.windows(ENV_WORDS)).find_map(|(index, env)| {
            let (library, owner, tracee) = (Address(env[0]), Address(env[1]), env[7]);
            if Some(owner) == process && tracee == 0 {
                return has_unload(memory, library).map(|_| Self::Load);
            }
            let stand_in = words::at(frame.start, index + ENV_WORDS as u64);
            if owner != stand_in || tracee != 0 || !is_pid(memory.read_u64(owner)?) {
                return None;
            }
            // Before OTP 29 even a stripped VM exports the callers of `down` and `stop`.
            let unnamed_is_destructor = !has_unload(memory, library)? && release < 29;
            Some(Self::WithoutProcess { unnamed_is_destructor })
        })
    }

    /// `caller` is the VM's function that made the call.
    pub fn describe(self, caller: Option<&str>) -> &'static str {
        let Self::WithoutProcess { unnamed_is_destructor } = self else {
            return "a NIF library's load or upgrade callback";
        };
        match caller.and_then(|name| name.split('.').next()) {
            Some("run_resource_dtor") => "a resource destructor",
            None if unnamed_is_destructor => "a resource destructor",
            Some("erts_fire_nif_monitor") => "a resource's down callback",
            Some("erts_resource_stop") => "a resource's stop callback",
            _ => "a resource destructor, or another NIF callback that no process calls",
        }
    }
}

/// `None` unless `library` is an `erl_module_nif`, which holds the `ErlNifEntry` of `erl_nif.h`.
fn has_unload(memory: &dyn Memory, library: Address) -> Option<bool> {
    words::read_up_to(memory, library, 32).windows(8).find_map(|entry| {
        let (major, minor) = (entry[0] as u32, entry[0] >> 32);
        let is_named = || memory.read_c_string(Address(entry[1]), 256).is_some();
        (major == 2 && (1..64).contains(&minor) && is_named()).then_some(entry[7] != 0)
    })
}
