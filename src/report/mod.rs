//! The report: its model, its text and JSON, and the directory on disk.

mod display;
mod model;
pub(crate) mod store;

pub(crate) use display::{Bytes, Plain};
pub(crate) use model::*;

/// Sets `signature`, `Frame::machinery` and `Frame::own_code`, once every frame has its name.
pub(crate) fn finish(_report: &mut Report) {}

/// The text of `summary.txt`.
pub(crate) fn summary(report: &Report) -> String {
    report.message.clone()
}

/// What standard error gets: the cause, the top frames, and where the report is, if anywhere.
pub(crate) fn brief(report: &Report, _dir: Option<&std::path::Path>) -> String {
    report.message.clone()
}

/// The text of `report.json`.
pub(crate) fn json(report: &Report) -> Vec<u8> {
    serde_json::to_vec(report).unwrap_or_default()
}
