//! What `lastgasp::Allocator` adds to the reports of real processes, around real allocators.
#![cfg(backend = "linux")]

use harness::{Ending, Report, Run, build, hosts};

const MIB: u64 = 1 << 20;
const SIGABRT: Ending = Ending::Signal(libc::SIGABRT);

fn holder(scenario: &str) -> Run {
    Run::new(build::fixture("holder")).arg(scenario)
}

#[track_caller]
fn assert_holds(report: &Report, function: &str, truth: u64) {
    let held = report.held_by(function);
    assert!(
        held.abs_diff(truth) <= truth / 10,
        "{function}: {held}, not {truth}\n{}",
        report.summary
    );
}

#[track_caller]
fn assert_known_mix(report: &Report) {
    assert_holds(report, "hold_small", 96 * MIB);
    assert_eq!(report.held_by("hold_large"), 48 * MIB);
    assert_eq!(report.held_by("let_go"), 0);
    let top = report.json["memory"]["heap"][0]["frames"].to_string();
    assert!(top.contains("hold_small") && top.contains("hold.rs"), "{top}");
    assert!(!top.contains("watch/allocator") && !top.contains("__rust_alloc"), "{top}");
    assert!(report.summary.contains("hold_small"), "{}", report.summary);
}

#[test]
fn holders_are_named_and_weighed_around_each_allocator() {
    let libraries = [
        ("system", None),
        ("jemalloc", Some("libjemalloc.so.2")),
        ("mimalloc", Some("libmimalloc.so.2")),
    ];
    for (name, library) in libraries {
        let Some(preload) = library.map_or(Some("".into()), hosts::library) else { continue };
        let outcome = holder("mix").env("LD_PRELOAD", preload).finish();
        assert_eq!((outcome.ending, outcome.stdout.trim()), (SIGABRT, name));
        assert_known_mix(&outcome.report());
    }
}

#[test]
fn holders_are_named_and_weighed_around_rustlers_allocator() {
    let Some((erl, erlc)) = hosts::tool("erl").zip(hosts::tool("erlc")) else { return };
    let nif = build::fixture("libholder_nif.so").with_extension("");
    // The profile of guests sees the same blocks, which must not count twice.
    for preload in [None, Some(build::fixture("liblastgasp_plugin.so"))] {
        let run = Run::new(&erl).args(["-noshell", "-s", "holder", "main"]).env("HOLDER_NIF", &nif);
        let source = build::root().join("tests/support/fixtures/holder.erl");
        build::succeed(std::process::Command::new(&erlc).arg(source).current_dir(run.scratch()));
        let outcome = match preload {
            Some(plugin) => {
                run.env("LD_PRELOAD", plugin).env("LASTGASP_HEAP_PROFILE", "on").finish()
            }
            None => run.finish(),
        };
        assert_eq!(outcome.ending, SIGABRT, "{}", outcome.stderr);
        assert_known_mix(&outcome.report());
    }
}

#[test]
fn blocks_may_be_freed_by_other_threads_and_allocated_by_dying_ones() {
    let outcome = holder("threads").finish();
    let report = outcome.report();
    assert_holds(&report, "hold_small", 64 * MIB);
    assert!(report.held_by("") - report.held_by("hold_small") < 8 * MIB, "{}", report.summary);
}

#[test]
fn a_holder_with_a_thousand_deep_stacks_comes_first_in_a_report_of_bounded_size() {
    let outcome = holder("paths").env("LASTGASP_MAX_DUMP_SIZE", "256K").finish();
    let report = outcome.report();
    assert_holds(&report, "hold_small", 64 * MIB);
    assert!(
        report.json["memory"]["heap"][0]["bytes"].as_u64() > Some(32 * MIB),
        "{}",
        report.summary
    );
    let size = |name| report.dir.join(name).metadata().unwrap().len();
    assert!(size("crash.dmp") <= 256 << 10 && size("report.json") < 2 * MIB);
}

#[test]
fn a_forked_child_allocates_whatever_its_parent_held() {
    let outcome = holder("fork").finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
}

#[test]
fn a_buffer_that_could_not_grow_is_the_holder_and_the_size_is_exact() {
    let outcome = holder("outgrow").finish();
    let report = outcome.report();
    assert_eq!(report.kind(), "out_of_memory");
    assert_eq!(report.json["memory"]["failed_allocation"], (1u64 << 60) + 12_345);
    assert_eq!(report.held_by("outgrow"), 64 * MIB);
}

#[test]
fn a_failure_that_was_handled_is_not_blamed_for_a_later_crash() {
    let outcome = holder("handled").finish();
    let report = outcome.report();
    assert_eq!(report.kind(), "abort");
    assert!(report.json["memory"]["failed_allocation"].is_null());
}

#[test]
fn the_tables_cost_no_memory_until_they_are_used() {
    let status = holder("rest").finish().stdout;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let kib: u64 = line.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kib < 512, "the whole process has {kib} KiB");
}

#[cfg(feature = "cli")]
mod command_line {
    use std::process::Command;

    use super::*;

    fn lastgasp() -> Command {
        Command::new(env!("CARGO_BIN_EXE_lastgasp"))
    }

    #[test]
    fn heap_shows_the_growth_between_two_reports() {
        let outcome = holder("grow").finish();
        let reports = outcome.reports();
        let top = build::succeed(lastgasp().arg("heap").env("LASTGASP_DIR", outcome.report_dir()));
        assert!(top.lines().nth(3).unwrap().contains("hold_small"), "{top}");
        let mut growth = lastgasp();
        growth
            .arg("heap")
            .arg(reports[1].dump())
            .arg("--base")
            .arg(reports[0].dir.join("report.json"));
        let svg = build::succeed(growth.args(["--format", "svg"]));
        assert!(svg.contains("hold_large (50,331,648 bytes"), "{svg}");
    }

    #[test]
    fn a_stripped_programs_profile_is_named_afterwards() {
        let Some(strip) = hosts::tool("strip") else { return };
        let dir = harness::tempdir().unwrap();
        let (whole, stripped) = (build::fixture("holder"), dir.path().join("holder"));
        build::succeed(Command::new(strip).arg(&whole).arg("-o").arg(&stripped));
        let outcome = Run::new(stripped).arg("mix").finish();
        let report = outcome.report();
        assert_eq!(report.held_by("hold_large"), 0);

        for command in ["heap", "show"] {
            let text = build::succeed(
                lastgasp().arg(command).arg(report.dump()).arg("--symbols").arg(&whole),
            );
            assert!(
                text.lines().any(|line| line.contains("hold_large") && line.contains("hold.rs")),
                "{text}"
            );
        }
    }
}
