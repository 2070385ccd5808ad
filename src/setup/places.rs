//! Where reports go.

use std::path::{Path, PathBuf};

use super::config::Lookup;
use super::parse;

/// A directory for reports.
#[derive(Debug, PartialEq)]
pub(crate) struct Place {
    pub path: PathBuf,
    /// The user's id is still to be added to the name.
    pub per_user: bool,
}

/// The directory that was asked for, if any, and then the defaults and last resorts, best first.
pub(crate) fn places(chosen: Option<&Path>, lookup: Lookup<'_>) -> Vec<Place> {
    let variable = |name| lookup(name).and_then(parse::path).filter(|path| path.is_absolute());
    let home = variable("HOME");
    let chosen = chosen.map(|path| {
        let in_home =
            path.strip_prefix("~").ok().zip(home.as_ref()).map(|(rest, home)| home.join(rest));
        let path = in_home.unwrap_or_else(|| path.to_owned());
        // Absolute, since hosts change directory; and with no trailing slash, which would follow a symlink.
        std::path::absolute(&path).unwrap_or(path).components().collect()
    });
    let state = variable("XDG_STATE_HOME").or_else(|| Some(home?.join(".local/state")));
    let own = chosen.into_iter().chain(state.map(|state| state.join("lastgasp")));
    let temporary =
        variable("TMPDIR").into_iter().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    let shared = temporary.map(|dir| Place { path: dir.join("lastgasp-"), per_user: true });
    own.map(|path| Place { path, per_user: false }).chain(shared).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_tilde_is_the_home_and_a_relative_state_home_is_ignored() {
        let lookup = |name: &str| match name {
            "HOME" => Some("/home/a".into()),
            "XDG_STATE_HOME" => Some("state".into()),
            _ => None,
        };
        let found = places(Some(Path::new("~/my crashes/")), &lookup);
        let paths: Vec<_> = found.iter().map(|place| place.path.to_str().unwrap()).collect();
        assert_eq!(
            paths[..3],
            ["/home/a/my crashes", "/home/a/.local/state/lastgasp", "/tmp/lastgasp-"]
        );
    }
}
