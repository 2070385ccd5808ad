//! The kernel's promise to wake us when a version 1 cgroup's charge passes a mark.

use std::time::Duration;

use crate::base::text::Text;
use crate::handler::limits::Limits;
use crate::handler::os::{self, File, syscall};

pub(crate) struct Threshold(File);

impl Threshold {
    /// This blocks for some milliseconds. `None` on version 2, and where the tree is read-only.
    pub fn register(limits: &Limits, scope: usize, charge: u64) -> Option<Self> {
        let directory = limits.notifying_directory(scope)?;
        let control = directory.with("/cgroup.event_control").open(libc::O_WRONLY)?;
        let usage = directory.with("/memory.usage_in_bytes").open(libc::O_RDONLY)?;
        // SAFETY: it takes no pointer.
        let event = unsafe { syscall!(SYS_eventfd2, 0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        let event = File(event.ok()? as i32);
        let request = Text::<64>::formatted(format_args!("{} {} {charge}", event.0, usage.0));
        control.write_all(request.as_bytes()).ok()?;
        Some(Self(event))
    }

    /// Sleeps until the mark is passed, or for `timeout`. `None` if it could not.
    pub fn wait(&self, timeout: Duration) -> Option<()> {
        if os::poll(self.0.0, libc::POLLIN, &mut os::timespec(timeout)).ok()? != 0 {
            self.0.read(&mut [0; 8]).ok()?;
        }
        Some(())
    }
}
