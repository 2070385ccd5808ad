//! The beam host.

use serde::{Deserialize, Serialize};

use super::{FatalExit, Scene};
use crate::process::{Memory, Module};
use crate::report::Report;
use crate::symbols::Symbolizer;
use crate::unwind::Bridge;

pub(super) const FATAL_EXIT: FatalExit = FatalExit { callers: &[], deadly: || false };

pub(super) struct Inspector {}

impl Inspector {
    pub fn prepare(
        _modules: &[Module],
        _memory: &dyn Memory,
        _symbols: &Symbolizer,
    ) -> Option<Self> {
        None
    }

    pub fn bridge(&self) -> Option<&dyn Bridge> {
        None
    }

    pub fn inspect(&self, _scene: &Scene<'_>) -> Findings {
        Findings {}
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Findings {}

impl Findings {
    pub fn explain(&self, _report: &mut Report) {}
}
