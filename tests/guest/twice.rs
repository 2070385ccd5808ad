//! None of the host's code runs twice.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use harness::Ending::{Exit, Signal};
use harness::victim::{executable, host_under};
use harness::{Outcome, Run, build, hosts};

/// A directory with `libconstructors.so`, and a `host` and a `libvictim.so` that both need it.
static LINKED: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = build::target_dir().join(if hosts::is_musl() { "linked-musl" } else { "linked" });
    fs::create_dir_all(&dir).unwrap();
    let library = dir.join("libconstructors.so");
    build::compile("tests/support/fixtures/constructors.c", &library, &["-shared", "-fPIC"]);
    let needs = ["-Wl,--no-as-needed", library.to_str().unwrap()];
    harness::victim::compile_host(&dir.join("host"), &needs);
    dir
});

fn linked_host(steps: &str) -> Run {
    Run::new(LINKED.join("host")).args(steps.split(' '))
}

#[track_caller]
fn assert_constructed_once(outcome: &Outcome, reports: usize) {
    let marks = fs::read_to_string(outcome.scratch.path().join("constructed")).unwrap();
    let rungs: Vec<_> = outcome.reports().iter().map(|it| it.json["written_by"].clone()).collect();
    assert_eq!((marks.as_str(), rungs), ("x", vec!["exec".into(); reports]), "{outcome:?}");
}

#[test]
fn the_reporter_runs_no_constructor_of_the_hosts_libraries() {
    let load = format!("load={}", build::fixture("libvictim.so").display());
    assert_constructed_once(&linked_host(&format!("{load} init snapshot null_write")).finish(), 2);
    let plugin = build::fixture("liblastgasp_plugin.so");
    assert_constructed_once(&linked_host("smash_stack").env("LD_PRELOAD", plugin).finish(), 1);
}

#[test]
fn nor_of_the_libraries_that_our_own_module_needs() {
    if hosts::is_musl() {
        return;
    }
    let dir = harness::tempdir().unwrap();
    let needs =
        format!("-Clink-args=-Wl,--no-as-needed {}", LINKED.join("libconstructors.so").display());
    let [program, library] = ["victim", "libvictim.so"].map(|name| dir.path().join(name));
    build::link_rust("tests/support/victim/src/main.rs", "victim", &program, &[&needs]);
    assert_constructed_once(&Run::new(program).args(["init", "snapshot", "abort"]).finish(), 2);

    build::link_rust(
        "tests/support/fixtures/victim_library.rs",
        "victim",
        &library,
        &[&needs, "--crate-type=cdylib"],
    );
    let steps = format!("load={} init snapshot abort", library.display());
    assert_constructed_once(&harness::victim::host(&steps).finish(), 2);
}

#[test]
fn nor_a_constructor_of_that_module() {
    for run in
        [executable("init snapshot abort"), harness::victim::host("load init snapshot abort")]
    {
        fs::write(run.scratch().join("constructed"), "").unwrap();
        std::os::unix::fs::symlink("constructed", run.scratch().join("constructed by victim"))
            .unwrap();
        assert_constructed_once(&run.finish(), 2);
    }
}

#[test]
fn the_preloaded_plugin_reports_a_crash_in_a_constructor() {
    let run = linked_host("say").env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"));
    fs::write(run.scratch().join("crash_in_constructor"), "").unwrap();
    let outcome = run.finish();
    assert_eq!(outcome.ending, Signal(libc::SIGSEGV));
    outcome.report().assert_calls(&["construct"]);
}

#[test]
fn but_it_calls_no_wrapper_of_the_c_library_before_that_is_ready() {
    if hosts::is_musl() {
        return;
    }
    let wrapper = LINKED.join("libthread_wrapper.so");
    build::compile("tests/support/fixtures/thread_wrapper.c", &wrapper, &["-shared", "-fPIC"]);
    let preloads =
        format!("{}:{}", build::fixture("liblastgasp_plugin.so").display(), wrapper.display());
    let outcome = linked_host("smash_stack").env("LD_PRELOAD", preloads).finish();
    assert_constructed_once(&outcome, 1);
}

#[test]
fn under_valgrind_a_snapshot_and_a_crash_end_as_without_us() {
    let Some(valgrind) = hosts::tool("valgrind").filter(|_| !hosts::is_musl()) else { return };
    let wrapper = [valgrind.to_str().unwrap(), "-q", "--error-exitcode=5"];
    for (step, ending, kind) in [("snapshot", Exit(0), "snapshot"), ("abort", Signal(6), "abort")] {
        let outcome = host_under(&wrapper, &format!("load init {step}")).finish();
        assert_eq!((outcome.ending, outcome.report().kind()), (ending, kind), "{}", outcome.stderr);
        assert!(outcome.report().missing().contains("valgrind"));
    }
}
