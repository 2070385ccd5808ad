//! We share nothing with a healthy host: no descriptor, and no system call that it may forbid.

use std::collections::BTreeSet;
use std::process::Command;

use harness::Ending::{Exit, Signal};
use harness::victim::host;
use harness::{Cgroup, build, hosts};

use super::{assert_unnoticed, ends_as_without_us};

#[test]
fn the_host_sees_no_descriptor_of_ours() {
    let steps = "load init start_descriptors snapshot sleep=300 kill_self=12 sleep=700 finish_work list_descriptors";
    let inherited = host("list_descriptors").finish().stdout;
    // Under a filter the watcher leaves the host's table in another way.
    for before in ["", "deny=getppid", "deny=unshare"] {
        let run = host(&format!("{before} {steps}")).env("LASTGASP_SNAPSHOT_SIGNAL", "usr2");
        let outcome = run.finish();
        assert_unnoticed(&outcome);
        assert!(outcome.stdout.ends_with(&format!("ended\n{inherited}")), "{}", outcome.stdout);
        assert!(outcome.stderr.contains("Snapshot"), "{}", outcome.stderr);
    }
}

#[test]
fn a_pipe_that_the_host_closes_is_closed() {
    for before in ["", "deny=getppid"] {
        let outcome = ends_as_without_us(&format!("{before} old_thread load init close_orders"));
        assert_eq!(outcome.stdout, "the reader saw the end\n");
    }
}

fn documented_calls() -> BTreeSet<&'static str> {
    let page = include_str!("../../docs/dependability.md");
    let list = page.split_once("- `init` and our threads:").unwrap().1.split_once(".\n").unwrap().0;
    list.split('`').skip(1).step_by(2).collect()
}

#[test]
fn init_and_our_threads_make_only_the_documented_calls() {
    // What the host's own steps add.
    let calls = documented_calls().into_iter().chain(["exit_group", "clock_nanosleep", "pause"]);
    let macros = build::succeed(Command::new("cc").args([
        "-dM",
        "-E",
        "-include",
        "sys/syscall.h",
        "-xc",
        "/dev/null",
    ]));
    let number =
        |call| macros.lines().find_map(|it| it.strip_prefix(&format!("#define __NR_{call} ")));
    let numbers = calls.filter_map(number).collect::<Vec<_>>().join(",");
    let steps = format!(
        "idle_threads=1 busy_thread load allow_only={numbers} init fill_memory=150 sleep=1500"
    );
    let Some(cgroup) = Cgroup::new(256).filter(|_| cfg!(target_arch = "x86_64")) else { return };
    let outcome = cgroup.confine(host(&steps)).finish();
    assert_eq!((outcome.ending, outcome.stderr.as_str()), (Exit(0), ""));
}

#[test]
fn a_hardened_service_may_make_them_all() {
    let Some(systemd) = hosts::tool("systemd-analyze") else { return };
    fn expand(systemd: &std::path::Path, group: &str) -> BTreeSet<String> {
        let listed = build::succeed(Command::new(systemd).args(["syscall-filter", group]));
        let names = listed.lines().skip(1).map(str::trim).filter(|line| !line.starts_with('#'));
        let calls = |name: &str| {
            if name.starts_with('@') { expand(systemd, name) } else { [name.into()].into() }
        };
        names.flat_map(calls).collect()
    }
    let [allowed, privileged, resources] =
        ["@system-service", "@privileged", "@resources"].map(|group| expand(&systemd, group));
    for call in documented_calls() {
        assert!(
            allowed.contains(call) && !privileged.contains(call) && !resources.contains(call),
            "{call}"
        );
    }
}

#[test]
fn a_later_filter_kills_nobody_through_us() {
    for call in ["openat", "pread64", "futex", "clone", "prctl", "getpid", "sigaltstack", "mmap"] {
        for (end, ending) in [("exit", Exit(0)), ("null_write", Signal(libc::SIGSEGV))] {
            let steps = format!("load init kill_all_for={call} sleep=250 ignore=x {end}");
            assert_eq!(host(&steps).finish().ending, ending, "{steps}");
        }
    }
    let outcome = host("load init kill_all_for=openat snapshot say=alive").finish();
    assert!(outcome.stdout.ends_with("alive\n"), "{outcome:?}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn nor_does_one_that_no_stand_in_sees() {
    assert_eq!(host("load init kill_all_unseen_for=openat sleep=1500").finish().ending, Exit(0));
}

#[test]
fn a_host_can_still_do_what_needs_a_single_thread() {
    if hosts::is_root() {
        for step in ["unshare_all=say", "keep_capabilities"] {
            assert_eq!(ends_as_without_us(&format!("load init {step}")).ending, Exit(0));
        }
    }
}

#[test]
fn the_last_thread_to_end_flushes_the_hosts_output() {
    let outcome = ends_as_without_us("load init buffer_output after_main_thread=say=last");
    assert_eq!(outcome.stdout, "last\n");
}

#[test]
fn a_child_of_vfork_that_crashes_during_a_snapshot_leaves_its_parent_alone() {
    let steps = "make_reports load init deny=ptrace during_report=in_vfork_child=null_write snapshot sleep=1000 snapshot";
    let outcome = host(steps).finish();
    let kinds: Vec<_> = outcome.reports().iter().map(|report| report.kind().to_owned()).collect();
    assert_eq!(outcome.ending, Exit(0));
    assert_eq!(kinds, ["snapshot", "segfault", "snapshot"], "{outcome:?}");
}
