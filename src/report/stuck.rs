//! What a report of a live or killed process says of the thread that is stuck.

use serde::Serialize;

use crate::process::Address;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Stuck {
    /// The stuck thread, then the owner of what each waits for. Empty if nothing looks stuck.
    pub chain: Vec<Wait>,
    /// The last owner is in the chain already.
    pub deadlock: bool,
    /// It is judged from one instant, so the thread may only be busy.
    pub guess: bool,
    /// Further threads that are part of the same hang.
    pub others: Vec<Wait>,
}

impl Stuck {
    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.chain.iter().chain(&self.others)
    }
}

/// What one thread is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Wait {
    pub thread: u64,
    pub on: Awaited,
    /// Of the lock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// The thread that holds the lock, or is being joined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub descriptor: Option<u32>,
    /// What the descriptor is, such as `pipe`. Only a process that is still there can tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_type: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Awaited {
    /// The thread is running.
    Nothing,
    Mutex,
    RwLock,
    /// A lock of some other kind.
    Lock,
    /// Another thread's end.
    Thread,
    Condition,
    Semaphore,
    Channel,
    LeanTask,
    /// A futex whose purpose is not known.
    Futex,
    Read,
    Write,
    Connection,
    FileLock,
    Poll,
    Sleep,
    Child,
    Signal,
    /// It is somewhere in the kernel.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Awaited {
    pub fn is_lock(self) -> bool {
        matches!(self, Self::Mutex | Self::RwLock | Self::Lock)
    }

    /// Whether only another thread can end the wait.
    pub fn is_on_a_thread(self) -> bool {
        use Awaited::*;
        self.is_lock()
            || matches!(self, Thread | Condition | Semaphore | Channel | LeanTask | Futex)
    }
}
