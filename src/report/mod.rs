//! The report: its model, its text and JSON, and the directory on disk.
#![forbid(unsafe_code)]

mod abort;
mod display;
mod holders;
mod ledger;
mod missing;
pub(crate) mod misuse;
mod model;
mod roles;
#[cfg(test)]
pub(crate) mod samples;
pub(crate) mod seen;
mod signature;
mod source;
pub(crate) mod store;
mod stored;
mod stuck;
pub(crate) mod summary;

pub(crate) use display::*;
pub(crate) use holders::*;
pub(crate) use missing::{Missing, SymbolGap};
pub(crate) use model::*;
pub(crate) use roles::{guest_modules, instantiates_metavariables, is_guest_code, is_standard};
pub use stored::StoredReport;
pub(crate) use stored::{Origin, PROJECT};
pub(crate) use stuck::{Awaited, Stuck, Wait};

pub(crate) use crate::base::report::Kind;

/// Sets `signature`, `Frame::machinery`, `Frame::own_code` and `Frame::source`, once every frame
/// has its name.
pub(crate) fn finish(report: &mut Report) {
    roles::assign(report);
    report.signature = signature::of(report);
    source::fill(report);
}

/// The frame to look at first: the user's innermost, else the innermost that is not plumbing.
#[inline(never)]
pub(crate) fn lead_index(frames: &[Frame]) -> Option<usize> {
    let first = |test: fn(&Frame) -> bool| frames.iter().position(test);
    first(|frame| frame.own_code && !frame.machinery)
        .or_else(|| first(|frame| !frame.machinery && frame.function.is_some() && !frame.guess))
        .or_else(|| first(|frame| !frame.machinery))
        .or_else(|| first(|_| true))
}

/// The text of `summary.txt`.
pub(crate) fn summary(report: &Report) -> String {
    summary::page(report, summary::Options::default()).text(summary::NO_MARKS)
}

/// The text of `report.json`.
pub(crate) fn json(report: &Report) -> Vec<u8> {
    terminal_safe_json(serde_json::to_string(report).unwrap_or_default()).into_bytes()
}

/// How the message begins when a C++ exception ended the process.
pub(crate) const UNCAUGHT_EXCEPTION: &str = "uncaught C++ exception";

/// Whether a module's file name is that of our plugin, which is often stripped.
pub(crate) fn is_plugin(module: &str) -> bool {
    module.starts_with("liblastgasp_plugin.")
}

/// The name of the module that holds the handlers, once its library has been unloaded.
pub(crate) const UNLOADED_COPY: &str = "lastgasp (in an unloaded library)";
