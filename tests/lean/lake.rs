//! The example Lake project: `lake build` with precompiled modules, and its executable.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use harness::{Cgroup, Ending, Run, build, hosts};

use crate::{PLUGIN, SMALL_STACKS_KIB, call_count, fact, own_calls, with_data_limit};

/// `lake`, in a built copy of the example.
pub(crate) fn lake() -> Option<Run> {
    let lake = hosts::installed("lean", "lake")?;
    Some(run_in(project(&lake), &lake))
}

pub(crate) fn project(lake: &Path) -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("lean-tactic");
        fs::remove_dir_all(&dir).ok();
        build::copy_sources(&["examples/lean-tactic", "packages/lean"], &dir);
        let bundle = dir.join(format!("packages/lean/{}-linux-gnu", std::env::consts::ARCH));
        fs::create_dir(&bundle).unwrap();
        fs::copy(build::fixture(PLUGIN), bundle.join(PLUGIN)).unwrap();
        let dir = dir.join("examples/lean-tactic");
        // Preloaded as well, so that Lake, the C compiler and the linker inherit the variable.
        let run = run_in(&dir, lake).env("LD_PRELOAD", build::fixture(PLUGIN));
        let outcome = run.args(["build", "Runaway:shared", "runaway:exe"]).finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stdout);
        assert!(!(outcome.stdout.clone() + &outcome.stderr).contains("lastgasp: "));
        assert!(outcome.reports().is_empty());
        dir
    })
}

pub(crate) fn run_in(dir: &Path, lake: &Path) -> Run {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = lake.parent().map(Path::to_owned).into_iter().chain(std::env::split_paths(&path));
    let mut run = Run::new(lake).env("PATH", std::env::join_paths(path).unwrap());
    run.command.env_remove("LASTGASP_ARCHIVE");
    run.command.current_dir(dir);
    run
}

#[test]
fn a_precompiled_tactic_overflows_leans_whole_default_stack() {
    let Some(run) = lake() else { return };
    let outcome = run.args(["build", "Demo.Descend"]).finish();
    for line in
        ["Stack overflow detected. Aborting.", "Lean exited with code 134", "Runaway.descend"]
    {
        assert!(outcome.stdout.contains(line), "{}", outcome.stdout);
    }
    let report = outcome.report();
    assert_eq!(report.kind(), "stack_overflow");
    assert!(call_count(&report, "Runaway.descend") > 10_000_000, "{}", report.summary);
    assert!(call_count(&report, "Runaway.stepDown") > 10_000_000);
    assert!(own_calls(&report).len() < 9);
    assert_eq!(own_calls(&report).last(), Some(&"Runaway.evalRunaway"));
    assert!(fact(report.crashed(), "position").ends_with("Demo/Descend.lean:5:2"));
    assert_eq!(fact(report.crashed(), "elaborating"), "descend_demo");
}

#[test]
fn a_precompiled_tactic_runs_out_of_memory() {
    let Some(run) = lake() else { return };
    let run = run.env("LEAN_STACK_SIZE_KB", SMALL_STACKS_KIB).env("LEAN_NUM_THREADS", "2");
    let outcome = with_data_limit(run, 1100).args(["build", "Demo.Grow"]).finish();
    assert!(outcome.stdout.contains("Lean exited with code 1\n"), "{}", outcome.stdout);
    let report = outcome.report();
    assert_eq!(report.kind(), "out_of_memory");
    assert_eq!(own_calls(&report), ["Runaway.grow", "Runaway.evalRunaway"], "{}", report.summary);
}

#[test]
fn a_precompiled_tactic_meets_the_oom_killer() {
    let (Some(run), Some(cgroup)) = (lake(), Cgroup::new(800)) else { return };
    let outcome = cgroup.confine(run).args(["build", "Demo.Hoard"]).finish();
    cgroup.wait_until_empty();
    assert!(outcome.stdout.contains("Lean exited with code 137\n"), "{}", outcome.stdout);
    let report = outcome.report();
    assert_eq!(report.kind(), "memory_pressure");
    assert_eq!(own_calls(&report), ["Runaway.hoard", "Runaway.evalRunaway"], "{}", report.summary);
}

#[test]
fn a_compiled_executable_with_the_plugin_preloaded() {
    let Some(lake) = hosts::installed("lean", "lake") else { return };
    for (argument, ending, kind) in [
        ("grow", Ending::Exit(1), "out_of_memory"),
        ("descend", Ending::Signal(libc::SIGABRT), "stack_overflow"),
    ] {
        let run = Run::new(project(&lake).join(".lake/build/bin/runaway")).arg(argument);
        let run = run
            .env("LD_PRELOAD", build::fixture(PLUGIN))
            .env("LEAN_STACK_SIZE_KB", SMALL_STACKS_KIB);
        let outcome = with_data_limit(run, 200).finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (ending, kind));
        report.assert_calls(&[&format!("Runaway.{argument}"), "main"]);
        assert_eq!(report.summary.contains("`LEAN_STACK_SIZE_KB`"), kind == "stack_overflow");
        // Lean's runtime and library are in the same file, and are not the user's.
        let own = report.frames().iter().find(|frame| frame["own_code"] == true).unwrap();
        assert_eq!(own["language"], "lean", "{}", report.summary);
        assert!(own["function"].as_str().unwrap().starts_with("Runaway."), "{}", report.summary);
    }
}
