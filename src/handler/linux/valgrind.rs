//! Valgrind ends a process that starts one which shares its memory, and faults our copies of stacks.

use super::machine;

// From valgrind.h, 3.19.
const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERROR_DISABLEMENT: usize = 0x1801;

pub(crate) fn is_running() -> bool {
    machine::ask_valgrind(&[RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0]) != 0
}

/// While this lives, valgrind counts no error of this thread's.
pub(crate) struct Quiet;

impl Quiet {
    pub fn new() -> Self {
        machine::ask_valgrind(&[CHANGE_ERROR_DISABLEMENT, 1, 0, 0, 0, 0]);
        Self
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        machine::ask_valgrind(&[CHANGE_ERROR_DISABLEMENT, usize::MAX, 0, 0, 0, 0]);
    }
}
