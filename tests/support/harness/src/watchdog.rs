//! Kills a child's process group at its deadline, or when the test lets go of it.

use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

#[derive(PartialEq)]
enum Order {
    Kill,
    Spare,
}

pub(crate) struct Watchdog {
    orders: mpsc::Sender<Order>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(group: i32, deadline: Duration) -> Self {
        let (orders, inbox) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            if inbox.recv_timeout(deadline) != Ok(Order::Spare) {
                // SAFETY: the group is the child's own, and the child has not been reaped.
                unsafe { libc::kill(-group, libc::SIGKILL) };
            }
        });
        Self { orders, thread: Some(thread) }
    }

    /// For a child that was reaped, whose id may go to another process.
    pub fn call_off(&self) {
        self.orders.send(Order::Spare).ok();
    }
}

impl Drop for Watchdog {
    /// Waits for the kill, since the last test's exit would else outrun it.
    fn drop(&mut self) {
        self.orders.send(Order::Kill).ok();
        self.thread.take().map(JoinHandle::join);
    }
}
