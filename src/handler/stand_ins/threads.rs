//! What a new thread does before it runs the host's code, so that its faults reach our handler.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use crate::handler::{dispositions, os, signal_stacks};

pub(crate) fn serve_new_thread() {
    signal_stacks::serve_this_thread();
    crate::handler::hang::list_this_thread();
    // Hosts set their signals up before they start their threads. Looking costs a system call for each
    // signal, a twentieth of a thread's start, so a host that starts many is spared it after a while.
    static LOOKS_LEFT: AtomicU32 = AtomicU32::new(256);
    if LOOKS_LEFT.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
        os::FATAL_SIGNALS.into_iter().for_each(dispositions::reclaim);
    }
}

#[cfg(backend = "linux")]
pub(super) use linux::before_create;

#[cfg(backend = "linux")]
mod linux {
    use core::sync::atomic::AtomicUsize;

    use super::*;
    use crate::handler::cpu::{self, Call, Preamble};

    /// The function and argument of each thread that has yet to start. The function is 0 in a free
    /// entry. One whose thread could not be created is never freed.
    static STARTS: [[AtomicUsize; 2]; 16 << 10] =
        [const { [const { AtomicUsize::new(0) }; 2] }; 16 << 10];

    /// Has the thread start in a preamble, so that no frame of ours stays on its stack.
    pub(in crate::handler::stand_ins) fn before_create(call: &mut Call) {
        crate::handler::masks::make_real();
        let [_, _, main, argument, ..] = &mut call.arguments;
        let claim = |[function, _]: &&[AtomicUsize; 2]| {
            function.load(SeqCst) == 0
                && function.compare_exchange(0, *main, SeqCst, SeqCst).is_ok()
        };
        if let Some(start) = STARTS.iter().find(claim) {
            start[1].store(*argument, SeqCst);
            *main = cpu::after_preamble::<Start> as *const () as usize;
            *argument = core::ptr::from_ref(start) as usize;
        }
    }

    struct Start;

    impl Preamble for Start {
        extern "C" fn run(call: &mut Call) -> usize {
            // SAFETY: `before_create` passed an entry of `STARTS`.
            let [function, argument] = unsafe { &*(call.arguments[0] as *const [AtomicUsize; 2]) };
            call.arguments[0] = argument.load(SeqCst);
            let main = function.swap(0, SeqCst);
            serve_new_thread();
            main
        }
    }
}
