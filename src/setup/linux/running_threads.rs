//! Asks the threads that were there before `init` to set their alternate stacks.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::handler::adopt::{self, Request, Timer};
use crate::handler::blocked::Activity;
use crate::handler::kernel_files::{FixedPath, stat_field, status_field};
use crate::handler::{dispositions, os, signal_stacks, signals, valgrind};
use crate::process::Address;

/// How long `init` waits for threads that neither sleep nor get a processor.
const PATIENCE: Duration = Duration::from_millis(250);
/// One that has run for this many hundredths of a second without answering lives in the kernel.
const MOST_TICKS: u64 = 3;

/// `meanwhile` runs once they are listed. It may start threads, which the stand-in serves.
pub(crate) fn serve_running_threads(meanwhile: impl FnOnce()) {
    let own = os::proc_dir().to_string();
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let ids: Vec<u32> = ids.filter(|id| own != format!("/proc/{id}")).collect();
    let is_emulated = valgrind::is_running() || is_under_qemu();
    signals::IS_EMULATED.store(is_emulated, SeqCst);
    meanwhile();
    if ids.is_empty() || is_emulated {
        return;
    }
    let mut buffer = [0; 512];
    let status = FixedPath::new("/proc/thread-self/status").read(&mut buffer).unwrap_or_default();
    // A debugger would stop at the signal as if it were a crash.
    if status_field(status, "TracerPid") != Some("0") {
        return;
    }
    let is_renumbered = status_field(status, "Pid") != Some(&os::thread_id().to_string());
    signal_stacks::stock(ids.len());
    let threads = ids.iter().zip(adopt::requests(ids.len())).filter_map(|(&id, request)| {
        let dir = format!("/proc/self/task/{id}");
        let id = match is_renumbered {
            true => crate::reporter::id_in_namespace(Path::new(&dir))?,
            false => id.into(),
        };
        Some(Thread { id, dir, request, timer: None, first_ticks: None })
    });
    let (mut threads, started): (Vec<_>, _) = (threads.collect(), Instant::now());
    loop {
        threads.retain_mut(|thread| thread.ask().is_some());
        if threads.is_empty() || started.elapsed() > PATIENCE {
            return;
        }
        os::sleep(Duration::from_micros(50));
    }
}

/// There `/proc` lists the emulator's own threads too, and a signal to one is fatal. The kernel then
/// sees our system calls come from the emulator's stack.
fn is_under_qemu() -> bool {
    const NEAR: u64 = 64 << 10;
    let here = 0u8;
    matches!(
        Activity::of(&FixedPath::new("/proc/thread-self")),
        Activity::Blocked(call) if call.sp.0.abs_diff(Address::of(&raw const here).0) > NEAR
    )
}

struct Thread {
    id: u64,
    dir: String,
    request: &'static Request,
    timer: Option<Timer>,
    /// Its processor time when it was first seen running.
    first_ticks: Option<u64>,
}

impl Thread {
    /// `None` once there is no more to do. A signal that was sent needs no waiting for: a thread takes
    /// it before it runs any more of its own code.
    fn ask(&mut self) -> Option<()> {
        if self.timer.is_some() && !self.request.is_open() {
            return None;
        }
        let (dir, mut buffer) = (FixedPath::new(&self.dir), [0; 1024]);
        let stat = dir.with("/stat").read(&mut buffer)?;
        let number = |field| stat_field(stat, field)?.parse::<u64>().ok();
        // A thread has every signal blocked as it starts, so a running one is looked at again.
        let signal = usable_signal(number(32)?);
        let is_passing = match Activity::of(&dir) {
            Activity::Blocked(call) => {
                match signal.filter(|_| call.way_to_resume(&dir).is_some()) {
                    Some(signal) if call.number >= 0 => {
                        self.request.send_now(self.id, signal, call);
                        return None;
                    }
                    _ => stat_field(stat, 3)? != "S" || call.number < 0,
                }
            }
            Activity::Running => true,
            Activity::Unknown => stat_field(stat, 3)? == "R",
        };
        if let Some(signal) = signal.filter(|_| is_passing && self.timer.is_none()) {
            self.timer = self.request.send_outside_kernel(self.id, signal);
        }
        let ticks = number(14)? + number(15)?;
        (is_passing && ticks - *self.first_ticks.get_or_insert(ticks) <= MOST_TICKS).then_some(())
    }
}

/// One of our signals that is not in `blocked`, and that the host neither handles nor ignores.
fn usable_signal(blocked: u64) -> Option<i32> {
    [libc::SIGSYS, libc::SIGFPE, libc::SIGILL, libc::SIGBUS, libc::SIGSEGV]
        .into_iter()
        .find(|&it| blocked & os::bit(it) == 0 && dispositions::of(it).handler() == libc::SIG_DFL)
}
