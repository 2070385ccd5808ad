//! Linux.

pub(crate) mod alt_stacks;
mod assertions;
mod busiest;
pub(crate) mod footprint;
mod imports;
pub(crate) mod interpose;
pub(crate) mod loaded;
mod maps;
pub(crate) mod memory;
mod proc_files;
mod remote;
pub(crate) mod reporter;
mod running_threads;
mod target;
mod threads;

use std::fs;
use std::path::Path;

use crate::handler::text::Text;

pub(crate) use busiest::busiest_thread;
pub(crate) use proc_files::{stat_field, status_field};
pub(crate) use target::Target;
pub(crate) use threads::Stopped;

/// Whether the program was started with another user's or group's rights. File capabilities do not count.
pub(crate) fn is_setuid() -> bool {
    let differ = |real, effective| loaded::auxiliary(real) != loaded::auxiliary(effective);
    differ(libc::AT_UID, libc::AT_EUID) || differ(libc::AT_GID, libc::AT_EGID)
}

/// Whether this process may make files in a directory.
pub(crate) fn check_writable(dir: &std::ffi::CStr) -> std::io::Result<()> {
    use nix::unistd::{AccessFlags, eaccess};
    Ok(eaccess(dir, AccessFlags::W_OK | AccessFlags::X_OK)?)
}

/// Tells a running process from any other that had or will have its id.
#[cfg(feature = "cli")]
pub(crate) fn process_instance(pid: u32) -> Option<String> {
    instance_at(Path::new(&format!("/proc/{pid}")))
}

fn instance_at(proc_dir: &Path) -> Option<String> {
    instance_from(&fs::read(proc_dir.join("stat")).ok()?).map(|instance| instance.to_string())
}

fn instance_from(stat: &[u8]) -> Option<Text<64>> {
    let has_ended = ["Z", "X"].contains(&stat_field(stat, 3)?) && stat_field(stat, 20)? == "1";
    let mut buffer = [0; 64];
    let boot = proc_files::read_once(Path::new("/proc/sys/kernel/random/boot_id"), &mut buffer)?;
    let boot = str::from_utf8(boot).ok().filter(|_| !has_ended)?;
    Some(Text::formatted(format_args!("{}/{}", boot.trim(), stat_field(stat, 22)?)))
}
