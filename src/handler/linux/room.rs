//! Keeps reporters from pushing a cgroup or the machine over its limit.

use core::time::Duration;

use super::limits::Limits;
use super::os::{self, File};

/// The reporter takes 2 to 10 MiB. With less headroom than this, only the handler's files are written.
const LEAST_TO_START: u64 = 12 << 20;
const LEAST_TO_GO_ON: u64 = 3 << 20;
/// With less, the reporters under one limit run one at a time.
const ROOM_FOR_MANY: u64 = 512 << 20;
/// About what two cores can take: the headroom is looked at again before that would use it up.
const BYTES_PER_MICROSECOND: u64 = 4 << 10;

pub(super) struct Room {
    limits: Limits,
    /// The locked file that other processes under the nearest limit wait for.
    lock: Option<File>,
}

impl Room {
    pub fn new() -> Self {
        Self { limits: Limits::of_this_process(), lock: None }
    }

    /// Waits for this process's turn until the [`os::uptime`] is `give_up`, and returns how many bytes its
    /// reporter may take.
    pub fn reserve(&mut self, give_up: Duration) -> Option<u64> {
        let Some((scope, nearest)) = self.limits.nearest() else { return Some(u64::MAX) };
        let mut headroom = nearest.headroom;
        if (LEAST_TO_START..ROOM_FOR_MANY).contains(&headroom) {
            self.lock = self.limits.open_shared_file(scope);
            while self.lock.as_ref().is_some_and(|file| file.try_lock() == Err(libc::EWOULDBLOCK)) {
                if os::uptime() >= give_up {
                    return None;
                }
                os::sleep(Duration::from_millis(2));
            }
            headroom = self.headroom();
        }
        (headroom >= LEAST_TO_START).then_some((headroom / 4).saturating_mul(3))
    }

    /// How long the reporter may go on before this is asked again. `None` if it must stop now.
    pub fn time_left(&mut self) -> Option<Duration> {
        let spare = self.headroom().checked_sub(LEAST_TO_GO_ON)?;
        Some(Duration::from_micros((spare / BYTES_PER_MICROSECOND).clamp(500, 1_000_000)))
    }

    fn headroom(&mut self) -> u64 {
        self.limits.nearest().map_or(u64::MAX, |(_, reading)| reading.headroom)
    }
}
