//! The real `lean`, `lake` and language server, with the plugin.

mod advice;
mod clang;
mod deaths;
mod frames;
mod heads;
mod lake;
mod package;
mod phases;
mod server;
mod survivals;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use harness::{Report, Run, Running, build, hosts};
use serde_json::Value;

const PLUGIN: &str = "liblastgasp_plugin.so";
/// Enough for any test that does not mean to overflow, and quick to fill for one that does.
const SMALL_STACKS_KIB: &str = "8192";

/// `lean Test.lean`, where that file holds `source`, without the plugin.
fn bare_lean(source: &str) -> Option<Run> {
    let run = Run::new(hosts::installed("lean", "lean")?);
    fs::write(run.scratch().join("Test.lean"), source).unwrap();
    Some(run.env("LEAN_STACK_SIZE_KB", SMALL_STACKS_KIB).arg("Test.lean"))
}

fn lean(source: &str) -> Option<Run> {
    bare_lean(source).map(with_plugin)
}

fn with_plugin(run: Run) -> Run {
    run.arg(format!("--plugin={}", build::fixture(PLUGIN).display()))
}

/// Declares `ffi : Nat → Nat` as one of the functions of tests/support/fixtures/lean/ffi.c, ahead of `source`
/// and on its first line. That library links lastgasp, which alone starts nothing.
fn bare_lean_with_ffi(function: &str, source: &str) -> Option<Run> {
    let declaration = format!("@[extern \"{function}\", export {function}] opaque ffi : Nat → Nat");
    let (imports, rest) = source
        .split_once('\n')
        .filter(|(first, _)| first.starts_with("import"))
        .unwrap_or(("", source));
    let run = bare_lean(&format!("{imports} {declaration}\n{rest}"))?;
    let library = run.scratch().join("libffi_test.so");
    let (headers, plugin) = (build::root().join("plugin/include"), build::fixture(PLUGIN));
    let flags = ["-shared", "-fPIC", "-I", headers.to_str()?, plugin.to_str()?];
    build::compile("tests/support/fixtures/lean/ffi.c", &library, &flags);
    Some(run.arg(format!("--load-dynlib={}", library.display())))
}

fn lean_with_ffi(function: &str, source: &str) -> Option<Run> {
    bare_lean_with_ffi(function, source).map(with_plugin)
}

/// Makes allocations fail once the process has mapped this much writable memory, not counting the
/// stack of Lean's libuv thread, which is 1 GiB whatever the settings.
fn with_data_limit(mut run: Run, mib: u64) -> Run {
    let mib = mib + 1024;
    let limit = libc::rlimit { rlim_cur: mib << 20, rlim_max: mib << 20 };
    let apply = move || {
        // SAFETY: `limit` outlives the call.
        match unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call.
    unsafe { run.command.pre_exec(apply) };
    run
}

/// The Lean frames that the summary shows and that are the user's, innermost first.
fn own_calls(report: &Report) -> Vec<&str> {
    let shown = report.frames().iter().filter(|frame| frame["machinery"] != true);
    let own = shown.filter(|frame| frame["language"] == "lean" && frame["own_code"] == true);
    own.map(|frame| frame["function"].as_str().unwrap()).collect()
}

/// How many calls of `function` the crashed thread's frames stand for.
fn call_count(report: &Report, function: &str) -> u64 {
    let calls = report
        .frames()
        .iter()
        .filter(|frame| frame["function"] == function && frame["machinery"] != true);
    calls.map(|frame| frame["repeat"].as_u64().unwrap()).sum()
}

/// A fact about a thread or a host.
#[track_caller]
fn fact<'a>(owner: &'a Value, name: &str) -> &'a str {
    let facts = owner["facts"].as_array().into_iter().flatten();
    let found = facts.into_iter().find(|fact| fact["name"] == name);
    found
        .and_then(|fact| fact["value"].as_str())
        .unwrap_or_else(|| panic!("no {name} in {}", owner["facts"]))
}

/// The process id that a Lean file wrote to `path`.
fn written_pid(running: &Running, path: &Path) -> String {
    let read = || fs::read_to_string(path).ok().filter(|pid| !pid.is_empty());
    running.wait_until("the pid file", read)
}

/// Asks for one more snapshot, as the guide says to.
fn snapshot(running: &Running, pid: &str) -> Report {
    let reports = || Report::all_in(&running.scratch().join("reports"));
    let before = reports().len();
    build::succeed(Command::new("sh").args(["-c", "kill -USR1 $0", pid]));
    running.wait_until("a snapshot", || reports().into_iter().nth(before))
}
