//! A process of ours in the command's own group, which sees the signals that we no longer share.

use std::io;

use nix::sys::prctl;
use nix::sys::signal::{self, SigSet, Signal, Signal::*};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpgrp, getppid, setpgid};

pub(super) struct Lookout {
    /// Its process id, and so the group's.
    pub group: Pid,
}

impl Lookout {
    /// Every signal must be blocked.
    pub fn start() -> io::Result<Self> {
        let (parent, parents_group) = (Pid::this(), getpgrp());
        // SAFETY: this process has one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            watch(parent, parents_group).ok();
            crate::handler::os::exit(1)
        };
        let lookout = Self { group: child };
        setpgid(child, child)?;
        Ok(lookout)
    }
}

impl Drop for Lookout {
    /// It may still have a key to pass on. SIGUSR1 is read after those.
    fn drop(&mut self) {
        if signal::kill(self.group, SIGUSR1).and(signal::kill(self.group, SIGCONT)).is_ok()
            && let Ok(WaitStatus::Stopped(..)) = waitpid(self.group, Some(WaitPidFlag::WUNTRACED))
        {
            signal::kill(self.group, SIGKILL).ok();
        }
    }
}

fn watch(parent: Pid, parents_group: Pid) -> nix::Result<()> {
    prctl::set_pdeathsig(SIGHUP)?;
    let signals = SignalFd::new(&[SIGINT, SIGQUIT, SIGHUP, SIGUSR1].into_iter().collect())?;
    // It stops with its group, which tells the parent even where the command itself does not stop.
    [SIGTSTP, SIGTTIN, SIGTTOU].into_iter().collect::<SigSet>().thread_unblock()?;
    while getppid() == parent {
        let Some(info) = signals.read_signal()? else { continue };
        if (info.ssi_signo, info.ssi_pid) == (SIGUSR1 as u32, parent.as_raw() as u32) {
            return Ok(());
        } else if info.ssi_code == libc::SI_KERNEL {
            // The terminal would have signalled the rest of a pipeline too.
            signal::killpg(parents_group, Signal::try_from(info.ssi_signo as i32)?)?;
        }
    }
    // The parent got a SIGKILL, which was meant for the whole run.
    signal::killpg(Pid::this(), SIGKILL)
}
