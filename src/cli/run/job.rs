//! Runs the command so that signals, the terminal and the exit status pass through us.

use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal, Signal::*};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

use super::lookout::Lookout;

/// How `timeout`, a terminal and CI runners end a run.
const ENDINGS: [Signal; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
const STOPS: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

/// Rust ignores SIGPIPE before `main`, and gives its children the default whatever we inherited.
static WAS_PIPE_IGNORED: AtomicBool = AtomicBool::new(false);
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note() {
        WAS_PIPE_IGNORED.store(is_ignored(SIGPIPE), Relaxed);
    }
    note
};

pub(super) struct Job {
    command: Pid,
    signals: SignalFd,
    /// The leader of the command's process group, if it has one of its own.
    lookout: Option<Lookout>,
}

impl Job {
    /// A signal for our whole group would end the command before we could look at it. So where we
    /// want to look, it runs `apart`, in a group of its own.
    pub fn start(mut command: Command, apart: bool) -> io::Result<Self> {
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: no handler is installed. Were SIGCHLD ignored, the exit status would be lost.
        let on_child = unsafe { signal::signal(SIGCHLD, SigHandler::SigDfl) }?;
        let lookout = apart.then(Lookout::start).transpose()?;
        if let Some(lookout) = &lookout {
            command.process_group(lookout.group.as_raw());
        }
        // SAFETY: this process has one thread, and the closure only restores what we inherited.
        unsafe {
            command.pre_exec(move || {
                signal::signal(SIGCHLD, on_child)?;
                if WAS_PIPE_IGNORED.load(Relaxed) {
                    signal::signal(SIGPIPE, SigHandler::SigIgn)?;
                }
                // A SIGKILL is the one signal that we cannot pass on.
                nix::sys::prctl::set_pdeathsig(SIGKILL)?;
                Ok(mask.thread_set_mask()?)
            })
        };
        let child = command.spawn()?;
        Ok(Self { command: Pid::from_raw(child.id() as i32), signals, lookout })
    }

    /// Calls `before_end` with a signal that ends the run, and the command's own group if it has one.
    pub fn wait(self, mut before_end: impl FnMut(Signal, Pid)) -> io::Result<ExitStatus> {
        loop {
            let Some(info) = self.signals.read_signal()? else { continue };
            let known = Signal::try_from(info.ssi_signo as i32).ok();
            match (known, self.lookout.as_ref().map(|lookout| lookout.group)) {
                (Some(SIGCHLD), _) => {
                    if let Some(status) = self.reap() {
                        self.take_terminal_back();
                        return Ok(status);
                    }
                }
                (Some(signal), Some(group)) if ENDINGS.contains(&signal) => {
                    if !is_ignored(signal) {
                        before_end(signal, group);
                    }
                    // What the lookout tells us of, the group has had already.
                    if info.ssi_pid != group.as_raw() as u32 {
                        signal::killpg(group, signal).ok();
                    }
                }
                (Some(signal), Some(group)) if STOPS.contains(&signal) => {
                    signal::killpg(group, signal).ok();
                    self.stop(signal);
                    signal::killpg(group, SIGCONT).ok();
                }
                (Some(signal @ (SIGCONT | SIGWINCH)), Some(group)) => {
                    signal::killpg(group, signal).ok();
                }
                (Some(signal), None) if STOPS.contains(&signal) => {
                    self.pass_on(&info);
                    self.stop(signal);
                }
                _ => self.pass_on(&info),
            }
        }
    }

    /// The terminal signals a whole group, and the command does not want its own signals back.
    fn pass_on(&self, info: &siginfo) {
        let is_shared = info.ssi_code == libc::SI_KERNEL && !self.is_hangup_of_session(info);
        if !is_shared && info.ssi_pid != self.command.as_raw() as u32 {
            // SAFETY: it takes no pointer. nix has no names for the real-time signals.
            unsafe { libc::kill(self.command.as_raw(), info.ssi_signo as i32) };
        }
    }

    /// The kernel sends it to the session's leader alone.
    fn is_hangup_of_session(&self, info: &siginfo) -> bool {
        info.ssi_signo == SIGHUP as u32 && nix::unistd::getsid(None) == Ok(Pid::this())
    }

    /// Orphans are reaped too, since in a container we may be process 1.
    fn reap(&self) -> Option<ExitStatus> {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) };
            let status = ExitStatus::from_raw(status);
            match status.stopped_signal() {
                _ if pid <= 0 => return None,
                Some(signal) if self.is_lookout(pid) => self.follow_stop(signal),
                None if pid == self.command.as_raw() => return Some(status),
                _ => {}
            }
        }
    }

    fn is_lookout(&self, pid: i32) -> bool {
        self.lookout.as_ref().is_some_and(|lookout| lookout.group.as_raw() == pid)
    }

    /// A group that is apart stops when any of it first uses the terminal, or on Ctrl-Z once it has it.
    fn follow_stop(&self, signal: i32) {
        let signal = STOPS.into_iter().find(|&stop| stop as i32 == signal);
        let (Some(signal), Some(lookout)) = (signal, &self.lookout) else { return };
        if signal != SIGTSTP && move_terminal(getpgrp(), lookout.group) {
            signal::killpg(lookout.group, SIGCONT).ok();
        } else {
            self.take_terminal_back();
            // The rest of a pipeline must stop too, or the shell gives no prompt.
            signal::killpg(getpgrp(), signal).ok();
            self.stop(signal);
        }
    }

    /// Returns once we are continued.
    fn stop(&self, signal: Signal) {
        self.take_terminal_back();
        let only = SigSet::from(signal);
        signal::raise(signal).and(only.thread_unblock()).and(only.thread_block()).ok();
    }

    fn take_terminal_back(&self) {
        if let Some(lookout) = &self.lookout {
            move_terminal(lookout.group, getpgrp());
        }
    }
}

/// Says whether `to` is the foreground group afterwards.
fn move_terminal(from: Pid, to: Pid) -> bool {
    let Ok(terminal) = File::open("/dev/tty") else { return false };
    tcgetpgrp(&terminal)
        .is_ok_and(|group| group == to || (group == from && tcsetpgrp(&terminal, to).is_ok()))
}

/// As under `nohup`, where the command has inherited that too.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and the call only reads the disposition into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends as the command did, but leaves no core dump that could replace the command's.
pub(super) fn end_as(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or_default() as u8);
    };
    nix::sys::prctl::set_dumpable(false).ok();
    // SAFETY: the set is zeroed before use, and no handler is installed.
    unsafe {
        let mut only = std::mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
    }
    // Process 1 cannot be killed this way.
    ExitCode::from(128 + signal as u8)
}
