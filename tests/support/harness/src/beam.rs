//! Starts real Erlang VMs, with the example NIF and the test modules at hand.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use crate::{Outcome, Report, Run, build, hosts};

/// One installation of Erlang/OTP.
#[derive(Clone, Debug)]
pub struct Beam {
    /// The `erl` script.
    pub erl: PathBuf,
    /// A directory like `erts-N/bin`, with another emulator in it.
    other_programs: Option<PathBuf>,
}

impl Beam {
    /// The installation that has this `erl`.
    pub fn at(erl: PathBuf) -> Self {
        Self { erl, other_programs: None }
    }

    /// The system's own: OTP 25 on Debian 12, stripped of its symbol table.
    pub fn system() -> Option<Self> {
        hosts::tool("erl").map(Self::at)
    }

    /// A release from the [`hosts::prefixes`].
    pub fn otp(release: u32) -> Option<Self> {
        hosts::installed(&format!("otp{release}"), "erl").map(Self::at)
    }

    /// The system's and OTP 29.
    pub fn oldest_and_newest() -> Vec<Self> {
        [Self::system(), Self::otp(29)].into_iter().flatten().chain(Self::interpreter()).collect()
    }

    /// Every release that lastgasp reads.
    pub fn all() -> Vec<Self> {
        Self::oldest_and_newest().into_iter().chain((26..=28).filter_map(Self::otp)).collect()
    }

    /// No package has an interpreter, so one is only tested if `LASTGASP_TEST_INTERPRETER` names a
    /// `beam.smp` of the system's release that was configured with `--disable-jit`.
    fn interpreter() -> Option<Self> {
        static INTERPRETER: OnceLock<Option<Beam>> = OnceLock::new();
        let make = || {
            let emulator =
                fs::read(env::var_os("LASTGASP_TEST_INTERPRETER")?).expect("an emulator");
            Some(Self::system()?.with_emulator(&emulator, &workshop().join("interpreter")))
        };
        INTERPRETER.get_or_init(make).clone()
    }

    /// The directory that holds `erts-N` and `lib`.
    pub fn root(&self) -> PathBuf {
        let erl = self.erl.canonicalize().expect("erl exists");
        erl.ancestors().nth(2).expect("erl is in ROOT/bin").to_owned()
    }

    /// The installation's `beam.smp`.
    pub fn emulator(&self) -> PathBuf {
        let entries = fs::read_dir(self.root()).expect("an OTP root").flatten();
        let mut emulators = entries.map(|entry| entry.path().join("bin/beam.smp"));
        emulators.find(|path| path.exists()).expect("an emulator")
    }

    /// This installation with another emulator, which is put in `dir`.
    pub fn with_emulator(&self, emulator: &[u8], dir: &Path) -> Self {
        fs::create_dir_all(dir).expect("a directory");
        let (original, given) = (self.emulator(), dir.join("emulator"));
        for helper in ["erlexec", "erl_child_setup", "inet_gethost"] {
            symlink(original.with_file_name(helper), dir.join(helper)).ok();
        }
        // Another process writes the program, so that no child of ours holds it open for writing.
        fs::write(&given, emulator).expect("room for an emulator");
        build::succeed(Command::new("install").arg(given).arg(dir.join("beam.smp")));
        Self { erl: self.erl.clone(), other_programs: Some(dir.to_owned()) }
    }

    /// A VM that evaluates `expressions` and halts. It has two schedulers of each kind.
    pub fn eval(&self, expressions: &str) -> Run {
        with_example(self.plain(expressions))
    }

    /// The same without the example NIF and the test modules.
    pub fn plain(&self, expressions: &str) -> Run {
        let run = match &self.other_programs {
            None => Run::new(&self.erl),
            Some(dir) => {
                let run = Run::new(dir.join("erlexec")).env("BINDIR", dir).env("EMU", "beam");
                run.env("ROOTDIR", self.root()).env("PROGNAME", "erl")
            }
        };
        run.env("ERL_AFLAGS", QUIET).args(["-noshell", "-eval", &format!("{expressions}, halt().")])
    }

    /// One of Elixir's programs, such as `elixir` or `mix`, on this installation.
    pub fn elixir(&self, program: &str) -> Option<Run> {
        let program = self.erl.with_file_name(program);
        if self.other_programs.is_some() {
            return None;
        } else if !program.exists() {
            return hosts::skip(&format!("{} is not installed", program.display()));
        }
        let others = env::var_os("PATH").unwrap_or_default();
        let path =
            program.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&others));
        let path = env::join_paths(path).expect("a search path");
        Some(with_example(Run::new(program)).env("PATH", path))
    }
}

const QUIET: &str = "+S 2:2 +SDcpu 2:2 +SDio 2 +sbwt none +sbwtdcpu none +sbwtdio none";

fn with_example(run: Run) -> Run {
    let run = run.env("ERL_AFLAGS", format!("{QUIET} -pa \"{}\"", modules().display()));
    run.env("CRASHY_LIBRARY", nif_path(&build::fixture("libcrashy.so"))).env("LC_ALL", "C.UTF-8")
}

/// A library's path as `load_nif` takes it.
pub fn nif_path(library: &Path) -> String {
    library.with_extension("").display().to_string()
}

/// The path, for `load_nif`, of `tests/support/fixtures/beam/foreign.c`.
pub fn foreign_nif() -> &'static str {
    static BUILT: OnceLock<String> = OnceLock::new();
    BUILT.get_or_init(|| {
        let headers = Beam::system().expect("the system's OTP").root().join("usr/include");
        let (library, headers) =
            (workshop().join("foreign.so"), format!("-I{}", headers.display()));
        build::compile(
            "tests/support/fixtures/beam/foreign.c",
            &library,
            &["-shared", "-fPIC", &headers],
        );
        nif_path(&library)
    })
}

/// The directory, for `-pa`, of `tests/support/fixtures/hangs/stuck.erl` and its NIF.
pub fn stuck_module() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let headers = Beam::system().expect("the system's OTP").root().join("usr/include");
        let flags = ["-shared", "-fPIC", &format!("-I{}", headers.display())];
        let source = "tests/support/fixtures/hangs/stuck";
        build::compile(&format!("{source}.c"), &workshop().join("stuck.so"), &flags);
        let mut erlc = Command::new(hosts::tool("erlc").expect("the system's OTP"));
        erlc.current_dir(build::root()).arg("-o").arg(workshop());
        build::succeed(erlc.arg(format!("{source}.erl")));
        workshop()
    })
}

/// The Erlang modules, compiled by the oldest release so that every release loads them.
fn modules() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let mut erlc = Command::new(hosts::tool("erlc").expect("the system's OTP"));
        erlc.current_dir(build::root()).arg("-o").arg(workshop()).arg("examples/nif/crashy.erl");
        erlc.args(
            ["scenes", "second", "foreign", "reloaded"]
                .map(|name| format!("tests/support/fixtures/beam/{name}.erl")),
        );
        build::succeed(&mut erlc);
        workshop()
    })
}

/// Where this test program keeps what it builds.
pub(crate) fn workshop() -> PathBuf {
    let program = env::current_exe().expect("our own path");
    let dir = build::target_dir().join("beam").join(program.file_name().expect("a name"));
    fs::create_dir_all(&dir).expect("a directory");
    dir
}

/// The crashed thread's Erlang frames, each as `function file line`.
pub fn erlang_frames(report: &Report) -> Vec<String> {
    let frames = report.frames().iter().filter(|frame| frame["language"] == "erlang");
    let line = |frame: &serde_json::Value| {
        let [function, file] =
            ["function", "file"].map(|key| frame[key].as_str().unwrap_or_default());
        format!("{function} {file} {}", frame["line"].as_u64().unwrap_or_default())
    };
    frames.map(line).collect()
}

/// The value of a fact about the crashed thread or about the VM.
pub fn fact<'a>(report: &'a Report, name: &str) -> Option<&'a str> {
    let lists = [&report.crashed()["facts"], &report.json["hosts"][0]["facts"]];
    let mut facts = lists.into_iter().filter_map(|list| list.as_array()).flatten();
    facts.find(|fact| fact["name"] == name)?["value"].as_str()
}

/// The rest of each line of standard output that starts with `label`.
pub fn printed<'a>(outcome: &'a Outcome, label: &str) -> Vec<&'a str> {
    outcome.stdout.lines().filter_map(|line| line.strip_prefix(label)).collect()
}
