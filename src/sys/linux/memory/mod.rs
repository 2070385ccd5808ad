//! How much memory a process holds and may still take, and which thread is taking it.
//!
//! The watcher runs all of this but [`facts`] without allocating: a thread's first `malloc` costs
//! a 64 MiB arena, and a thread that we hold still may own the allocator's lock.

mod census;
mod cgroup;
mod descriptor;
pub(crate) mod facts;
mod limits;
mod own;
mod text;
mod wait;

pub(crate) use census::{Census, Suspect, thread_name, where_blocked};
pub(crate) use limits::{Limits, Reading, SCOPES, is_overcommit_strict};
pub(crate) use own::{Footprint, limit_own_growth, own_instance, own_resident};
pub(crate) use wait::{Threshold, Waiter, is_last_thread, process_cpu_time, spawn_watcher};

#[cfg(test)]
mod tests;
