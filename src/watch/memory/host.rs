//! When the watcher must leave. Finding out opens nothing, since that may be what the host has forbidden.

use crate::handler::kernel_files::{Buffer, FixedPath, OpenFile, field, stat_field};

#[derive(Default)]
pub(crate) struct Host {
    own_status: OpenFile,
    process_stat: OpenFile,
    /// The watcher's seccomp mode and count of filters, when it started.
    filters: Option<[Option<u64>; 2]>,
    /// No thread of the host's is left.
    pub has_ended: bool,
}

impl Host {
    /// Whether the host has put a filter on us that no stand-in saw, or has no thread of its own left.
    pub fn wants_us_gone(&mut self) -> bool {
        let mut buffer: Buffer = [0; 4096];
        let path = || FixedPath::new("/proc/thread-self/status");
        let status = self.own_status.read(path, &mut buffer).unwrap_or_default();
        let [threads, mode, count] =
            ["Threads", "Seccomp", "Seccomp_filters"].map(|name| field(status, name));
        let is_first = self.filters.is_none();
        if threads.is_none() || *self.filters.get_or_insert([mode, count]) != [mode, count] {
            return true;
        }
        // A main thread that has ended is still counted, beside our two.
        self.has_ended = (is_first || threads == Some(3)) && {
            let stat = self.process_stat.read(|| FixedPath::new("/proc/self/stat"), &mut buffer);
            stat.and_then(|stat| stat_field(stat, 3)) == Some("Z") && threads == Some(3)
        };
        self.has_ended
    }
}
