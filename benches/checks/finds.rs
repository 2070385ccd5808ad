//! Runs each bug under each tool, on the stock VM.
//!
//! ASan and valgrind get `+Mea min`, which sends the VM's allocations to `malloc`, where they see them.

use std::path::Path;
use std::process::Command;

use harness::beam::Beam;
use harness::build;

use crate::bugs::{BUGS, Bug, RETURN, checked, compile};

pub fn print(beam: &Beam) {
    let plain = compile("bugs.cpp", "bugs.so", &[]);
    let rebuilt = compile("bugs.cpp", "bugs_asan.so", &["-fsanitize=address"]);
    let runtime = build::succeed(Command::new("c++").arg("-print-file-name=libasan.so"));
    let valgrind = crate::under_valgrind(beam);
    println!("\n| Bug | lastgasp | ASan | valgrind |\n|---|---|---|---|");
    for bug in BUGS {
        let asan = bug.run(beam, &rebuilt).args(["+Mea", "min"]).env("LD_PRELOAD", runtime.trim());
        let asan = asan.env("ASAN_OPTIONS", "detect_leaks=0:use_sigaltstack=0").finish().stderr;
        // The JIT's stacks look like errors to it, and after a thousand it would show no more.
        let memcheck = bug.run(&valgrind, &plain).env("VALGRIND_OPTS", "--error-limit=no");
        let memcheck = memcheck.args(["+Mea", "min"]).finish().stderr;
        let asan = verdict(asan.split("ERROR: AddressSanitizer").skip(1), "\n\n", &["bugs.cpp"]);
        // Some of those are on the stacks of honest calls in the same file.
        let guilty = [": touch", ": drop(", ": delete_array("];
        let memcheck = verdict(memcheck.split("== \n"), " Address 0x", &guilty);
        println!("| {} | {} | {asan} | {memcheck} |", bug.kind, ours(bug, beam, &plain));
    }
}

fn ours(bug: &Bug, beam: &Beam, library: &Path) -> &'static str {
    let reports = checked(bug.run(beam, library), "on").finish().reports();
    match reports.first().filter(|report| report.kind() == "memory_error") {
        None => "missed",
        Some(report) if !report.message().contains(", found when") => "line",
        Some(_) if bug.stops_in == RETURN => "NIF's return",
        Some(report) if report.message().ends_with("sent") => "`enif_send`",
        Some(_) => "`free`",
    }
}

/// An error counts if its own stack, which ends at `end`, has one of `guilty`.
fn verdict<'a>(errors: impl Iterator<Item = &'a str>, end: &str, guilty: &[&str]) -> &'static str {
    let mut stacks = errors.filter_map(|error| error.split(end).next());
    if stacks.any(|stack| guilty.iter().any(|it| stack.contains(it))) { "line" } else { "missed" }
}
