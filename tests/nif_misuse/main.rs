//! `LASTGASP_CHECK=on` stops a real VM at each misuse of the NIF API, and at nothing else.
#![cfg(backend = "linux")]

mod guilty;
mod honest;
mod rustler;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use harness::beam::{Beam, nif_path};
use harness::{Report, Run, build};

const FIXTURES: &str = "tests/support/fixtures/nif_api";

/// Where the libraries are built. There is a `Beam`, so the system's OTP is there.
fn workshop() -> &'static PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let dir = build::target_dir().join("beam/nif_api");
        std::fs::create_dir_all(&dir).unwrap();
        let headers = format!("-I{}", Beam::system().unwrap().root().join("usr/include").display());
        let flags = ["-shared", "-fPIC", "-O1", "-fno-optimize-sibling-calls", &headers];
        for name in ["guilty", "honest"] {
            build::compile(
                &format!("{FIXTURES}/{name}.c"),
                &dir.join(format!("{name}.so")),
                &flags,
            );
        }
        for name in ["guilty", "checked"] {
            compile_module(&Beam::system().unwrap(), name, &dir);
        }
        dir
    })
}

fn compile_module(beam: &Beam, name: &str, dir: &Path) {
    let mut erlc = Command::new(beam.erl.with_file_name("erlc"));
    erlc.current_dir(build::root()).arg("-o").arg(dir).arg(format!("{FIXTURES}/{name}.erl"));
    build::succeed(&mut erlc);
}

/// A library's path as an Erlang string.
fn library(name: &str) -> String {
    format!("{:?}", nif_path(&workshop().join(format!("{name}.so"))))
}

/// A VM that lastgasp is not in yet.
fn bare(beam: &Beam, script: &str) -> Run {
    beam.eval(script).arg("-pa").arg(workshop()).env("LASTGASP_CHECK", "on")
}

fn checked(beam: &Beam, script: &str) -> Run {
    bare(beam, script).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"))
}

fn head(report: &Report) -> &str {
    report.summary.split("\n\n").next().unwrap()
}

/// The functions of the related stack with this role.
fn related<'a>(report: &'a Report, role: &str) -> Vec<&'a str> {
    let stacks = report.json["related"].as_array().into_iter().flatten();
    let frames =
        stacks.filter(|it| it["role"] == role).flat_map(|it| it["frames"].as_array().unwrap());
    frames.filter_map(|frame| frame["function"].as_str()).collect()
}
