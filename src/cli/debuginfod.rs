//! Fetches files by build id from the servers in `DEBUGINFOD_URLS`, as gdb does.
//!
//! `curl` makes the requests, so that the machine's certificates and proxies apply.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::{Context, Result};
use crate::process::hex;
use crate::symbols::{Role, Symbolizer, has_build_id};

/// The defaults of `DEBUGINFOD_TIMEOUT` (as in elfutils 0.188) and `DEBUGINFOD_MAXSIZE`.
const STALL_SECONDS: u64 = 90;
const MAX_BYTES: u64 = 16 << 30;
/// Exit statuses in curl's manual.
const HTTP_ERROR: i32 = 22;
const NO_SUCH_FILE: i32 = 37;
const TOO_LARGE: i32 = 63;

/// The symbolizer of every command: it searches `dirs`, then the servers if any are set.
pub(super) fn symbolizer(dirs: &[PathBuf]) -> Result<Symbolizer> {
    for dir in dirs {
        dir.metadata().about(dir)?;
    }
    let symbolizer = Symbolizer::new(dirs.to_vec());
    let urls = env::var("DEBUGINFOD_URLS").unwrap_or_default();
    // Fedora puts signature policies, such as `ima:enforcing`, among the URLs.
    let urls = urls.split_whitespace().filter(|url| !url.starts_with("ima:"));
    let servers: Vec<_> = urls.map(Server::new).collect();
    if servers.is_empty() {
        return Ok(symbolizer);
    }
    Ok(symbolizer.downloading(Box::new(move |build_id, role| fetch(&servers, build_id, role))))
}

struct Server {
    url: String,
    /// Why it could not be reached. It is then not tried again for each module.
    down: RefCell<Option<String>>,
}

fn fetch(servers: &[Server], build_id: &[u8], role: Role) -> Result<Option<PathBuf>, String> {
    let kind = if role == Role::Debug { "debuginfo" } else { "executable" };
    let dir = cache().ok_or("debuginfod needs a cache: set DEBUGINFOD_CACHE_PATH or HOME")?;
    let dir = dir.join(hex(build_id));
    let cached = dir.join(kind);
    if has_build_id(&cached, build_id) {
        return Ok(Some(cached));
    }
    let unusable = |error| format!("the debuginfod cache {}: {error}", dir.display());
    fs::create_dir_all(&dir).map_err(unusable)?;
    let partial = dir.join(format!(".{kind}.{}", std::process::id()));
    let mut outcome = Ok(None);
    for server in servers {
        let problem = match server.get(&format!("buildid/{}/{kind}", hex(build_id)), &partial) {
            Ok(false) => continue,
            Ok(true) if has_build_id(&partial, build_id) => {
                outcome = fs::rename(&partial, &cached).map(|()| Some(cached)).map_err(unusable);
                break;
            }
            Ok(true) => "it sent a file with another build id".to_owned(),
            Err(problem) => problem,
        };
        outcome = Err(format!("the debuginfod server {} failed: {problem}", server.name()));
    }
    fs::remove_file(&partial).ok();
    fs::remove_dir(&dir).ok();
    outcome
}

impl Server {
    fn new(url: &str) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), down: RefCell::default() }
    }

    /// Without any password, since this goes into reports.
    fn name(&self) -> &str {
        self.url.rsplit_once('@').map_or(&self.url, |(_, host)| host)
    }

    /// False if the server does not have it.
    fn get(&self, resource: &str, output: &Path) -> Result<bool, String> {
        if let Some(problem) = self.down.borrow().clone() {
            return Err(problem);
        }
        let stall = setting("DEBUGINFOD_TIMEOUT", STALL_SECONDS);
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--location", "--globoff"]);
        curl.args(["--proto", "=http,https,file", "--proto-redir", "=http,https"]);
        curl.args(["--connect-timeout", &stall, "--speed-time", &stall, "--speed-limit", "1000"]);
        curl.args(["--max-filesize", &setting("DEBUGINFOD_MAXSIZE", MAX_BYTES)]);
        curl.args(["--write-out", "%{http_code}", "--url", &format!("{}/{resource}", self.url)]);
        let problem = match curl.arg("--output").arg(output).stdin(Stdio::null()).output() {
            Err(error) => format!("`curl` could not be run: {error}"),
            Ok(done) => {
                let said = String::from_utf8_lossy(&done.stderr).trim().to_owned();
                match done.status.code() {
                    Some(0) => return Ok(true),
                    Some(NO_SUCH_FILE) => return Ok(false),
                    Some(HTTP_ERROR) if done.stdout == b"404" => return Ok(false),
                    Some(HTTP_ERROR | TOO_LARGE) => return Err(said),
                    _ => said,
                }
            }
        };
        Err(self.down.borrow_mut().insert(problem).clone())
    }
}

fn setting(name: &str, default: u64) -> String {
    let value = env::var(name).ok().and_then(|text| text.trim().parse().ok());
    value.filter(|&number| number > 0).unwrap_or(default).to_string()
}

/// The directory that elfutils uses, so that gdb and we share what either has fetched.
fn cache() -> Option<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches()?.join("debuginfod_client")))
}
