//! Tests that change the whole machine. Only `scripts/test-cgroup-v2` runs them, in its guest.

use std::fs;

use super::*;

fn require_guest() {
    assert!(std::env::var_os("LASTGASP_TEST_GUEST").is_some(), "this is not a guest");
}

#[test]
#[ignore = "exhausts the machine"]
fn the_machine_is_a_limit_too() {
    require_guest();
    let Some(cgroup) = lone_cgroup(4096) else { return };
    let report = pressure_report(&finish_in(&cgroup, glutton("grow")));
    assert_eq!(limit_name(&report), "the machine's memory");
    report.frame("grow_without_end");
}

#[test]
#[ignore = "changes the machine's overcommit mode"]
fn strict_overcommit_is_named() {
    require_guest();
    let Some(cgroup) = lone_cgroup(256) else { return };
    for steps in ["ask=600", "exhaust"] {
        fs::write("/proc/sys/vm/overcommit_memory", "2").unwrap();
        let outcome = finish_in(&cgroup, glutton(steps));
        fs::write("/proc/sys/vm/overcommit_memory", "0").unwrap();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (ABORTED, "out_of_memory"), "{steps}");
        assert!(limit_name(&report).contains("overcommit_memory = 2"), "{}", report.summary);
    }
}

#[test]
#[ignore = "turns swap on"]
fn swap_is_headroom() {
    require_guest();
    let Some(cgroup) = lone_cgroup(64) else { return };
    cgroup.limit(64, 96).unwrap();
    build::succeed(Command::new("sh").args(["-c", "mkswap /dev/ram1 && swapon /dev/ram1"]));
    let swapping = finish_in(&cgroup, glutton("take=100"));
    let growing = finish_in(&cgroup, glutton("grow"));
    build::succeed(Command::new("swapoff").arg("/dev/ram1"));

    assert_ended_well(&swapping);
    assert_eq!(swapping.stderr, "");
    let report = pressure_report(&growing);
    report.frame("grow_without_end");
    assert_eq!(report.json["memory"]["limit"]["bytes"], 160 * MIB);
}

/// Named to run last: the strictest scope cannot be undone.
#[test]
#[ignore = "changes the machine's ptrace scope"]
fn yama_at_its_strictest_costs_only_the_other_threads() {
    require_guest();
    let Some(cgroup) = lone_cgroup(256) else { return };
    fs::write("/proc/sys/kernel/yama/ptrace_scope", "3").unwrap();
    let outcome = finish_in(&cgroup, glutton("ask=100000000"));
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (ABORTED, "out_of_memory"));
    assert!(report.missing().contains("ptrace was denied"), "{}", report.summary);
    report.frame("glutton::");
}
