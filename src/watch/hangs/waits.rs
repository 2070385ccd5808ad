//! Whether two threads are held up by the same thing, learned without waking either.

use crate::analysis::Futex;
use crate::handler::blocked::Activity;
use crate::handler::kernel_files::FixedPath;
use crate::process::{Address, Memory};

const LONGEST_CHAIN: usize = 8;

/// The futex that a thread waits on, and its stack pointer.
pub(super) fn futex(thread: u32, memory: &dyn Memory) -> Option<(Futex, Address)> {
    let dir = FixedPath::new("/proc/self/task/").with_number(thread);
    let Activity::Blocked(call) = Activity::of(&dir) else { return None };
    let [address, operation, value, ..] = call.arguments;
    matches!(call.number, libc::SYS_futex | libc::SYS_restart_syscall).then_some(())?;
    Some((Futex::of([address, operation, value], memory)?, call.sp))
}

/// A thread's id and the futex that it waits on, then the same of each mutex's owner in turn.
#[derive(Default)]
pub(super) struct Chain([[u64; 2]; LONGEST_CHAIN]);

impl Chain {
    pub fn of(thread: u32, memory: &dyn Memory) -> Self {
        let (mut chain, mut next) = (Self::default(), Some(thread.into()));
        for link in &mut chain.0 {
            let Some(thread) = next else { break };
            let futex = futex(thread as u32, memory).map(|(futex, _)| futex);
            *link = [thread, futex.map_or(0, |futex| futex.address.0)];
            next = futex.and_then(|futex| futex.mutex(memory)?.1);
        }
        chain
    }

    pub fn meets(&self, other: &Self) -> bool {
        let others = other.0.as_flattened();
        self.0.as_flattened().iter().any(|link| *link != 0 && others.contains(link))
    }
}
