//! Where the files of a module may be. Nothing found here is trusted until its id is checked.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::object_file;
use crate::process::hex;

/// Where distributions install debug files.
pub(super) const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
/// Where a dSYM bundle keeps its debug file.
pub(super) const INSIDE_DSYM: &str = "Contents/Resources/DWARF";
/// Limits on the walk below the search directories, which also end a loop of links.
const MAX_DEPTH: usize = 12;
const MAX_ENTRIES: usize = 200_000;
/// Only the command is given directories to search, so a library needs no code for them.
const HAS_DIRS: bool = cfg!(any(feature = "cli", test));

/// The two files that a module can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Code and unwind tables.
    Binary,
    Debug,
}

/// Fetches the file with a build id. `Ok(None)` means that no server has it.
pub(crate) type Download = Box<dyn Fn(&[u8], Role) -> Result<Option<PathBuf>, String>>;

#[derive(Default)]
pub(super) struct Search {
    pub dirs: Vec<PathBuf>,
    /// The root of a container, below which each place is tried too.
    pub root: Option<PathBuf>,
    pub download: OnceCell<Download>,
    pub files: OnceCell<Vec<PathBuf>>,
    pub build_ids: OnceCell<Vec<(Vec<u8>, PathBuf)>>,
}

impl Search {
    /// The places that a build id names in `.build-id` trees.
    pub fn in_trees(&self, build_id: &[u8], role: Role) -> Vec<PathBuf> {
        let Some((first, rest)) = build_id.split_first() else { return Vec::new() };
        let suffix = if role == Role::Debug { ".debug" } else { "" };
        let name = format!(".build-id/{first:02x}/{}{suffix}", hex(rest));
        let roots = self.dirs.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_DEBUG_DIR)]);
        roots.map(|root| root.join(&name)).collect()
    }

    /// The files below the search directories that have the file name of `path`.
    pub fn named_like(&self, path: &Path) -> Vec<PathBuf> {
        self.files().iter().filter(|file| file.file_name() == path.file_name()).cloned().collect()
    }

    /// The files below the search directories that have this build id, whatever their names.
    pub fn with_build_id(&self, build_id: &[u8]) -> Vec<PathBuf> {
        if !HAS_DIRS {
            return Vec::new();
        }
        let known = self.build_ids.get_or_init(|| {
            let ids = |file: &PathBuf| {
                let ids = object_file::identities(file).into_iter();
                ids.map(|(_, id)| (id, file.clone())).collect::<Vec<_>>()
            };
            self.files().iter().flat_map(ids).collect()
        });
        let found = known.iter().filter(|(id, _)| is_same_build(build_id, id));
        found.map(|(_, file)| file.clone()).collect()
    }

    fn files(&self) -> &[PathBuf] {
        if !HAS_DIRS {
            return &[];
        }
        self.files.get_or_init(|| {
            let mut queue: VecDeque<_> = self.dirs.iter().map(|dir| (dir.clone(), 0)).collect();
            let (mut files, mut allowance) = (Vec::new(), MAX_ENTRIES);
            while let Some((path, depth)) = queue.pop_front() {
                if path.is_file() {
                    files.push(path);
                } else if depth < MAX_DEPTH {
                    for child in children(&path).take(allowance) {
                        allowance -= 1;
                        queue.push_back((child, depth + 1));
                    }
                }
            }
            files
        })
    }
}

pub(super) fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Old minidumps keep only the first 16 bytes of a build id.
pub(super) fn is_same_build(loaded: &[u8], file: &[u8]) -> bool {
    !loaded.is_empty() && (loaded == file || loaded.len() == 16 && file.starts_with(loaded))
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    [path.as_os_str(), OsStr::new(suffix)].join(OsStr::new("")).into()
}
