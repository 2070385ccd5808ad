//! Names, files and lines, through the command line, from every kind of debug info.
#![cfg(feature = "cli")]

mod agreement;
mod command;
mod crashes;
mod debug_map;
mod debuginfod;
mod doctor;
mod finding;
mod formats;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Outcome, Run, TempDir, build};

const LASTGASP: &str = env!("CARGO_BIN_EXE_lastgasp");
const SOURCE: &str = "tests/support/fixtures/symbols.c";

/// `lastgasp`, with no debuginfod server or proxy from the environment.
fn lastgasp(subcommand: &str) -> Run {
    let mut run = Run::new(LASTGASP).arg(subcommand).env("no_proxy", "*");
    run.command.env_remove("DEBUGINFOD_URLS");
    run
}

/// A directory to build in, and the addresses of `hidden_step` in what was built.
struct Workshop {
    dir: TempDir,
    addresses: Vec<String>,
}

impl Workshop {
    fn empty() -> Self {
        Self { dir: harness::tempdir().unwrap(), addresses: Vec::new() }
    }

    fn new(compiler: &str, flags: &str) -> Self {
        let mut shop = Self::new_unaimed(compiler, flags);
        shop.aim_at("lib.so");
        shop
    }

    /// Builds `symbols.c` into `lib.so`, by way of `lib.o`.
    fn new_unaimed(compiler: &str, flags: &str) -> Self {
        let shop = Self::empty();
        shop.sh(&format!("{compiler} -O2 -g -fPIC {flags} -c \"$ROOT/{SOURCE}\" -o lib.o"));
        shop.sh(&format!("{compiler} -shared -Wl,--build-id {flags} lib.o -o lib.so"));
        shop
    }

    fn aim_at(&mut self, file: &str) {
        let functions = functions(&self.path(file));
        let step = functions.iter().find(|it| it.name.contains("hidden_step")).unwrap();
        self.addresses = (step.start..step.start + step.size).map(|it| format!("{it:x}")).collect();
    }

    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        build::succeed(
            shell.args(["-ec", script]).env("ROOT", build::root()).current_dir(&self.dir),
        )
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn build_id(&self, file: &str) -> String {
        let notes = self.sh(&format!("llvm-readelf -n {file}"));
        notes.split("Build ID: ").nth(1).unwrap().lines().next().unwrap().to_owned()
    }

    fn command(&self, file: &str, flags: &[&str]) -> Run {
        let mut run = lastgasp("symbolize").args(["-e", file]).args(flags).args(&self.addresses);
        run.command.current_dir(&self.dir);
        run
    }

    #[track_caller]
    fn symbolize(&self, file: &str, flags: &[&str]) -> Outcome {
        let outcome = self.command(file, flags).finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
        outcome
    }
}

/// The line of `symbols.c` that ends with this comment.
fn line_of(comment: &str) -> usize {
    let source = fs::read_to_string(build::root().join(SOURCE)).unwrap();
    source.lines().position(|line| line.ends_with(comment)).unwrap() + 1
}

/// The store in `symbols.c` has both inlined calls and all three lines, and nothing is missing.
#[track_caller]
fn assert_complete(outcome: &Outcome) {
    let place = |comment| format!("{}:{}", build::root().join(SOURCE).display(), line_of(comment));
    let expected = format!(
        "store_cell at {}\n (inlined by) store_twice at {}\n (inlined by) hidden_step at {}\n",
        place("the store"),
        place("the first call"),
        place("the outer call"),
    );
    assert!(outcome.stdout.contains(&expected), "{}{}", outcome.stdout, outcome.stderr);
    assert_eq!(outcome.stderr, "");
}

/// Every address got this one answer, and standard error holds `reason`.
#[track_caller]
fn assert_only(outcome: &Outcome, answer: &str, reason: &str) {
    assert!(!outcome.stdout.is_empty(), "{}", outcome.stderr);
    assert!(outcome.stdout.lines().all(|line| line == answer), "{}", outcome.stdout);
    assert!(outcome.stderr.contains(reason), "{}", outcome.stderr);
}

struct Function {
    name: String,
    start: u64,
    size: u64,
}

/// The functions in both symbol tables, as `llvm-nm` reads them.
fn functions(file: &Path) -> Vec<Function> {
    let list = |flags: &[&str]| {
        let output =
            Command::new("llvm-nm").arg("--format=sysv").args(flags).arg(file).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let text = list(&[]) + &list(&["-D"]);
    let parsed = text.lines().filter_map(|line| {
        // Mach-O symbols have neither a type nor a size.
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let [name, start, "t" | "T" | "W" | "i", kind, size, ..] = fields[..] else {
            return None;
        };
        (kind != "OBJECT" && kind != "NOTYPE").then_some(())?;
        let number = |text| u64::from_str_radix(text, 16).ok();
        Some(Function {
            name: name.to_owned(),
            start: number(start)?,
            size: number(size).unwrap_or(0),
        })
    });
    parsed.collect()
}
