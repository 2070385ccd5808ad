//! Finds the real hosts and tools. One that is absent skips its test aloud, and fails it in CI.

use std::env;
use std::io::Write;
use std::path::PathBuf;

/// Where the set-up script puts what the system's packages lack: one prefix each, such as `otp29`.
pub fn prefixes() -> PathBuf {
    let home =
        || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cache/lastgasp-hosts");
    env::var_os("LASTGASP_TEST_HOSTS").map_or_else(home, PathBuf::from)
}

/// A program in one of the [`prefixes`].
pub fn installed(prefix: &str, program: &str) -> Option<PathBuf> {
    let path = prefixes().join(prefix).join("bin").join(program);
    path.exists()
        .then_some(path)
        .or_else(|| skip(&format!("{program} from {prefix} is not installed")))
}

/// A program on `PATH`, or else in the prefix `tools`.
pub fn tool(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(program)).find(|path| path.is_file());
    found.or_else(|| installed("tools", program))
}

/// A shared library of the system's, by its file name.
pub fn library(name: &str) -> Option<PathBuf> {
    let dirs = [&format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64", "/usr/lib"];
    let found = dirs.iter().map(|dir| PathBuf::from(dir).join(name)).find(|path| path.exists());
    found.or_else(|| skip(&format!("{name} is not installed")))
}

/// Says that the current test cannot run here, and returns `None`. In CI it panics.
pub fn skip<T>(reason: &str) -> Option<T> {
    assert!(env::var_os("CI").is_none(), "{reason}, and CI may skip nothing");
    let thread = std::thread::current();
    // Straight to the descriptor, since the test runner hides what `eprintln!` prints.
    writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test")).ok();
    None
}

/// Whether this process can make namespaces and mounts. If not, it says so, and in CI panics.
pub fn is_root() -> bool {
    // SAFETY: it has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    is_root || skip::<()>("part of it needs root").is_some()
}

/// Whether the programs under test were linked with musl, by `scripts/test-musl`.
pub fn is_musl() -> bool {
    env::var_os("LASTGASP_TEST_MUSL").is_some()
}
