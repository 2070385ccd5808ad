//! `init`: reads the settings, prepares the plan, and installs everything.

#[cfg(backend)]
mod beam;
#[cfg(checks)]
mod before_load;
pub(crate) mod config;
#[cfg(backend)]
mod copies;
pub(crate) mod error;
#[cfg(backend)]
mod history;
#[cfg_attr(not(backend), path = "unsupported.rs")]
mod install;
pub(crate) mod parse;
pub(crate) mod places;
mod signal;
#[cfg(backend)]
#[cfg_attr(backend = "linux", path = "linux/mod.rs")]
#[cfg_attr(backend = "macos", path = "macos/mod.rs")]
mod system;

#[cfg(backend)]
pub(crate) use copies::{is_running, snapshot};
#[cfg(all(backend, feature = "cli"))]
pub(crate) use history::may_still_run;
#[cfg(backend)]
pub(crate) use history::{reports, unseen_reports};
pub(crate) use install::*;
