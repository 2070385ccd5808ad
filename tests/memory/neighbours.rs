//! Several processes under one limit.

use super::pressure::wait_for_notice;
use super::*;

#[test]
fn a_sleeping_process_names_the_neighbour_that_grows() {
    for in_child_cgroups in [false, true] {
        let Some(parent) = lone_cgroup(256) else { return };
        let children = in_child_cgroups.then(|| [parent.child(), parent.child()]);
        let cgroup = |index: usize| children.as_ref().map_or(&parent, |children| &children[index]);
        let sleeper = cgroup(0).confine(glutton("take=100 wait=ready")).start();
        sleeper.wait_for_output("ready");
        let grower = cgroup(1)
            .confine(glutton("take=40 sleep=1100 leak=40").env("LASTGASP_DISABLE", "1"))
            .start();
        wait_for_notice(&sleeper, 1);
        let report = Report::all_in(&sleeper.scratch().join("reports")).remove(0);
        let head = report.summary.split("\n\n").next().unwrap();
        let neighbour = format!("glutton (pid {})", grower.child.id());
        assert!(head.contains("not the cause") && head.contains(&neighbour), "{head}");
        assert!(head.contains("it holds 10") && !head.contains("without bound"), "{head}");
        assert_eq!(report.json["memory"]["holders"][0]["kind"], "neighbour");
        drop((sleeper, grower));
        parent.wait_until_empty();
    }
}

#[test]
fn a_small_neighbour_that_takes_the_last_of_the_memory_is_not_blamed() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let holder = cgroup.confine(glutton("take=180 wait=ready")).start();
    holder.wait_for_output("ready");
    let probe = glutton("sleep=1100 take=20 sleep=1100 take=20 wait").env("LASTGASP_DISABLE", "1");
    let _probe = cgroup.confine(probe).start();
    wait_for_notice(&holder, 1);
    let report = Report::all_in(&holder.scratch().join("reports")).remove(0);
    assert!(!report.summary.contains("not the cause"), "{}", report.summary);
    assert_ne!(report.json["memory"]["holders"][0]["kind"], "neighbour");
}

#[test]
fn each_of_many_equal_workers_that_the_kernel_takes_has_a_report() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let workers: Vec<_> =
        (0..24).map(|_| cgroup.confine(glutton("creep=12 sleep=1500")).start()).collect();
    let outcomes: Vec<_> = workers.into_iter().map(Running::finish).collect();
    let (killed, spared): (Vec<_>, Vec<_>) = outcomes.iter().partition(|it| it.ending == KILLED);
    assert!(!killed.is_empty());
    for outcome in killed {
        let report = pressure_report(outcome);
        assert!(report.message().contains("other processes hold"), "{}", report.summary);
        assert!(!report.message().contains("not the cause"), "{}", report.summary);
    }
    spared.into_iter().for_each(assert_ended_well);
}
