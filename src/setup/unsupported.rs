//! A platform without a back end.

use std::path::PathBuf;

use super::config::{Config, Lookup};
use super::error::Error;
use crate::report::StoredReport;

pub(crate) fn install(_config: Config, _lookup: Lookup<'_>) -> Result<(), Error> {
    Err(Error::Unsupported)
}

pub(crate) fn report_dir(_config: &Config, _lookup: Lookup<'_>) -> Result<PathBuf, Error> {
    Err(Error::Unsupported)
}

pub(crate) fn snapshot(_reason: &str) -> Result<PathBuf, Error> {
    Err(Error::Unsupported)
}

pub(crate) fn is_running() -> bool {
    false
}

pub(crate) fn reports() -> Result<Vec<StoredReport>, Error> {
    Err(Error::Unsupported)
}

pub(crate) use reports as unseen_reports;
