//! The variables that bring lastgasp into the command and its descendants.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use super::heads::{NewReports, RUN};
use super::{Args, plugin};
use crate::cli::{Failure, Result};
use crate::setup::config::{Config, is_disabled};

/// Returns `None` if lastgasp is disabled, and then changes nothing.
pub(super) fn prepare(command: &mut Command, args: &Args) -> Result<Option<NewReports>> {
    let lookup = |name: &str| env::var_os(name);
    if is_disabled(&lookup).map_err(Failure::new)? {
        return Ok(None);
    }
    // A bad setting is refused once here, where every process would warn of it.
    let config = Config::new().resolve(&lookup).map_err(Failure::new)?;
    let dir = crate::setup::report_dir(&config, &lookup).map_err(Failure::new)?;
    // Set in full, since a descendant may have another working directory or home.
    command.env("LASTGASP_DIR", &dir);
    if let Some(time) = args.hang {
        command.env("LASTGASP_HANG", format!("{}s", time.as_secs_f64()));
    }
    if args.check {
        command.env("LASTGASP_CHECK", "on");
    }
    let reports = NewReports::watch(dir);
    let mut add = |name, item: OsString| {
        let earlier = lookup(name).filter(|list| !list.is_empty());
        let list: Vec<_> = earlier.into_iter().chain([item]).collect();
        command.env(name, list.join(":".as_ref()));
    };
    add(RUN, reports.mark.clone().into());
    add("LD_PRELOAD", plugin::path()?.into());
    // Without it, a program built with ASan refuses to start beside any preloaded library.
    add("ASAN_OPTIONS", "verify_asan_link_order=0".into());
    Ok(Some(reports))
}
