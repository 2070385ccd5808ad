//! Causes that the signal alone does not tell, each in a NIF on the real BEAM.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod exceptions;
mod exits;
#[cfg(target_arch = "x86_64")]
mod instructions;
#[cfg(target_arch = "x86_64")]
mod rules;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use harness::beam::{Beam, nif_path};
use harness::{Ending, Report, Run, build};

const SOURCE: &str = "tests/support/fixtures/beam/causes.cpp";

fn plugin() -> PathBuf {
    build::fixture("liblastgasp_plugin.so")
}

fn headers() -> Option<String> {
    Some(format!("-I{}", Beam::system()?.root().join("usr/include").display()))
}

fn library() -> Option<&'static Path> {
    static BUILT: OnceLock<Option<PathBuf>> = OnceLock::new();
    let compile = || {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("causes.so");
        build::compile(SOURCE, &library, &["-shared", "-fPIC", &headers()?]);
        Some(library)
    };
    BUILT.get_or_init(compile).as_deref()
}

/// A VM that loads `library` and halts.
fn loading(library: &Path, cause: &str) -> Run {
    let load = format!("ok = foreign:load(\"{}\", fine)", nif_path(library));
    Beam::system().unwrap().eval(&load).env("CAUSE", cause).env("LD_PRELOAD", plugin())
}

#[track_caller]
fn assert_head_has(report: &Report, parts: &[&str]) {
    let head = report.summary.split("\n\n").next().unwrap();
    for part in parts {
        assert!(head.contains(part), "no {part:?} in:\n{}", report.summary);
    }
}
