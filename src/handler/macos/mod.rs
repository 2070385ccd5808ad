//! The handler's macOS half: the calls that only a Mac can make. What they return is read in `darwin`.

pub(crate) mod adopt;
pub(crate) mod launch;
pub(crate) mod mach;
pub(crate) mod machine;
pub(crate) mod os;
pub(crate) mod signals;

pub(crate) use launch::Launcher;

pub(crate) use super::darwin::dyld as modules;

/// Every thread has them here.
pub(crate) fn with_hosts_descriptors(errand: &mut dyn FnMut()) {
    errand();
}
