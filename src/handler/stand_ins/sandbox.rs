//! Calls with which a host confines itself. Our threads end first, since they would make the call fail,
//! be killed by its filter, or keep rights that the host gives up.

use libc::{sock_filter, sock_fprog};

use crate::handler::{child, own_threads, owner, seccomp};

pub(super) fn before(number: libc::c_long, arguments: &[usize]) {
    /// Each needs a process with one thread.
    const SINGLE_THREADED: i32 =
        libc::CLONE_NEWUSER | libc::CLONE_THREAD | libc::CLONE_SIGHAND | libc::CLONE_VM;
    let &[first, second, third, ..] = arguments else { return };
    let is_prctl = |option| number == libc::SYS_prctl && first as i32 == option;
    // The modes of `seccomp` are one below those of `prctl`.
    let mode = match number {
        libc::SYS_seccomp => (first as u32).wrapping_add(1),
        _ if is_prctl(libc::PR_SET_SECCOMP) => second as u32,
        _ => 0,
    };
    // Libraries ask what the kernel supports with calls that cannot succeed.
    let is_strict = mode == libc::SECCOMP_MODE_STRICT
        && third == 0
        && (number == libc::SYS_prctl || second as u32 == 0);
    let is_filter = mode == libc::SECCOMP_MODE_FILTER && third != 0;
    let is_in_the_way = match number {
        libc::SYS_unshare => first as i32 & SINGLE_THREADED != 0,
        libc::SYS_setns => {
            second as i32 & !(libc::CLONE_NEWNET | libc::CLONE_NEWUTS) != 0 || second as i32 == 0
        }
        // These change one thread's rights. The C library aborts if a later `setgid` works on one thread
        // and not on another.
        libc::SYS_capset | libc::SYS_landlock_restrict_self | libc::SYS_setgroups => true,
        libc::SYS_setuid | libc::SYS_setreuid | libc::SYS_setresuid => true,
        libc::SYS_setgid | libc::SYS_setregid | libc::SYS_setresgid => true,
        _ if is_prctl(libc::PR_SET_KEEPCAPS) => second != 0,
        _ => {
            is_strict
                || is_filter
                || is_prctl(libc::PR_CAPBSET_DROP)
                || is_prctl(libc::PR_SET_SECUREBITS)
        }
    };
    if is_prctl(libc::PR_SET_PTRACER) && owner::is_this_process() {
        child::remember_hosts_tracer(second);
    }
    if !is_in_the_way || !owner::is_this_process() {
        return;
    }
    own_threads::stop();
    if is_strict {
        const KILL: sock_filter = sock_filter { code: 6, jt: 0, jf: 0, k: 0 };
        seccomp::remember(&[KILL]);
    } else if is_filter {
        // SAFETY: the host passes a program, which lasts until the kernel has copied it.
        unsafe {
            let sock_fprog { len, filter } = (third as *const sock_fprog).read_unaligned();
            if !filter.is_null() && filter.is_aligned() && i32::from(len) <= libc::BPF_MAXINSNS {
                seccomp::remember(core::slice::from_raw_parts(filter, len.into()));
            }
        }
    }
}
