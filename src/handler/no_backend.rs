//! All of `handler` that a platform without a back end has.

pub(crate) mod cause;
pub(crate) mod mach_codes;
pub(crate) mod minidump;
pub(crate) mod notes;
