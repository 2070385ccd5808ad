//! A healthy host cannot tell that we are there, and one with its own handlers keeps them.

use std::fs;

use harness::Ending::{Exit, Signal};
use harness::victim::{c_fixture, executable, host, host_under};
use harness::{Outcome, Run, build, hosts};

/// Runs with and without lastgasp, checks that the host could not tell, and returns the run with it.
#[track_caller]
fn as_without_us(steps: &str) -> Outcome {
    let (with, without) = (host(steps).finish(), host(steps).env("LASTGASP_DISABLE", "1").finish());
    assert_eq!(
        (with.ending, &with.stdout),
        (without.ending, &without.stdout),
        "{steps}\n{}",
        with.stderr
    );
    with
}

fn in_both_orders(handler: &str, then: &str) -> [String; 2] {
    [format!("{handler} load init {then}"), format!("load init {handler} {then}")]
}

#[test]
fn a_handler_that_recovers_runs_with_its_own_flags_mask_and_stack() {
    for handler in
        ["handler=repair", "nodefer_handler=repair", "one_shot_handler=repair", "handler=jump"]
    {
        for steps in in_both_orders(handler, "new_thread=touch_guard") {
            let outcome = as_without_us(&steps);
            assert_eq!((outcome.ending, outcome.reports().len()), (Exit(0), 0), "{steps}");
            assert!(outcome.stdout.contains("jumped") || outcome.stdout.contains("own stack 1"));
        }
    }
}

#[test]
fn a_handler_that_gives_up_leaves_a_report_of_the_first_fault() {
    let handlers = [
        "handler=abort",
        "handler=exit",
        "handler=_exit",
        "handler=default",
        "handler=raise",
        "nodefer_handler=raise",
        "one_shot_handler=nothing",
    ];
    for steps in handlers.iter().flat_map(|handler| in_both_orders(handler, "null_write")) {
        let outcome = as_without_us(&steps);
        let report = outcome.report();
        assert_eq!(
            (report.kind(), report.message()),
            ("segfault", "write to 0x18, near null"),
            "{steps}"
        );
        assert!(report.functions()[0].ends_with("store_cell"), "{steps}");
    }
}

#[test]
fn a_recovered_fault_is_not_blamed_for_a_later_end() {
    assert_eq!(as_without_us("load init handler=jump touch_guard abort").report().kind(), "abort");
    assert_eq!(as_without_us("load init handler=jump touch_guard touch_guard").reports().len(), 0);
}

#[test]
fn a_signal_that_the_host_survives_is_no_crash() {
    for steps in [
        "abort_handler=nothing raise=6",
        "ignore_signal=6 raise=6",
        "ignore_signal=11 kill_self=11",
        "block_signals kill_self=6 fill_memory=64",
        "become_pid_1 kill_self=11",
    ] {
        if steps.starts_with("become") && !hosts::is_root() {
            continue;
        }
        let outcome = as_without_us(&format!("load init {steps} say=alive"));
        assert_eq!((outcome.ending, outcome.reports().len()), (Exit(0), 0), "{steps}");
    }
}

#[test]
fn blocked_calls_are_not_interrupted() {
    let runs = [
        "start_waits load init finish_waits",
        "start_waits limit_signals load init finish_waits",
        "load init start_waits snapshot finish_waits",
    ];
    for (steps, running) in runs.map(|steps| (steps, host(steps).start())) {
        let outcome = running.finish();
        assert!(
            outcome.stdout.contains("all waits ended") && !outcome.stdout.contains("disturbed"),
            "{steps}: {outcome:?}"
        );
    }
}

#[test]
fn a_snapshot_leaves_no_signal_no_zombie_and_no_descriptor() {
    let outcome = host("watch_children load init snapshot count_children").finish();
    assert!(
        outcome.stdout.ends_with("children: none\n") && !outcome.stdout.contains("SIGCHLD"),
        "{}",
        outcome.stdout
    );
    assert_eq!(as_without_us("load init list_inherited").ending, Exit(0));
}

#[test]
fn the_process_ends_when_the_hosts_last_thread_does() {
    assert_eq!(as_without_us("load init after_main_thread=say=last").ending, Exit(0));
}

#[test]
fn alternate_stacks_end_with_their_threads() {
    let outcome = host("load init short_threads=1000 short_threads=100000").finish();
    let pages: Vec<i64> =
        outcome.stdout.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [size, resident, later_size, later_resident] = pages[..] else { panic!("{outcome:?}") };
    assert!(later_size - size < 256 && later_resident - resident < 256, "{pages:?}");
}

#[test]
fn alternate_stacks_hold_this_cpus_signal_frames() {
    let steps = "old_thread load init X new_thread=X on_old_thread=X";
    let outcome = host(&steps.replace('X', "count_signal_frames")).finish();
    // A fault, the host's handler, its abort, and the handler of that.
    let is_enough = |frames: &&str| frames.parse::<u32>().unwrap() >= 4;
    assert_eq!(outcome.stdout.lines().filter(is_enough).count(), 3, "{}", outcome.stdout);
}

#[test]
fn rusts_overflow_handler_has_its_say_when_we_come_first() {
    let plugin = build::fixture("liblastgasp_plugin.so");
    for steps in ["overflow", "on_thread=overflow"] {
        let outcome = executable(steps).env("LD_PRELOAD", &plugin).finish();
        assert!(outcome.stderr.contains("has overflowed its stack"), "{}", outcome.stderr);
        let ending = (outcome.ending, outcome.report().json["kind"].clone());
        assert_eq!(ending, (Signal(libc::SIGABRT), "stack_overflow".into()));
    }
}

#[test]
fn two_copies_make_one_report_with_the_notes_of_both() {
    let both = "load init annotate=first=1 annotate=version=1 breadcrumb=one load_second init annotate=second=2 annotate=version=2 breadcrumb=two";
    for (end, kind) in
        [("null_write", "segfault"), ("panic=in-the-second", "panic"), ("snapshot", "snapshot")]
    {
        let outcome = host(&format!("{both} {end}")).finish();
        let report = outcome.report();
        let expected =
            serde_json::json!({"first": "1", "second": "2", "version": "1", "version (2)": "2"});
        assert_eq!((report.kind(), &report.json["annotations"]), (kind, &expected));
        assert_eq!(report.json["breadcrumbs"][1]["message"], "two");
    }
}

#[test]
fn unloading_leaves_nothing_dangling() {
    assert_eq!(
        as_without_us("load init unload new_thread=say handler=repair touch_guard").ending,
        Exit(0)
    );
    let outcome = host(
        "load init load_second init annotate=second=2 unload load unload load_plain plain_fault",
    )
    .finish();
    outcome.report().assert_calls(&["plain_fault", "main"]);
}

#[test]
fn a_forked_child_has_its_own_report_and_the_parent_goes_on() {
    let outcome = host("idle_threads=2 load init in_child=null_write say=alive").finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.threads().len()), (Exit(0), 1));
    assert_eq!(
        outcome.stdout,
        format!("child {} ended by signal 11\nalive\n", report.json["process"]["id"])
    );
}

#[test]
fn the_jvm_keeps_its_null_checks_whoever_comes_first() {
    let Some(java) = hosts::tool("java") else { return };
    let (plugin, source) = (
        build::fixture("liblastgasp_plugin.so"),
        build::root().join("tests/support/fixtures/NullChecks.java"),
    );
    let jvm = || Run::new(&java).args(["-Xmx128m", "-XX:-CreateCoredumpOnCrash"]).arg(&source);
    for run in [jvm().arg(build::fixture("libvictim.so")), jvm().env("LD_PRELOAD", &plugin)] {
        let outcome = run.finish();
        assert_eq!(
            (outcome.ending, outcome.stdout.as_str()),
            (Exit(0), "overflow caught\ncaught 20\n"),
            "{}",
            outcome.stderr
        );
        assert!(outcome.report_dir().exists() && outcome.reports().is_empty());
    }
    let outcome = jvm().arg(build::fixture("libvictim.so")).env("THEN_CRASH", "1").finish();
    assert!(
        outcome.ending == Exit(1) && outcome.stdout.contains("A fatal error has been detected"),
        "{outcome:?}"
    );
    assert_eq!(outcome.report().message(), "write to 0x18, near null");
}

#[test]
fn wasmtime_keeps_its_guard_pages_whoever_comes_first() {
    let Some(python) = hosts::installed("python", "python3") else { return };
    let script = build::root().join("tests/support/fixtures/guard_pages.py");
    let run = |steps: &[&str]| {
        Run::new(&python).arg(&script).arg(build::fixture("libvictim.so")).args(steps).finish()
    };
    for steps in [["trap", "init", "trap"], ["init", "trap", "trap"]] {
        let outcome = run(&steps);
        assert_eq!(
            (outcome.ending, outcome.stdout.as_str(), outcome.reports().len()),
            (Exit(0), "trapped\ntrapped\n", 0)
        );
        let outcome = run(&[steps.as_slice(), &["null_write"]].concat());
        assert_eq!(
            (outcome.ending, outcome.report().message()),
            (Signal(libc::SIGSEGV), "write to 0x18, near null")
        );
    }
}

#[test]
fn the_handler_neither_allocates_nor_locks() {
    let tripwire = c_fixture("libtripwire.so");
    let run = |before: &str, death: &str| {
        let steps = format!(
            "load init annotate=a=b breadcrumb=c {before} load={} arm {death}",
            tripwire.display()
        );
        host(&steps).env("LD_PRELOAD", &tripwire).finish()
    };
    assert_eq!(run("", "double_free").ending, Exit(66), "the tripwire is live");
    for before in
        ["", "deny=clone", "use_all_descriptors close_stderr", "remove_reports", "handler=default"]
    {
        for death in ["smash_stack", "wild_stack_pointer", "raise=6"] {
            let outcome = run(before, death);
            assert!(
                matches!(outcome.ending, Signal(_)),
                "{before} {death}: {:?} {}",
                outcome.ending,
                outcome.stdout
            );
            assert_eq!(outcome.reports().len(), 1, "{before} {death}");
        }
    }
}

#[test]
fn nor_does_any_way_in_which_the_hosts_handler_ends() {
    let tripwire = c_fixture("libtripwire.so");
    let endings = "_exit quick_exit exit_group kill terminate abort raise default fault exec";
    for ending in endings.split(' ') {
        let steps =
            format!("load init handler={ending} load={} arm smash_stack", tripwire.display());
        let run =
            |disable| host(&steps).env("LD_PRELOAD", &tripwire).env("LASTGASP_DISABLE", disable);
        let (with, without) = (run("0").finish(), run("1").finish());
        assert_ne!(with.ending, Exit(66), "{ending}: {}", with.stdout);
        assert_eq!((with.ending, with.reports().len()), (without.ending, 1), "{ending}");
    }
    // `exit` may allocate by itself, once our preamble has reported.
    let steps = format!("load init handler=exit load={} arm smash_stack", tripwire.display());
    assert_eq!(host(&steps).env("LD_PRELOAD", &tripwire).finish().reports().len(), 1);
}

#[test]
fn the_handler_makes_only_the_documented_system_calls() {
    let Some(strace) = hosts::tool("strace") else { return };
    let documented =
        include_str!("../docs/dependability.md").split("## System calls").nth(1).unwrap();
    for before in ["", "deny=clone", "use_all_descriptors", "remove_reports", "handler=raise"] {
        let outcome = host_under(
            &[strace.to_str().unwrap(), "-o", "trace"],
            &format!("load init {before} null_write"),
        )
        .finish();
        let trace = fs::read_to_string(outcome.scratch.path().join("trace")).unwrap();
        let in_handler = trace.lines().skip_while(|line| !line.starts_with("--- SIGSEGV"));
        let calls: Vec<_> = in_handler
            .filter(|line| !line.starts_with(['-', '+']))
            .filter_map(|line| line.split('(').next())
            .collect();
        assert!(calls.contains(&"clone") && outcome.reports().len() == 1);
        for call in calls {
            assert!(
                documented.contains(&format!("`{call}`")),
                "{call} is not in docs/dependability.md"
            );
        }
    }
}
