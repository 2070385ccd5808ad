//! Wrecks that do not fit the table: whole families of them, and those that need a judge of their own.

use harness::Ending::Signal;
use harness::victim::{host, host_under};
use harness::{build, hosts};
use libc::{SIGABRT, SIGKILL, SIGSEGV};

#[test]
fn a_filter_may_refuse_any_call_but_the_signal_calls() {
    let page = std::fs::read_to_string(build::root().join("docs/dependability.md")).unwrap();
    let listed = |label: &str| {
        let line = page.split_once(label).unwrap().1.split_once(".\n").unwrap().0;
        line.split('`').skip(1).step_by(2).collect::<Vec<_>>()
    };
    let (for_files, others) = (listed("- To write files:"), listed("- For the rest:"));
    assert!(for_files.contains(&"write") && others.contains(&"clone"));
    for call in for_files.iter().chain(&others) {
        for refusal in ["deny", "trap"] {
            let outcome = host(&format!("load init {refusal}={call} null_write")).finish();
            assert_eq!(outcome.ending, Signal(SIGSEGV), "{refusal} {call}: {}", outcome.stderr);
            assert!(*call == "write" || outcome.stderr.contains("near null"), "{refusal} {call}");
            assert!(for_files.contains(call) || outcome.reports().len() == 1, "{refusal} {call}");
        }
    }
}

#[test]
fn files_are_whole_whenever_the_end_comes() {
    const HANDLERS_FILES: usize = 3;
    for file in 1..=2 * HANDLERS_FILES {
        let outcome = host(&format!("load init kill_all_at_file={file} null_write")).finish();
        let expected = usize::from(file > HANDLERS_FILES);
        assert_eq!((outcome.ending, outcome.reports().len()), (Signal(SIGKILL), expected));
    }
}

#[test]
fn what_a_reporter_wrote_before_it_was_killed_stands_and_no_scraps_do() {
    let outcome = host("load init kill_writer_at_file=7 null_write").finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, &report.json["written_by"]), (Signal(SIGSEGV), &"exec".into()));
    report.assert_calls(&["update_table", "main"]);
    assert_eq!(std::fs::read_dir(outcome.report_dir()).unwrap().count(), 1);
}

#[test]
fn a_crash_during_a_snapshot_waits_for_its_turn() {
    let outcome = host("load init deny=ptrace during_report=null_write snapshot pause").finish();
    let reports = outcome.reports();
    let kinds: Vec<_> = reports.iter().map(|report| report.kind()).collect();
    assert_eq!((outcome.ending, kinds), (Signal(SIGSEGV), vec!["snapshot", "segfault"]));
}

#[test]
fn both_stages_survive_random_stacks() {
    for seed in 1..=12 {
        let outcome = host(&format!("load init random_stack={seed}")).finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, &report.json["written_by"]), (Signal(SIGSEGV), &"exec".into()));
        assert!(!report.missing().contains("failed"), "{seed}: {}", report.summary);
    }
}

#[test]
fn a_crash_under_a_debugger_is_reported() {
    let Some(gdb) = hosts::tool("gdb") else { return };
    let options = ["-q", "-nx", "-batch", "-readnever", "-ex", "handle SIGABRT nostop"];
    let wrapper = [&[gdb.to_str().unwrap()], &options[..], &["-ex", "run", "--args"]].concat();
    let outcome = host_under(&wrapper, "idle_threads=1 load init abort").finish();
    let report = outcome.report();
    assert!(outcome.stdout.contains("terminated with signal SIGABRT"), "{}", outcome.stdout);
    assert_eq!(report.json["signal"]["number"], SIGABRT);
    assert!(report.missing().contains("a debugger or tracer"), "{}", report.summary);
    report.assert_calls(&["give_up", "main"]);
}
