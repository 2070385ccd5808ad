//! `LASTGASP_CHECK` finds heap errors in guests, and nothing in honest ones.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod bugs;
mod found;
mod honest;
mod profile;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use harness::Report;
use serde_json::Value;

fn buggy_nif() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| bugs::compile("bugs.cpp", "bugs.so", &[]))
}

fn guest_library() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| bugs::compile("guest.c", "libguest.so", &[]))
}

/// It finds `libguest.so` by its RUNPATH.
fn honest_nif() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        guest_library();
        bugs::compile("honest.cpp", "honest.so", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"])
    })
}

#[track_caller]
fn related<'a>(report: &'a Report, role: &str) -> &'a Value {
    let mut stacks = report.json["related"].as_array().into_iter().flatten();
    stacks
        .find(|stack| stack["role"] == role)
        .unwrap_or_else(|| panic!("no {role}:\n{}", report.summary))
}

#[track_caller]
fn assert_related(report: &Report, role: &str, part: &str) {
    assert!(
        related(report, role).to_string().contains(part),
        "no {part} in {role}:\n{}",
        report.summary
    );
}

#[track_caller]
fn assert_error(report: &Report, message: &str) {
    assert_eq!(report.kind(), "memory_error", "{}", report.summary);
    assert!(report.message().contains(message), "no {message:?} in:\n{}", report.summary);
}

#[test]
#[cfg(not(feature = "check"))]
fn a_build_without_the_feature_says_so_and_still_reports() {
    let dir = harness::tempdir().unwrap();
    let config = lastgasp::Config::new().dir(dir.path()).check(lastgasp::Check::On);
    assert!(config.init().unwrap_err().to_string().contains("Cargo feature `check`"));
    let report = Report::open(&lastgasp::snapshot("unchecked").unwrap());
    assert!(report.missing().contains("Cargo feature `check`"), "{}", report.summary);
}
