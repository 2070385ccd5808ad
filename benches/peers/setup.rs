//! Builds the subjects and the peers' tools, optimised, and keeps them for the next run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use harness::{Run, build, hosts};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handler {
    None,
    Lastgasp,
    Minidumper,
    Datadog,
    Core,
}

impl Handler {
    pub const ALL: [Self; 5] =
        [Self::None, Self::Lastgasp, Self::Minidumper, Self::Datadog, Self::Core];
    /// Those that are linked into the subject, after the baseline.
    pub const LINKED: [Self; 4] = [Self::None, Self::Lastgasp, Self::Minidumper, Self::Datadog];

    pub fn name(self) -> &'static str {
        ["no handler", "lastgasp", "minidumper", "libdd-crashtracker", "core and gdb"]
            [self as usize]
    }

    /// The subject's feature.
    fn feature(self) -> &'static str {
        ["", "lastgasp", "minidumper", "datadog", ""][self as usize]
    }

    fn file(self, name: &str) -> PathBuf {
        dir().join(format!("with-{}", self.feature())).join(name)
    }

    pub fn program(self) -> PathBuf {
        self.file("program")
    }

    pub fn nif(self) -> PathBuf {
        self.file("libsubject.so")
    }

    /// A Cargo command for the subject with this handler alone, so that no features leak between them.
    pub fn cargo(self, verb: &str) -> Command {
        let mut command = cargo();
        command.arg(verb).args(["--features", self.feature(), "--manifest-path"]);
        command.arg(sources().join("Cargo.toml")).current_dir(dir());
        command.env("CARGO_BUILD_BUILD_DIR", dir().join("target"));
        command
    }

    /// The program with these numbers of threads, modules and resident MiB.
    pub fn run_program(self, sizes: [usize; 3]) -> Run {
        let run = Run::new(self.program()).args(sizes.map(|size| size.to_string()));
        run.env("SUBJECT_HELPER", self.program()).env("SUBJECT_MODULES", dir().join("modules"))
    }

    /// The BEAM, running a function of `subject.erl`.
    pub fn run_beam(self, function: &str) -> Run {
        let run = Run::new(erlang("erl")).args(["-noshell", "-noinput", "-pa"]).arg(dir());
        let run = run.args(["-s", "subject", function]).env("SUBJECT_HELPER", self.program());
        run.env("SUBJECT_NIF", self.nif().with_extension(""))
    }
}

/// `LASTGASP_PEERS_DIR` keeps the slow builds away from `cargo clean`.
fn dir() -> PathBuf {
    let chosen = env::var_os("LASTGASP_PEERS_DIR").and_then(|dir| std::path::absolute(dir).ok());
    chosen.unwrap_or_else(|| build::target_dir().join("peers"))
}

fn sources() -> PathBuf {
    build::root().join("benches/peers/subject")
}

fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
}

pub fn tool(name: &str) -> PathBuf {
    dir().join("tools/bin").join(name)
}

/// From the newest OTP that the tests use, else from `PATH`.
pub fn erlang(program: &str) -> PathBuf {
    let newest = hosts::prefixes().join("otp29/bin").join(program);
    if newest.exists() { newest } else { program.into() }
}

pub fn build_all() {
    fs::create_dir_all(dir()).expect("a directory");
    let tools: [(&str, &[&str]); 2] = [
        ("dump_syms", &["dump_syms@2.3.9", "--no-default-features", "--features", "cli"]),
        ("minidump-stackwalk", &["minidump-stackwalk@0.27.0"]),
    ];
    for (name, arguments) in tools.into_iter().filter(|(name, _)| !tool(name).exists()) {
        eprintln!("building {name}, once");
        build::succeed(
            cargo().arg("install").args(arguments).arg("--root").arg(dir().join("tools")),
        );
    }
    let target = dir().join("target");
    for handler in Handler::LINKED {
        eprintln!("building the subject with {}", handler.name());
        build::succeed(handler.cargo("build").args(["--release", "--target-dir"]).arg(&target));
        fs::create_dir_all(handler.file("")).expect("a directory");
        for name in ["program", "libsubject.so"] {
            fs::copy(target.join("release").join(name), handler.file(name)).expect("a copy");
            // Until a file is written out, its pages count as dirty in whoever maps it.
            fs::File::open(handler.file(name)).and_then(|it| it.sync_all()).expect("a disk");
        }
    }
    build::succeed(
        Command::new(erlang("erlc")).arg(sources().join("subject.erl")).current_dir(dir()),
    );
    build_modules(&dir().join("modules"));
}

/// A thousand small libraries, each with its own build id.
fn build_modules(dir: &Path) {
    fs::create_dir_all(dir).expect("a directory");
    let (first, build_id) = (dir.join("lib0.so"), format!("-Wl,--build-id=0x{}", "ab".repeat(20)));
    build::compile("benches/peers/subject/module.c", &first, &["-shared", "-fPIC", &build_id]);
    let mut bytes = fs::read(first).expect("a library");
    let id = bytes.windows(20).position(|window| window == [0xab; 20]).expect("a build id");
    for number in 1..1000u32 {
        bytes[id..id + 4].copy_from_slice(&number.to_le_bytes());
        fs::write(dir.join(format!("lib{number}.so")), &bytes).expect("a copy");
    }
}
