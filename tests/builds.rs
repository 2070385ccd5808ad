//! Other ways to build the crashing program.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Run, build, hosts};

/// Links the `victim` executable again, with these flags for rustc.
fn victim_built_with(flags: &[&str], dir: &Path) -> Option<PathBuf> {
    let library = build::fixture("libvictim.rlib");
    // This program is in `debug/deps`, and the library's dependencies are in `release/deps`.
    let dependencies = std::env::current_exe().unwrap().ancestors().nth(3)?.join("release/deps");
    let mut rustc = Command::new(hosts::tool("rustc")?);
    rustc.args(["--edition=2024", "-O", "--extern"]).arg(format!("victim={}", library.display()));
    rustc.arg("-L").arg(dependencies).arg(build::root().join("tests/victim/src/main.rs"));
    build::succeed(rustc.args(flags).arg("-o").arg(dir.join("victim")));
    Some(dir.join("victim"))
}

#[test]
fn a_panic_that_aborts_has_its_message_even_when_stripped() {
    let dir = harness::tempdir().unwrap();
    let flags = ["-Cpanic=abort", "-Cstrip=symbols"];
    let Some(victim) = victim_built_with(&flags, dir.path()) else { return };
    let outcome = Run::new(victim).args(["init", "caught_panic"]).finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Ending::Signal(libc::SIGABRT), "panic"));
    assert!(report.message().starts_with("caught (at tests/victim/src/deaths.rs:"));
    let own = report.frames().iter().filter(|frame| frame["module"] == "victim");
    assert!(own.clone().count() > 3);
    assert!(own.clone().all(|frame| frame["function"].is_null() && frame["offset"].is_string()));
    assert!(report.missing().contains("victim"), "{}", report.summary);
}

#[test]
fn a_static_executable_at_a_fixed_address_reports() {
    let dir = harness::tempdir().unwrap();
    let flags = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    let Some(victim) = victim_built_with(&flags, dir.path()) else { return };
    for (step, kind, function) in [
        ("null_write", "segfault", "store_cell"),
        ("on_thread=overflow", "stack_overflow", "descend"),
    ] {
        let outcome = Run::new(&victim).args(["init", step]).finish();
        assert_eq!(outcome.report().kind(), kind);
        outcome.report().assert_calls(&[function, "by_name"]);
    }
}
