//! Other ways to build the crashing program.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Run, build, hosts};

/// Compiles a program that uses one library of this workspace, built in the directory `profile`.
fn link(source: &str, library: &str, profile: &str, flags: &[&str], dir: &Path) -> Option<PathBuf> {
    // This program is in `debug/deps`.
    let build_dir = std::env::current_exe().unwrap().ancestors().nth(3)?.to_owned();
    let mut rustc = Command::new(hosts::tool("rustc")?);
    rustc
        .args(["--edition=2024", "--extern", library, "-L"])
        .arg(build_dir.join(profile).join("deps"));
    build::succeed(
        rustc.arg(build::root().join(source)).args(flags).arg("-o").arg(dir.join("victim")),
    );
    Some(dir.join("victim"))
}

#[test]
fn a_panic_that_aborts_has_its_message_even_when_stripped() {
    // Only lastgasp is built again: its dependencies link under either strategy.
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["rustc", "--lib"]).args(cfg!(feature = "cli").then_some("--features=cli"));
    build::succeed(cargo.args(["--", "-Cpanic=abort", "-Cdebuginfo=0"]).current_dir(build::root()));
    let library = format!("lastgasp={}/debug/liblastgasp.rlib", build::target_dir().display());

    let (dir, flags) = (harness::tempdir().unwrap(), ["-Cpanic=abort", "-Cstrip=symbols"]);
    let Some(victim) =
        link("tests/support/fixtures/panics.rs", &library, "debug", &flags, dir.path())
    else {
        return;
    };
    let outcome = Run::new(victim).finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Ending::Signal(libc::SIGABRT), "panic"));
    assert!(report.message().starts_with("no row 7 (at "), "{}", report.message());
    let own = report.frames().iter().filter(|frame| frame["module"] == "victim");
    assert!(own.clone().count() > 3);
    assert!(own.clone().all(|frame| frame["function"].is_null() && frame["offset"].is_string()));
    assert!(report.missing().contains("victim"), "{}", report.summary);
}

#[test]
fn a_static_executable_at_a_fixed_address_reports() {
    let dir = harness::tempdir().unwrap();
    let flags = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    let library = format!("victim={}", build::fixture("libvictim.rlib").display());
    let Some(victim) =
        link("tests/support/victim/src/main.rs", &library, "release", &flags, dir.path())
    else {
        return;
    };
    for (step, kind, function) in [
        ("null_write", "segfault", "store_cell"),
        ("on_thread=overflow", "stack_overflow", "descend"),
    ] {
        let outcome = Run::new(&victim).args(["init", step]).finish();
        assert_eq!(outcome.report().kind(), kind);
        outcome.report().assert_calls(&[function, "by_name"]);
    }
}
