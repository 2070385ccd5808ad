//! Reports ahead of the kernel's killer. `scripts/test-cgroup-v2` runs these on version 2 as well.

use std::fs::{self, File};

use super::*;

/// The ids of the reports that a running process has written.
pub(super) fn standing(running: &Running) -> Vec<String> {
    let entries = fs::read_dir(running.scratch().join("reports")).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

/// Waits until the reporter has said where its report is, for the `count`th time.
pub(super) fn wait_for_notice(running: &Running, count: usize) {
    let stderr = || fs::read_to_string(running.scratch().join("stderr")).unwrap();
    running.wait_until("a notice", || (notices(&stderr()) >= count).then_some(()));
}

pub(super) fn notices(stderr: &str) -> usize {
    stderr.matches("/reports/").count()
}

#[test]
fn the_growing_thread_is_named_with_the_limit_and_the_growth() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let report = pressure_report(&finish_in(&cgroup, glutton("threads=3 grow")));
    assert_eq!(report.crashed()["name"], "eater");
    assert!(report.frame("grow_without_end")["line"].is_u64());
    assert!(limit_name(&report).ends_with(cgroup.name()));
    let has_stack = |thread: &&serde_json::Value| thread["frames"][1].is_object();
    assert!(report.threads().iter().filter(has_stack).count() >= 5, "{}", report.summary);

    let memory = &report.json["memory"];
    assert_eq!(memory["limit"]["bytes"], 256 * MIB);
    assert!(memory["resident"]["anonymous"].as_u64() > Some(190 * MIB));
    assert!(memory["largest_mappings"][0]["size"].as_u64() >= Some(64 * MIB));
    let growth = memory["growth"].as_array().unwrap();
    let sizes: Vec<_> = growth.iter().map(|sample| sample["bytes"].as_u64().unwrap()).collect();
    assert!(
        sizes.is_sorted() && sizes[0] < 150 * MIB && sizes.last() > Some(&(190 * MIB)),
        "{sizes:?}"
    );
    assert_eq!(cgroup.kills(), 1, "the reporter was killed too");
}

#[test]
fn every_way_of_growing_is_caught() {
    for (steps, function) in [
        ("grow=4", "grow_without_end"),
        ("grow-nodes=4", "grow_by_small_nodes"),
        ("sleep=700 grow", "grow_without_end"),
        ("take=170 sleep=300 grow", "grow_without_end"),
        ("take=190 leak=60", "leak_a_little"),
        ("sleep=300 reuse-descriptors grow", "grow_without_end"),
    ] {
        let Some(cgroup) = lone_cgroup(256) else { return };
        println!("{steps}");
        pressure_report(&finish_in(&cgroup, glutton(steps))).frame(function);
    }
}

#[test]
fn a_thread_that_blocks_every_signal_is_stopped_by_the_reporter() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let outcome = finish_in(&cgroup, glutton("take=190 block-signals leak=60"));
    pressure_report(&outcome).frame("serve_requests");
}

#[test]
fn the_limit_of_a_parent_cgroup_counts() {
    let Some(parent) = lone_cgroup(256) else { return };
    let report = pressure_report(&finish_in(&parent.child(), glutton("grow")));
    assert!(limit_name(&report).ends_with(parent.name()));
}

#[test]
fn a_forked_child_is_watched_once_it_calls_init() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let outcome = finish_in(&cgroup, glutton("continue-in-child grow"));
    assert_ne!(outcome.report().json["process"]["id"], outcome.pid);
    outcome.report().frame("grow_without_end");
}

#[test]
fn page_cache_is_not_pressure_and_does_not_hide_growth() {
    let Some(cgroup) = lone_cgroup(64) else { return };
    let scratch = tempfile_on_disk();
    let sparse = scratch.path().join("sparse");
    File::create(&sparse).unwrap().set_len(640 * MIB).unwrap();
    let file = std::env::var("LASTGASP_TEST_LARGE_FILE").unwrap_or(sparse.display().to_string());
    let outcome = finish_in(&cgroup, glutton("take=20").arg(format!("read={file}")));
    assert_ended_well(&outcome);
    assert_eq!(outcome.stderr, "");

    let Some(cgroup) = lone_cgroup(256) else { return };
    // Held open, since a block device's cache goes when its last user does.
    let _open = File::open(&file).unwrap();
    let run = glutton("take=1").arg(format!("read={file}")).arg("grow");
    pressure_report(&finish_in(&cgroup, run)).frame("grow_without_end");
}

/// The temporary directory may be in memory, where a file is not cache.
pub(super) fn tempfile_on_disk() -> harness::TempDir {
    let on_disk = harness::TempDir::new_in(env!("CARGO_TARGET_TMPDIR"));
    on_disk.or_else(|_| harness::tempdir()).unwrap()
}

#[test]
fn holding_seven_tenths_of_the_limit_is_not_pressure() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let outcome = finish_in(&cgroup, glutton("take=179 sleep=1200"));
    assert_ended_well(&outcome);
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_report_is_withdrawn_on_recovery_and_not_written_again_for_the_same_peak() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let steps = "take=212 wait free wait take=212 sleep=1100 free take=212 sleep=100";
    let mut running = cgroup.confine(glutton(steps)).start();
    wait_for_notice(&running, 1);
    assert_eq!(standing(&running).len(), 1);
    proceed(&mut running);
    running.wait_until("the withdrawal", || standing(&running).is_empty().then_some(()));
    let outcome = running.finish();
    assert_ended_well(&outcome);
    assert_eq!(notices(&outcome.stderr), 1, "{}", outcome.stderr);
}

#[test]
fn a_report_is_withdrawn_when_the_process_exits_but_not_when_its_child_does() {
    for ending in ["free", "_exit"] {
        let Some(cgroup) = lone_cgroup(256) else { return };
        let steps = format!("take=212 wait child-exits wait=reaped {ending}");
        let mut running = cgroup.confine(glutton(&steps)).start();
        wait_for_notice(&running, 1);
        proceed(&mut running);
        running.wait_for_output("reaped");
        assert_eq!(standing(&running).len(), 1);
        assert_ended_well(&running.finish());
    }
}

#[test]
fn an_exit_while_the_report_is_being_written_leaves_nothing() {
    for steps in ["take=206", "take=210 _exit", "take=206 sleep=3", "take=206 sleep=10 _exit"] {
        let Some(cgroup) = lone_cgroup(256) else { return };
        let outcome = finish_in(&cgroup, glutton(steps));
        assert_ended_well(&outcome);
        assert_eq!(fs::read_dir(outcome.report_dir()).into_iter().flatten().count(), 0, "{steps}");
    }
}

#[test]
fn list_tells_a_killed_process_from_a_living_one() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let running = cgroup.confine(glutton("take=212 wait grow")).start();
    wait_for_notice(&running, 1);
    let alive = lastgasp(&running.scratch().join("reports"), &["list"]);
    assert!(alive.contains("still running") && !alive.contains("killed"), "{alive}");
    let outcome = running.finish();
    cgroup.wait_until_empty();
    let dead = lastgasp(&outcome.report_dir(), &["list"]);
    assert!(dead.contains("killed") && !dead.contains("running"), "{dead}");
}

#[test]
fn with_no_room_for_the_reporter_a_raw_record_is_left_and_finished_later() {
    let Some(cgroup) = lone_cgroup(56) else { return };
    let outcome = finish_in(&cgroup, glutton("take=40 leak=8"));
    assert_eq!(outcome.report().json["written_by"], "handler");
    let shown = pressure_report(&outcome);
    shown.frame("serve_requests");
    assert!(limit_name(&shown).ends_with(cgroup.name()));
    assert_eq!(cgroup.kills(), 1);
}

#[test]
fn our_own_ceiling_reports_and_aborts() {
    for watch in ["on", "off"] {
        let Some(cgroup) = lone_cgroup(512) else { return };
        let run = glutton("grow").env("LASTGASP_MEMORY_LIMIT", "100 MiB");
        let outcome = finish_in(&cgroup, run.env("LASTGASP_WATCH_MEMORY", watch));
        assert_eq!(outcome.ending, ABORTED);
        let report = outcome.report();
        assert_eq!(
            (report.kind(), limit_name(&report)),
            ("out_of_memory", "LASTGASP_MEMORY_LIMIT")
        );
        assert_eq!(report.json["memory"]["limit"]["bytes"], 100 * MIB);
        report.frame("grow_without_end");
    }
}

#[test]
fn a_ceiling_that_is_no_size_is_refused() {
    let outcome = glutton("free").env("LASTGASP_MEMORY_LIMIT", "4 gigs").finish();
    assert_eq!(outcome.ending, Ending::Exit(2));
    assert!(outcome.stderr.contains("LASTGASP_MEMORY_LIMIT: \"4 gigs\""), "{}", outcome.stderr);
}

#[test]
fn the_watcher_can_be_turned_off() {
    let Some(cgroup) = lone_cgroup(64) else { return };
    let outcome = finish_in(&cgroup, glutton("leak=200").env("LASTGASP_WATCH_MEMORY", "off"));
    assert_eq!((outcome.ending, outcome.reports().len()), (KILLED, 0));
}

#[test]
fn the_watcher_does_not_keep_a_process_alive() {
    let run = glutton("end-main-thread").deadline(std::time::Duration::from_secs(20));
    assert_ended_well(&run.finish());
}

#[test]
fn the_watcher_takes_no_signal_and_no_allocator_arena() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let running = cgroup.confine(glutton("take=212 wait")).start();
    wait_for_notice(&running, 1);
    let threads = fs::read_dir(format!("/proc/{}/task", running.child.id())).unwrap();
    let mut statuses =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
    let watcher = statuses.find(|status| status.contains("lastgasp-memory")).unwrap();
    let field = |name| watcher.split_once(name).unwrap().1.split_whitespace().next().unwrap();
    let blocked = u64::from_str_radix(field("SigBlk:"), 16).unwrap();
    let (hang_up, interrupt, terminate, child) = (1, 2, 15, 17);
    assert!(
        [hang_up, interrupt, terminate, child]
            .iter()
            .all(|signal| blocked >> (signal - 1) & 1 == 1)
    );
    assert!(field("VmSize:").parse::<u64>().unwrap() < (212 + 64) << 10, "{watcher}");
    assert_ended_well(&running.finish());
}

#[test]
fn a_crash_replaces_the_report_of_pressure() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let running = cgroup.confine(glutton("take=212 wait segfault")).start();
    wait_for_notice(&running, 1);
    assert_eq!(running.finish().report().kind(), "segfault");
}
