//! How much memory a process holds and may still take, and which thread is taking it.
//!
//! The watcher runs all of this but [`facts`] without allocating: a thread's first `malloc` costs
//! a 64 MiB arena, and a thread that we hold still may own the allocator's lock.

mod census;
pub(crate) mod facts;
mod own;
mod threshold;

pub(crate) use census::{Census, Suspect};
pub(crate) use own::{Footprint, limit_own_growth, own_instance, own_resident};
pub(crate) use threshold::Threshold;

#[cfg(test)]
mod tests;
