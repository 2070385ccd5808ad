//! 10,000 addresses from each of several real binaries, against llvm-symbolizer.
//!
//! A difference passes only if a check against `llvm-nm` explains it. `--nocapture` prints counts.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Random, Run, build, hosts};

use super::{Function, functions, lastgasp};

const ADDRESSES: usize = 10_000;

/// A function's linker name and its `file:line`, for each inlined call.
pub type Answer = Vec<(String, String)>;

pub fn answers(mut run: Run, binary: &Path, addresses: &[u64]) -> Vec<Answer> {
    let input = run.scratch().join("addresses");
    fs::write(&input, addresses.iter().map(|it| format!("{it:#x}\n")).collect::<String>()).unwrap();
    run.command.stdin(File::open(input).unwrap()).env_remove("DEBUGINFOD_URLS");
    let outcome = run.arg("-e").arg(binary).finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    let (mut lines, mut answers) = (outcome.stdout.lines(), Vec::<Answer>::new());
    while let Some(line) = lines.next() {
        if line.starts_with("0x") {
            answers.push(Vec::new());
        } else {
            let place = lines.next().unwrap().split(" (discriminator").next().unwrap();
            answers.last_mut().unwrap().push((line.to_owned(), place.replace(":?", ":0")));
        }
    }
    assert_eq!(answers.len(), addresses.len());
    answers
}

/// Why the two answers may differ, or `None` if they may not.
fn explain(
    address: u64,
    ours: &Answer,
    theirs: &Answer,
    by_name: &HashMap<&str, Vec<&Function>>,
) -> Option<&'static str> {
    let holds = |name: &str| {
        let mut functions = by_name.get(name).into_iter().flatten();
        functions.any(|it| (it.start..it.start + it.size.max(1)).contains(&address))
    };
    let mut verdict = (ours.len() == theirs.len()).then_some("the same")?;
    for (depth, ((name, place), (their_name, their_place))) in ours.iter().zip(theirs).enumerate() {
        let is_outermost = depth + 1 == ours.len();
        if place != their_place && repeats_directory(place, their_place) {
            verdict = "it writes a relative directory twice";
        } else if place != their_place {
            // It takes a bare file name from the symbol table, where there is no line.
            (place == "??:0" && their_place.ends_with(":0") && !their_place.contains('/'))
                .then_some(())?;
            verdict = "it adds a file name from the symbol table";
        }
        verdict = match () {
            _ if name == their_name => verdict,
            _ if name.split('.').next() == their_name.split('.').next() => "a suffix such as .cold",
            _ if is_outermost && holds(name) && holds(their_name) => "two names for one function",
            _ if is_outermost && name == "??" && !holds(their_name) => {
                "it names a neighbour or a label"
            }
            _ if is_outermost && holds(name) && their_name == "??" => {
                "it misses a debug file's symbol"
            }
            _ if their_name.starts_with("__GI_") && name != "??" => "it uses glibc's internal name",
            _ => return None,
        };
    }
    Some(verdict)
}

/// Whether `./io/read.c:1` became `./io/./io/read.c:1`.
fn repeats_directory(ours: &str, theirs: &str) -> bool {
    theirs.strip_suffix(ours).is_some_and(|extra| ours.starts_with(extra))
}

/// `symbols` is the file with the full symbol table.
fn compare(binary: &Path, symbols: &Path) {
    let Some(llvm) = hosts::tool("llvm-symbolizer") else { return };
    let functions = functions(symbols);
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for function in &functions {
        let plain = function.name.split('@').next().unwrap();
        by_name.entry(plain).or_default().push(function);
        by_name.entry(&function.name).or_default().push(function);
    }
    // Some addresses fall past a function's end, into padding.
    let mut random = Random(8);
    let pick = |_| {
        let function = &functions[random.below(functions.len())];
        function.start + random.word() % (function.size + 4)
    };
    let addresses: Vec<_> = (0..ADDRESSES).map(pick).collect();

    let ours = answers(lastgasp("symbolize").arg("-afi"), binary, &addresses);
    let llvm = Run::new(llvm).args(["--output-style=GNU", "--no-demangle", "--inlines", "-a"]);
    let theirs = answers(llvm, binary, &addresses);
    let (mut counts, mut unexplained) = (BTreeMap::<_, usize>::new(), Vec::new());
    for ((&address, ours), theirs) in addresses.iter().zip(&ours).zip(&theirs) {
        match explain(address, ours, theirs, &by_name) {
            Some(verdict) => *counts.entry(verdict).or_default() += 1,
            None => unexplained.push(format!("{address:#x}\n  {ours:?}\n  {theirs:?}")),
        }
    }
    let with_lines = ours.iter().filter(|answer| !answer[0].1.ends_with(":0")).count();
    println!("{}: {with_lines} with lines, {counts:#?}", binary.display());
    let examples = unexplained[..unexplained.len().min(8)].join("\n");
    assert!(unexplained.is_empty(), "{} unexplained, such as\n{examples}", unexplained.len());
    assert!(ours.iter().filter(|answer| answer[0].0 != "??").count() > ADDRESSES / 2);
}

/// The file in `dir` whose name starts with `prefix` and ends with `suffix`.
fn file_in(dir: &Path, prefix: &str, suffix: &str) -> PathBuf {
    let mut names =
        fs::read_dir(dir).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    dir.join(names.find(|name| name.starts_with(prefix) && name.ends_with(suffix)).unwrap())
}

fn printed(program: &str, flag: &str) -> PathBuf {
    build::succeed(Command::new(program).arg(flag)).trim().into()
}

#[test]
fn rustc() {
    let driver =
        file_in(&printed("rustc", "--print=sysroot").join("lib"), "librustc_driver", ".so");
    compare(&driver, &driver);
}

#[test]
fn rust_standard_library() {
    let library = file_in(&printed("rustc", "--print=target-libdir"), "libstd", ".so");
    compare(&library, &library);
}

#[test]
fn the_beam() {
    let Some(_) = hosts::installed("otp29", "erl") else { return };
    let erts = file_in(&hosts::prefixes().join("otp29/lib/erlang"), "erts-", "");
    compare(&erts.join("bin/beam.smp"), &erts.join("bin/beam.smp"));
}

/// The C library and its debug file.
pub fn glibc() -> Option<(PathBuf, PathBuf)> {
    let libc = printed("cc", "-print-file-name=libc.so.6");
    let id = super::Workshop::empty().build_id(libc.to_str().unwrap());
    let debug = PathBuf::from(format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]));
    debug.exists().then_some((libc, debug)).or_else(|| hosts::skip("libc6-dbg is not installed"))
}

#[test]
fn glibc_with_its_debug_file() {
    let Some((libc, debug)) = glibc() else { return };
    compare(&libc, &debug);
}
