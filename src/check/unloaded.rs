//! Lets exceptions pass through the wrappers once the loader has forgotten our library.

use std::ffi::c_void;

use super::redirect;
use crate::handler::mapped::Mapped;
use crate::handler::{modules, tables};

/// `operator new` throws through its wrapper, and an unwinder that finds no table ends the process.
pub(crate) fn keep_unwind_tables() -> Option<()> {
    let entries = tables::entries_of(modules::own()?, &Mapped)?;
    let (_, register) = redirect::definition(c"__register_frame_info")?;
    // libgcc's `struct object` has seven words at most.
    let object = Box::into_raw(Box::new([0usize; 16]));
    // SAFETY: this is the function's type, and both the tables and the object stay for good.
    unsafe {
        let register: unsafe extern "C" fn(*const u8, *mut c_void) = std::mem::transmute(register);
        register(entries, object.cast());
    }
    Some(())
}
