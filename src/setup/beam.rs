//! Puts the stand-ins of [`vm_stdio`](crate::handler::stand_ins::vm_stdio) into the Erlang VM's imports.

use std::sync::atomic::Ordering::SeqCst;

use crate::handler::stand_ins::vm_stdio::{REAL, STAND_INS};
use crate::handler::vm_stderr::VM_IMAGE;
use crate::loader::interpose;

/// Does nothing in any other host.
pub(super) fn listen_to_stderr() {
    let Some(vm) = interpose::module_defining(c"enif_thread_type") else { return };
    let inside = vm.base.0..(vm.base + vm.size).0;
    VM_IMAGE[0].store(inside.start, SeqCst);
    VM_IMAGE[1].store(inside.end, SeqCst);
    interpose::rebind_by_name(&vm, |name| {
        let index = STAND_INS.iter().position(|&(known, _)| known == name)?;
        // The loader's choice, so that another library's stand-in stays in the chain.
        // SAFETY: the name is a C string.
        let real = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) } as usize;
        REAL[index].store(real, SeqCst);
        (real != 0 && !inside.contains(&(real as u64))).then_some(STAND_INS[index].1 as usize)
    });
}
