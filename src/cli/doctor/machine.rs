//! Whether this machine lets a report be written. A trial answers that better than any reading of
//! Yama, seccomp and capabilities could, so this process takes a snapshot of itself.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{env, fs, process, thread};

use super::Finding;
use crate::base::Settings;
use crate::cli::{Failure, load};
use crate::report::{Bytes, MemoryLimit, Missing, Report, WrittenBy};
use crate::reporter::memory::Subject;
use crate::setup::config::Config;
use crate::setup::places::places;
use crate::setup::{self, config};

/// Free memory below which a report of a real host may not fit.
const ROOM: u64 = 32 << 20;

pub(super) fn examine() -> Vec<Finding> {
    let mut findings = Vec::new();
    let disabled = config::is_disabled(&variable);
    let config = match (disabled, Config::new().resolve(&variable)) {
        (Ok(false), Ok(config)) => config,
        (Ok(true), _) => {
            return vec![Finding::bad("settings", "LASTGASP_DISABLE is on", &["Unset it."])];
        }
        (Err(error), _) | (_, Err(error)) => {
            return vec![Finding::bad("settings", error.to_string(), &["Correct or unset it."])];
        }
    };

    // Made by root, a directory would be refused to the user who runs the program later.
    let to_remove = absent_directories(&config);
    let dir = setup::report_dir(&config, &variable);
    findings.push(match &dir {
        Ok(dir) => directory(dir, &config.settings),
        Err(error) => Finding::bad(
            "directory",
            error.to_string(),
            &["Set LASTGASP_DIR to a directory that this user owns."],
        ),
    });
    let scratch =
        dir.unwrap_or_else(|_| env::temp_dir()).join(format!(".doctor-{}", process::id()));
    match trial(&scratch) {
        Ok(report) => findings.extend([reporter(&report), ptrace(&report)]),
        Err(cause) => findings.push(Finding::bad(
            "reporter",
            cause,
            &["Allow this user another process (ulimit -u, pids.max), and mount /proc."],
        )),
    }
    fs::remove_dir_all(&scratch).ok();
    to_remove.iter().for_each(|dir| _ = fs::remove_dir(dir));
    findings.extend(memory(&config.settings));
    findings
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name)
}

/// The directories that choosing a place for reports may create, children first.
fn absent_directories(config: &Config) -> Vec<PathBuf> {
    let mut absent = Vec::new();
    for place in places(config.dir.as_deref(), &variable) {
        let mut path = place.path.into_os_string();
        if place.per_user {
            path.push(nix::unistd::geteuid().to_string());
        }
        let ancestors = Path::new(&path).ancestors();
        absent.extend(ancestors.take_while(|dir| !dir.exists()).map(Path::to_owned));
    }
    absent
}

fn directory(dir: &Path, settings: &Settings) -> Finding {
    let space = nix::sys::statvfs::statvfs(dir);
    let free =
        space.map_or(u64::MAX, |it| it.blocks_available().saturating_mul(it.fragment_size()));
    let is_temporary =
        ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|root| dir.parent() == Some(Path::new(root)));
    if free < settings.max_dump_size {
        let state = format!("{} has only {} free", dir.display(), Bytes(free));
        Finding::bad("directory", state, &["Free some space, or set LASTGASP_DIR."])
    } else if is_temporary {
        let state = format!("{}, which a restart may empty", dir.display());
        Finding::note("directory", state, &["Set LASTGASP_DIR to a directory that lasts."])
    } else {
        Finding::good("directory", dir.display().to_string())
    }
}

/// A report of this process, with a second thread that only ptrace can stop.
fn trial(dir: &Path) -> Result<Report, String> {
    let failed = |error: &dyn std::fmt::Display| format!("a trial report failed: {error}");
    let (_keep_waiting, wait) = mpsc::channel::<()>();
    thread::Builder::new().spawn(move || wait.recv()).map_err(|error| failed(&error))?;
    setup::install(Config::new().dir(dir).watch_memory(false), &variable)
        .and_then(|()| setup::snapshot("a trial by lastgasp doctor"))
        .map_err(|error| failed(&error))
        .and_then(|written| match load::as_stored(&written) {
            Ok(report) => Ok(report),
            Err(Failure::Failed(cause)) => Err(failed(&cause)),
            Err(Failure::ClosedPipe) => Err(failed(&"it cannot be read")),
        })
}

fn reporter(trial: &Report) -> Finding {
    match trial.written_by {
        WrittenBy::Exec => Finding::good("reporter", "wrote a trial report"),
        _ => Finding::note(
            "reporter",
            "cannot start afresh, so a large process will take longer to die",
            &["Allow execve, and mount /proc."],
        ),
    }
}

fn ptrace(trial: &Report) -> Finding {
    let Some(reason) = trial.missing.iter().find(|it| matches!(it, Missing::OtherThreads { .. }))
    else {
        return Finding::good("ptrace", "allowed, so every thread will have its stack");
    };
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"));
    let fix: &[&str] = match scope.trim() {
        _ if tracer.is_some_and(|pid| pid.trim() != "0") => {
            &["Run it without the debugger or tracer."]
        }
        _ if status.is_empty() => &["Mount /proc."],
        "2" => &["Run `sysctl kernel.yama.ptrace_scope=1`."],
        "3" => &["Set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and restart the machine."],
        _ => &["Allow ptrace in the seccomp profile. In systemd: SystemCallFilter=@debug"],
    };
    Finding::note("ptrace", format!("reports will lack {reason}"), fix)
}

/// The limit at which the kernel kills, any lower one at which it refuses an allocation, and our own.
fn memory(settings: &Settings) -> Vec<Finding> {
    let subject = Subject::new(Path::new("/proc/self"));
    let describe = |limit: &MemoryLimit| format!("{}, {}", limit.name, Bytes(limit.bytes));
    let is_tight = |limit: &MemoryLimit| limit.bytes.saturating_sub(limit.used.unwrap_or(0)) < ROOM;
    let tight = |limit| {
        let state = format!("{}, leaves little room for the reporter", describe(limit));
        Finding::note("memory", state, &["Raise the limit, or expect reports without names."])
    };
    let killing = subject.nearest_killing_limit();
    let mut findings = vec![match &killing {
        None => Finding::note(
            "memory",
            "no limit can be read, so an OOM kill leaves no report",
            &["Mount /proc."],
        ),
        Some(limit) if !settings.watch_memory => {
            let state =
                format!("{}, is not watched, so an OOM kill leaves no report", describe(limit));
            Finding::note("memory", state, &["Unset LASTGASP_WATCH_MEMORY."])
        }
        Some(limit) if is_tight(limit) => tight(limit),
        Some(limit) => Finding::good("memory", format!("{}, is watched", describe(limit))),
    }];
    let refusing = subject.refusing_limit(0);
    let is_lower = |limit: &&MemoryLimit| killing.as_ref().is_none_or(|it| limit.bytes < it.bytes);
    findings.extend(refusing.as_ref().filter(is_lower).map(|limit| match is_tight(limit) {
        true => tight(limit),
        false => Finding::good("memory", format!("{}, is where allocations fail", describe(limit))),
    }));
    findings.extend(settings.memory_limit.map(|bytes| {
        let state = format!("LASTGASP_MEMORY_LIMIT, {}, is where lastgasp aborts", Bytes(bytes));
        Finding::good("memory", state)
    }));
    findings
}
