//! One child process, with its own report directory and a deadline.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::watchdog::Watchdog;
use crate::{Report, TempDir};

/// A child that is yet to start. It runs in a scratch directory, with `LASTGASP_DIR` inside.
pub struct Run {
    /// For what the methods here do not cover.
    pub command: Command,
    scratch: TempDir,
    deadline: Duration,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It exited with this status.
    Exit(i32),
    /// This signal killed it.
    Signal(i32),
}

impl Run {
    /// Standard input is empty; standard output and error are kept.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let scratch = crate::tempdir().expect("a scratch directory");
        let file = |name| File::create(scratch.path().join(name)).expect("an output file");
        let mut command = Command::new(program);
        command.current_dir(scratch.path()).process_group(0);
        command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        command.env("LASTGASP_DIR", scratch.path().join("reports"));
        command.env("TMPDIR", scratch.path()).env("XDG_STATE_HOME", scratch.path().join("state"));
        command.env_remove("RUST_BACKTRACE").env_remove("LD_LIBRARY_PATH");
        Self { command, scratch, deadline: Duration::from_secs(120) }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Replaces the default deadline of two minutes.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// The child's working directory.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Starts the child.
    pub fn start(mut self) -> Running {
        stop_handing_down_ignored_signals();
        let started = Instant::now();
        let child =
            self.command.spawn().unwrap_or_else(|error| panic!("{:?}: {error}", self.command));
        let watchdog = Watchdog::start(child.id() as i32, self.deadline);
        Running { child, watchdog, scratch: self.scratch, started, deadline: self.deadline }
    }

    /// Runs the child to its end.
    pub fn finish(self) -> Outcome {
        self.start().finish()
    }
}

/// Tests that were started by `nohup` or with `&` ignore these signals, and so would their children.
/// An empty handler keeps the tests as deaf, and does not outlive `exec`.
fn stop_handing_down_ignored_signals() {
    extern "C" fn ignore(_: i32) {}
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: zeros are a valid `sigaction`, and the handler does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_IGN {
                libc::signal(signal, ignore as *const () as libc::sighandler_t);
            }
        }
    }
}

/// A child that has started. Its process group is killed at the deadline, or if this is dropped.
pub struct Running {
    /// For its id and pipes.
    pub child: Child,
    watchdog: Watchdog,
    scratch: TempDir,
    started: Instant,
    deadline: Duration,
}

impl Running {
    /// The child's working directory.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Waits until `probe` gives a value. Panics at the deadline.
    pub fn wait_until<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = probe() {
                return value;
            }
            assert!(
                self.started.elapsed() < self.deadline,
                "never saw {what}:\n{}",
                text(self.scratch(), "stderr")
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Waits until standard output holds `expected`.
    pub fn wait_for_output(&self, expected: &str) {
        self.wait_until(expected, || {
            text(self.scratch(), "stdout").contains(expected).then_some(())
        });
    }

    /// Nanoseconds run, nanoseconds waited, and times scheduled, by lastgasp's threads together.
    pub fn account_of_our_threads(&self) -> [f64; 3] {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).expect("threads");
        let dirs = threads.flatten().map(|thread| thread.path());
        let mut sums = [0.0; 3];
        for dir in dirs.filter(|dir| text(dir, "comm").starts_with("lastgasp-")) {
            for (sum, field) in sums.iter_mut().zip(text(&dir, "schedstat").split_whitespace()) {
                *sum += field.parse::<f64>().expect("a number");
            }
        }
        sums
    }

    /// Waits for the end. Panics if the child is ever seen to stop, or meets its deadline.
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let (pid, mut status) = (self.child.id() as i32, 0);
        // SAFETY: `status` outlives the call.
        let reaped = unsafe { libc::waitpid(pid, &mut status, libc::WUNTRACED) };
        let elapsed = self.started.elapsed();
        assert_eq!(reaped, pid, "waitpid: {}", std::io::Error::last_os_error());
        assert!(!libc::WIFSTOPPED(status), "the parent saw the process stop");
        self.watchdog.call_off();
        let (stdout, stderr) = (text(self.scratch(), "stdout"), text(self.scratch(), "stderr"));
        assert!(elapsed < self.deadline, "the process hung:\n{stdout}\n{stderr}");
        let ending = match libc::WIFSIGNALED(status) {
            true => Ending::Signal(libc::WTERMSIG(status)),
            false => Ending::Exit(libc::WEXITSTATUS(status)),
        };
        let dumped_core = libc::WIFSIGNALED(status) && libc::WCOREDUMP(status);
        Outcome { pid, ending, dumped_core, stdout, stderr, elapsed, scratch: self.scratch }
    }
}

/// What a child left.
#[derive(Debug)]
pub struct Outcome {
    /// Its process id.
    pub pid: i32,
    /// How it ended.
    pub ending: Ending,
    /// Whether the kernel wrote a core dump.
    pub dumped_core: bool,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// From its start to its end.
    pub elapsed: Duration,
    /// Its working directory, deleted with this value.
    pub scratch: TempDir,
}

impl Outcome {
    /// The child's `LASTGASP_DIR`.
    pub fn report_dir(&self) -> PathBuf {
        self.scratch.path().join("reports")
    }

    /// The core file of a child that ran [`with_cores`], unless `core_pattern` sends it elsewhere.
    pub fn core(&self) -> Option<PathBuf> {
        file_starting("core", self.scratch.path())
            .or_else(|| crate::hosts::skip("core_pattern leaves no file in the working directory"))
    }

    /// Every report, oldest first.
    pub fn reports(&self) -> Vec<Report> {
        Report::all_in(&self.report_dir())
    }

    /// The one report. Panics if there are none or several.
    #[track_caller]
    pub fn report(&self) -> Report {
        let mut reports = self.reports();
        assert_eq!(
            reports.len(),
            1,
            "expected one report: {:?}\n{}\n{}",
            self.ending,
            self.stdout,
            self.stderr
        );
        reports.remove(0)
    }
}

/// Lets the child dump core.
pub fn with_cores(mut run: Run) -> Run {
    let allow = || {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` outlives both calls.
        unsafe {
            libc::getrlimit(libc::RLIMIT_CORE, &mut limit);
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_CORE, &limit);
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { run.command.pre_exec(allow) };
    run
}

/// A file in `dir` whose name has this start.
pub fn file_starting(start: &str, dir: &Path) -> Option<PathBuf> {
    let mut entries = fs::read_dir(dir).ok()?.flatten();
    entries.find(|it| it.file_name().to_string_lossy().starts_with(start)).map(|it| it.path())
}

fn text(dir: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(dir.join(name)).unwrap_or_default()).into_owned()
}
