//! How the reporter starts on macOS, and reads the process that it is a copy of.

mod target;

pub(crate) use target::{Stopped, Target};

use crate::handler::Launcher;
use crate::report::WrittenBy;

pub(crate) fn launcher() -> Launcher {
    Launcher { run_forked: |incident, plan| super::steps::run(incident, plan, WrittenBy::Fork) }
}

/// Tells a running process from any other that had or will have its id.
pub(crate) fn process_instance(pid: u32) -> Option<String> {
    let info = process_info(pid).filter(|info| info.pbi_status != libc::SZOMB)?;
    Some(format!("{}.{:06}", info.pbi_start_tvsec, info.pbi_start_tvusec))
}

pub(crate) fn process_info(pid: u32) -> Option<libc::proc_bsdinfo> {
    let size = size_of::<libc::proc_bsdinfo>() as i32;
    // SAFETY: the struct is integers only, and is as long as stated.
    unsafe {
        let mut info: libc::proc_bsdinfo = std::mem::zeroed();
        let place = (&raw mut info).cast();
        (libc::proc_pidinfo(pid as i32, libc::PROC_PIDTBSDINFO, 0, place, size) == size)
            .then_some(info)
    }
}
