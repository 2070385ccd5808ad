//! A signal's context on macOS.

use core::mem::offset_of;

pub(crate) use super::signals::on_signal as entry;
use crate::base::darwin::{self, ThreadState};
use crate::base::{Address, Arch, Registers};
use crate::handler::cpu::ARCH;
use crate::handler::darwin::fault::{ExceptionState, Info};

#[repr(transparent)]
pub(crate) struct Context(pub libc::ucontext_t);

/// The start of what `uc_mcontext` points at. On x86_64 `state` runs on into the vector registers.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Machine {
    pub exception: ExceptionState,
    pub state: ThreadState,
}

// The offsets that are used on any machine, against the system's own definitions.
const _: () = {
    assert!(size_of::<libc::siginfo_t>() as u64 == darwin::INFO_SIZE);
    assert!(offset_of!(libc::siginfo_t, si_pid) == offset_of!(Info, sender));
    assert!(offset_of!(libc::siginfo_t, si_addr) == offset_of!(Info, address));
    assert!(offset_of!(libc::ucontext_t, uc_stack) as u64 == darwin::TRAMPOLINE_SP_AT);
    assert!(offset_of!(libc::ucontext_t, uc_mcontext) as u64 == darwin::MACHINE_AT);
    assert!(offset_of!(libc::__darwin_mcontext64, __ss) as u64 == darwin::THREAD_STATE_AT);
    assert!(size_of::<Machine>() <= size_of::<libc::__darwin_mcontext64>());
};

impl Context {
    pub fn machine(&self) -> Machine {
        // SAFETY: the kernel points this into the same signal frame.
        unsafe { self.0.uc_mcontext.cast::<Machine>().read_unaligned() }
    }

    pub fn registers(&self) -> Registers {
        darwin::registers(ARCH, &self.machine().state)
    }
}

/// Makes the return from a signal continue at `pc` with the stack pointer `sp`.
pub(crate) fn redirect(context: &mut Context, pc: usize, sp: usize) {
    const DIRECTION_FLAG: u64 = 1 << 10;
    let mut machine = context.machine();
    let state = &mut machine.state;
    match ARCH {
        Arch::X86_64 => {
            (state[7], state[16], state[17]) = (sp as u64, pc as u64, state[17] & !DIRECTION_FLAG);
        }
        Arch::Aarch64 => (state[31], state[32]) = (sp as u64, pc as u64),
    }
    // SAFETY: it was just read from there.
    unsafe { context.0.uc_mcontext.cast::<Machine>().write_unaligned(machine) };
}

/// The thread's table of specific data (libpthread 539, private/pthread/private.h).
pub(crate) fn thread_pointer() -> Address {
    const TABLE_AT: u64 = 224;
    // SAFETY: it only reads a register.
    Address(unsafe { libc::pthread_self() } as u64) + TABLE_AT
}
