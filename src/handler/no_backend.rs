//! All of `handler` that a platform without a back end has.

pub(crate) mod cause;
pub(crate) mod notes;
pub(crate) mod text;
pub(crate) mod time;
