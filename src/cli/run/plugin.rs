//! A file of the plugin, for the loader to preload.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use nix::sys::statvfs::{FsFlags, statvfs};

use crate::cli::{Failure, Result};
use crate::handler::os;

const NAME: &str = "liblastgasp_plugin.so";

/// Empty in a debug build: see `build/plugin.rs`.
const CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/liblastgasp_plugin.so"));

/// The file outlives the run, since a daemon that the command started still names it to its children.
pub(super) fn path() -> Result<PathBuf> {
    let beside;
    let library = match CARRIED {
        [] => {
            let path = env::current_exe().unwrap_or_default().with_file_name(NAME);
            beside = fs::read(&path).map_err(|cause| {
                let path = path.display();
                Failure::new(format_args!(
                    "this build does not carry the plugin, as a release build does; {path}: {cause}"
                ))
            })?;
            &beside
        }
        carried => carried,
    };
    let mut refusals = Vec::new();
    let others = ["/var/tmp", "/dev/shm"].map(PathBuf::from);
    for place in [env::temp_dir()].into_iter().chain(others).chain(env::home_dir()) {
        match unpack(library, &place) {
            Ok(path) => return Ok(path),
            Err(cause) => refusals.push(format!("{}: {cause}", place.display())),
        }
    }
    let refusals = refusals.join("; ");
    Err(Failure::new(format_args!("no place for the plugin, so set TMPDIR ({refusals})")))
}

fn unpack(library: &[u8], place: &Path) -> io::Result<PathBuf> {
    let place = std::path::absolute(place)?;
    if place.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot name a path with a space, `:` or `$`"));
    }
    if statvfs(&place)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let dir =
        place.join(format!(".lastgasp-plugin-{}-{:08x}", os::user_id(), crc32fast::hash(library)));
    // Readable by all, whatever the umask: a descendant may change its user.
    let shared = Permissions::from_mode(0o755);
    match DirBuilder::new().mode(0o700).create(&dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let found = fs::symlink_metadata(&dir)?;
    if !found.is_dir() || found.uid() != os::user_id() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("{} is not ours alone", dir.display())));
    }
    fs::set_permissions(&dir, shared.clone())?;
    let path = dir.join(NAME);
    if !fs::read(&path).is_ok_and(|bytes| bytes == library) {
        let partial = dir.join(process::id().to_string());
        let written = File::create(&partial)
            .and_then(|mut file| file.write_all(library).and(file.set_permissions(shared)))
            .and_then(|()| fs::rename(&partial, &path));
        fs::remove_file(partial).ok();
        written?;
    }
    Ok(path)
}
