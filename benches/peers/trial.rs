//! One crash, timed from outside, and followed to a symbolized stack.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use harness::{Ending, Outcome, Run, Running, build};

use crate::setup::{self, Handler};

#[derive(Clone, Copy)]
pub enum Subject {
    /// With these numbers of threads, modules and resident MiB.
    Program([usize; 3]),
    Beam,
}

/// Times are in milliseconds from the fault, and sizes in KiB.
pub struct Trial {
    /// Until the handler let the process die. The kernel has yet to free its memory.
    pub death: f64,
    /// Until the parent saw it end.
    pub exit: f64,
    /// Until function, file and line were known.
    pub stack: f64,
    /// The same, had the symbol files been made when the program was built.
    pub stack_if_prepared: f64,
    /// Of the process, or of a child that it waited for.
    pub peak: f64,
}

/// Returns once the subject is waiting to crash, which it does when its standard input closes.
pub fn start(handler: Handler, mut run: Run) -> (Running, DeathWatch) {
    limit_core(&mut run, if handler == Handler::Core { libc::RLIM_INFINITY } else { 0 });
    run.command.stdin(Stdio::piped());
    let mutex = DeathWatch::new(&run.scratch().join("mutex"));
    // A child's peak memory starts at what it is forked with.
    // SAFETY: it only gives free memory back.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    let running = run.start();
    running.wait_for_output("ready");
    (running, mutex)
}

pub fn crash(handler: Handler, subject: Subject) -> Trial {
    let (run, culprit) = match subject {
        Subject::Program(sizes) => (handler.run_program(sizes), handler.program()),
        Subject::Beam => (handler.run_beam("die"), handler.nif()),
    };
    follow(handler, run, &culprit)
}

/// `culprit` is the file that holds the fault.
pub fn follow(handler: Handler, run: Run, culprit: &Path) -> Trial {
    let (mut running, mutex) = start(handler, run);
    let pid = running.child.id();
    let executable = fs::read_link(format!("/proc/{pid}/exe")).expect("a live process");

    drop(running.child.stdin.take());
    mutex.wait();
    let death = SystemTime::now();
    let peak = wait_for_exit(pid);
    let exit = SystemTime::now();
    let outcome = running.finish();
    assert_eq!(
        outcome.ending,
        Ending::Signal(libc::SIGSEGV),
        "{}: {}",
        handler.name(),
        outcome.stderr
    );

    let fault = SystemTime::UNIX_EPOCH + Duration::from_nanos(figure(&outcome, "fault"));
    let [death, exit] =
        [death, exit].map(|time| milliseconds(time.duration_since(fault).expect("a steady clock")));
    let (preparing, reading) = symbolize(handler, &outcome, &executable, culprit);
    Trial {
        death,
        exit,
        stack: exit + preparing + reading,
        stack_if_prepared: exit + reading,
        peak,
    }
}

/// The milliseconds spent on symbol files, and on the dump. Panics unless the stack names the fault.
fn symbolize(handler: Handler, outcome: &Outcome, executable: &Path, culprit: &Path) -> (f64, f64) {
    let dir = outcome.scratch.path();
    let (preparing, (reading, stack)) = match handler {
        Handler::None => return (0.0, 0.0),
        Handler::Lastgasp => {
            let report = outcome.stderr.lines().find_map(|line| line.strip_prefix("  Report  "));
            let summary = Path::new(report.expect("a report")).join("summary.txt");
            (0.0, (0.0, fs::read_to_string(summary).expect("a summary")))
        }
        Handler::Datadog => {
            (0.0, (0.0, fs::read_to_string(dir.join("crash.json")).expect("a report")))
        }
        Handler::Minidumper => {
            let mut dump_syms = Command::new(setup::tool("dump_syms"));
            let mut walk = Command::new(setup::tool("minidump-stackwalk"));
            dump_syms.args(["--inlines", "--store", "symbols"]).arg(culprit).current_dir(dir);
            walk.args(["--symbols-path", "symbols", "crash.dmp"]).current_dir(dir);
            (timed(&mut dump_syms).0, timed(&mut walk))
        }
        Handler::Core => {
            let mut gdb = Command::new("gdb");
            gdb.args(["-nx", "-batch", "-ex", "bt"]).arg(executable).arg(core_file(dir));
            (0.0, timed(gdb.env_remove("DEBUGINFOD_URLS")))
        }
    };
    assert!(
        stack.contains("store_cell") && stack.contains("fault.rs"),
        "{}:\n{stack}",
        handler.name()
    );
    (preparing, reading)
}

fn core_file(dir: &Path) -> PathBuf {
    let mut files = fs::read_dir(dir).expect("a directory").flatten();
    let core = files.find(|file| file.file_name().to_string_lossy().starts_with("core"));
    core.expect("no core file: /proc/sys/kernel/core_pattern must be `core`").path()
}

pub fn timed(command: &mut Command) -> (f64, String) {
    let start = Instant::now();
    let output = build::succeed(command);
    (milliseconds(start.elapsed()), output)
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The number that a subject printed after `name`.
pub fn figure<T: std::str::FromStr>(outcome: &Outcome, name: &str) -> T {
    let value = outcome
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("no {name} in:\n{}\n{}", outcome.stdout, outcome.stderr))
}

fn limit_core(run: &mut Run, size: libc::rlim_t) {
    let limit = libc::rlimit { rlim_cur: size, rlim_max: size };
    // SAFETY: `setrlimit` may be called between `fork` and `exec`.
    unsafe {
        run.command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_CORE, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
}

/// Returns the peak resident KiB, and leaves the process to be reaped.
pub fn wait_for_exit(pid: u32) -> f64 {
    // SAFETY: both structures are plain data and outlive the call. glibc's wrapper has no fifth argument.
    unsafe {
        let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
        let flags = libc::WEXITED | libc::WNOWAIT;
        assert_eq!(
            libc::syscall(libc::SYS_waitid, libc::P_PID, pid, &raw mut info, flags, &raw mut usage),
            0
        );
        usage.ru_maxrss as f64
    }
}

/// A robust mutex in a file. The subject holds it until it dies.
pub struct DeathWatch(*mut libc::pthread_mutex_t);

impl DeathWatch {
    const SIZE: usize = size_of::<libc::pthread_mutex_t>();

    fn new(path: &Path) -> Self {
        let file = File::create_new(path).expect("a file");
        file.set_len(Self::SIZE as u64).expect("room for a mutex");
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is new and large enough, and the attributes are set up before their use.
        unsafe {
            let mutex = libc::mmap(
                std::ptr::null_mut(),
                Self::SIZE,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            assert_ne!(mutex, libc::MAP_FAILED);
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            assert_eq!(libc::pthread_mutex_init(mutex.cast(), &attributes), 0);
            Self(mutex.cast())
        }
    }

    fn wait(self) {
        // SAFETY: `new` made the mutex, and nothing uses it after this.
        unsafe {
            assert_eq!(libc::pthread_mutex_lock(self.0), libc::EOWNERDEAD);
            libc::pthread_mutex_unlock(self.0);
            libc::munmap(self.0.cast(), Self::SIZE);
        }
    }
}
