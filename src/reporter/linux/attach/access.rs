//! Whether a process can be attached to and, if not, why and how to allow it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::super::remote::is_lethal;
use super::super::threads::thread_name;
use crate::handler::kernel_files::{FixedPath, stat_field, status_field};
use crate::handler::{os, tracing};

// Linux 6.1, include/linux/sched.h and include/uapi/linux/capability.h.
const PF_KTHREAD: u64 = 0x20_0000;
const CAP_SYS_PTRACE: u64 = 1 << 19;

pub(super) const ENDED: &str = "it ended before it could be read";
const GRANT: &str = "run lastgasp with sudo or, in a container, add the capability \
    (`--cap-add SYS_PTRACE` for Docker, `kubectl debug --profile=general` for a pod)";

/// The directory in `/proc` of a living thread of the process, and the process's memory.
pub(super) fn open(pid: u32) -> Result<(PathBuf, File), String> {
    let dir = find(pid)?;
    let probe = || tracing::interrupt(0) == Err(libc::ESRCH);
    if is_lethal(probe) || !probe() {
        return Err("a seccomp filter on lastgasp forbids ptrace; run it outside the sandbox, or \
            allow the call (`--cap-add SYS_PTRACE` for Docker, `SystemCallFilter=@debug` for systemd)"
            .into());
    }
    let memory = File::open(dir.join("mem")).map_err(|error| refusal(&dir, &error))?;
    if let Some(reason) = other_tracer(&dir) {
        return Err(reason);
    }
    let machine = |program: &Path| {
        let mut header = [0; 20];
        File::open(program).and_then(|mut file| file.read_exact(&mut header)).ok()?;
        Some([header[4], header[18], header[19]])
    };
    match machine(&dir.join("exe")).zip(machine(Path::new("/proc/self/exe"))) {
        Some((theirs, ours)) if theirs != ours => {
            Err("it is a 32-bit program, or one for another CPU than lastgasp's".into())
        }
        _ => Ok((dir, memory)),
    }
}

fn find(pid: u32) -> Result<PathBuf, String> {
    let own = os::process_id();
    if pid == own {
        return Err("that is lastgasp itself".into());
    } else if fs::read_link("/proc/self").ok() != Some(own.to_string().into()) {
        return Err("/proc is not mounted, or belongs to another PID namespace; \
            mount it with `mount -t proc proc /proc`"
            .into());
    }
    let dir = PathBuf::from(format!("/proc/{pid}"));
    let (Ok(status), Ok(stat)) = (fs::read(dir.join("status")), fs::read(dir.join("stat"))) else {
        return Err(match os::signal_thread(pid, pid.into(), 0) {
            Ok(_) | Err(libc::EPERM) => format!("/proc hides it from this user (hidepid); {GRANT}"),
            Err(_) => {
                "there is no such process. It has ended, or its id is from another container".into()
            }
        });
    };
    let field = |name| status_field(&status, name).unwrap_or_default();
    let flags = stat_field(&stat, 9).and_then(|flags| flags.parse::<u64>().ok()).unwrap_or(0);
    if flags & PF_KTHREAD != 0 {
        return Err(format!("it is a kernel thread, whose stack is in /proc/{pid}/stack"));
    } else if field("Tgid") != pid.to_string() {
        let process = field("Tgid");
        return Err(format!("that is a thread of process {process}; attach to {process}"));
    }
    // The main thread may have ended before the others, and taken its memory with it.
    let others = fs::read_dir(dir.join("task")).into_iter().flatten().flatten();
    let others = others.map(|entry| Path::new("/proc").join(entry.file_name()));
    std::iter::once(dir).chain(others).find(|dir| is_alive(dir)).ok_or_else(|| {
        format!("it has ended, and is a zombie until its parent, process {}, waits", field("PPid"))
    })
}

/// Whether the thread with this directory still has its memory.
pub(super) fn is_alive(dir: &Path) -> bool {
    fs::read(dir.join("status")).is_ok_and(|status| status_field(&status, "VmSize").is_some())
}

/// Explains the error with which a thread's memory or registers were refused.
pub(super) fn refusal(dir: &Path, error: &io::Error) -> String {
    let rights = |dir: &Path| Rights::of(&fs::read(dir.join("status")).ok()?);
    let both = rights(Path::new("/proc/self")).zip(rights(dir)).filter(|_| is_alive(dir));
    let Some((ours, theirs)) = both else { return ENDED.into() };
    let parties = Parties {
        ours,
        theirs,
        // The kernel gives an undumpable process's files to root.
        owner: fs::metadata(dir.join("mem")).map_or(0, |file| file.uid()),
        may_look: File::open(dir.join("auxv")).is_ok(),
        yama: FixedPath::new("/proc/sys/kernel/yama/ptrace_scope").number().unwrap_or(0),
    };
    other_tracer(dir).or_else(|| parties.obstacle()).unwrap_or_else(|| {
        format!(
            "ptrace was denied ({error}) by a security module such as SELinux, AppArmor or \
             Landlock, or because the process is outside lastgasp's user namespace; \
             attach as the machine's root, from outside any sandbox"
        )
    })
}

fn other_tracer(dir: &Path) -> Option<String> {
    let status = fs::read(dir.join("status")).ok()?;
    let tracer = status_field(&status, "TracerPid").filter(|&id| id != "0")?;
    let name = thread_name(&Path::new("/proc").join(tracer)).unwrap_or_default();
    Some(format!(
        "it is already traced by process {tracer} ({name}), and can have one tracer only; \
         detach that one first"
    ))
}

#[derive(Clone, Copy)]
struct Rights {
    /// Real, effective and saved.
    users: [u32; 3],
    groups: [u32; 3],
    permitted: u64,
    effective: u64,
}

impl Rights {
    fn of(status: &[u8]) -> Option<Self> {
        let ids = |name| {
            let mut ids = status_field(status, name)?.split('\t').map(|id| id.parse().ok());
            Some([ids.next()??, ids.next()??, ids.next()??])
        };
        let set = |name| u64::from_str_radix(status_field(status, name)?, 16).ok();
        let (permitted, effective) = (set("CapPrm")?, set("CapEff")?);
        Some(Self { users: ids("Uid")?, groups: ids("Gid")?, permitted, effective })
    }
}

#[derive(Clone, Copy)]
struct Parties {
    ours: Rights,
    theirs: Rights,
    owner: u32,
    /// The weaker check of `PTRACE_MODE_READ` passes. Yama has no say in that one.
    may_look: bool,
    yama: u64,
}

impl Parties {
    /// Follows "Ptrace access mode checking" in ptrace(2).
    fn obstacle(self) -> Option<String> {
        let Self { ours, theirs, owner, may_look, yama } = self;
        let stranger = theirs.users.into_iter().find(|&user| user != ours.users[1]);
        let cause = if yama >= 3 {
            return Some(
                "Yama forbids all tracing until the next boot (kernel.yama.ptrace_scope is 3); \
                 start the program with `lastgasp run`, or read its core file with `lastgasp show`"
                    .into(),
            );
        } else if ours.effective & CAP_SYS_PTRACE != 0 {
            return None;
        } else if let Some(user) = stranger {
            format!("it belongs to another user (uid {user})")
        } else if let Some(group) = theirs.groups.into_iter().find(|&it| it != ours.groups[1]) {
            format!("it runs with another group (gid {group})")
        } else if theirs.permitted & !ours.effective != 0 {
            "it has capabilities that lastgasp has not".into()
        } else if owner != theirs.users[1] || (owner == 0 && !may_look) {
            "it is not dumpable, as after a change of user or prctl(PR_SET_DUMPABLE, 0)".into()
        } else if yama > 0 && may_look {
            return Some(format!(
                "Yama restricts tracing (kernel.yama.ptrace_scope is {yama}); {GRANT}, \
                 or set `sysctl kernel.yama.ptrace_scope=0`"
            ));
        } else {
            return None;
        };
        Some(format!("{cause}, and lastgasp lacks CAP_SYS_PTRACE; {GRANT}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The suite `attach` meets the other obstacles for real. Yama is set for a whole machine.
    #[test]
    fn yama_is_blamed_only_when_nothing_else_stands_in_the_way() {
        let user = Rights { users: [7; 3], groups: [7; 3], permitted: 0, effective: 0 };
        let root = Rights { users: [0; 3], groups: [0; 3], permitted: !0, effective: !0 };
        let peers = Parties { ours: user, theirs: user, owner: 7, may_look: true, yama: 1 };
        for (parties, expected) in [
            (peers, Some("ptrace_scope is 1")),
            (Parties { yama: 2, ..peers }, Some("ptrace_scope is 2")),
            (Parties { yama: 3, ours: root, ..peers }, Some("until the next boot")),
            (Parties { theirs: root, may_look: false, ..peers }, Some("another user (uid 0)")),
            (Parties { owner: 0, may_look: false, ..peers }, Some("not dumpable")),
            (Parties { ours: root, ..peers }, None),
            (Parties { may_look: false, ..peers }, None),
        ] {
            let found = parties.obstacle();
            assert_eq!(found.is_some(), expected.is_some(), "{found:?}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()));
        }
    }
}
