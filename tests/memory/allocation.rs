//! An allocation that the kernel refuses. Every process here is under an rlimit.

use super::*;

/// Runs `program` after `ulimit <option> 512 MiB`.
fn limited(option: &str, program: &Path, steps: &str) -> Run {
    let script = format!("ulimit {option} 524288 && exec \"$@\"");
    Run::new("sh").args(["-c", &script, "sh"]).arg(program).args(steps.split(' '))
}

#[track_caller]
fn out_of_memory(run: Run) -> Report {
    let outcome = run.finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (ABORTED, "out_of_memory"), "{}", report.summary);
    assert_eq!(report.json["memory"]["limit"]["bytes"], 512 * MIB, "{}", report.summary);
    report
}

#[test]
fn a_refused_allocation_names_the_caller_and_the_limit() {
    for (option, name) in [("-v", "RLIMIT_AS"), ("-d", "RLIMIT_DATA")] {
        for steps in ["ask=600", "exhaust"] {
            let report = out_of_memory(limited(option, &build::fixture("glutton"), steps));
            assert!(limit_name(&report).contains(name) && report.message().contains(name));
            assert!(report.frame("ask_for")["line"].is_u64());
        }
    }
}

#[test]
fn the_size_is_read_from_the_stack_of_a_program_without_our_allocator() {
    let scratch = harness::tempdir().unwrap();
    let program = scratch.path().join("refused");
    let source = build::root().join("tests/support/fixtures/refused.rs");
    // Link-time optimization leaves no trace of it, and nothing else may be taken for it.
    for (flag, size) in [("-Copt-level=0", Some(4 << 30)), ("-O", Some(4 << 30)), ("-Clto", None)] {
        build::succeed(Command::new("rustc").args([flag, "-o"]).arg(&program).arg(&source));
        let run = limited("-v", &program, "unhandled");
        let report = out_of_memory(run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so")));
        let found = report.json["memory"]["failed_allocation"].as_u64();
        assert!(found == size || found == Some(4 << 30), "{flag}: {}", report.summary);
    }
}

#[test]
fn with_no_reporter_show_still_finds_the_cause() {
    for (steps, kind) in [("ask=600", "out_of_memory"), ("try=600 abort", "abort")] {
        // Too few descriptors for a reporter.
        let outcome = limited("-n 9 && ulimit -v", &build::fixture("glutton"), steps).finish();
        assert_eq!(outcome.report().json["written_by"], "handler");
        let shown = lastgasp(&outcome.report_dir(), &["show", "--json"]);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap()["kind"], kind);
    }
}

#[test]
fn a_stripped_program_is_judged_alike() {
    let scratch = harness::tempdir().unwrap();
    let stripped = scratch.path().join("stripped");
    build::succeed(Command::new("strip").arg("-o").arg(&stripped).arg(build::fixture("glutton")));
    out_of_memory(limited("-v", &stripped, "ask=600"));
    assert_eq!(limited("-v", &stripped, "try=600 abort").finish().report().kind(), "abort");
}

#[test]
fn so_is_a_stripped_program_that_has_its_own_rust_runtime() {
    let scratch = harness::tempdir().unwrap();
    let program = scratch.path().join("refused");
    let mut rustc = Command::new("rustc");
    rustc.args(["-O", "-Cstrip=symbols", "-o"]).arg(&program);
    build::succeed(rustc.arg(build::root().join("tests/support/fixtures/refused.rs")));
    let run = |way| {
        limited("-v", &program, way).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"))
    };
    out_of_memory(run("unhandled"));
    assert_eq!(run("handled").finish().report().kind(), "abort");
}

#[test]
fn a_handled_failure_leaves_no_report_and_labels_no_later_crash() {
    let run = |steps| limited("-v", &build::fixture("glutton"), steps).finish();
    assert_ended_well(&run("try=600"));
    assert_eq!(run("try=600 abort").report().kind(), "abort");
    assert_eq!(run("try=600 segfault").report().kind(), "segfault");
}

#[test]
fn only_a_bad_alloc_still_in_flight_is_out_of_memory() {
    let scratch = harness::tempdir().unwrap();
    let program = scratch.path().join("bad_alloc");
    let run = |way| {
        limited("-v", &program, way).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"))
    };
    for flags in [&["-s", "-static-libstdc++"][..], &[]] {
        build::compile("tests/support/fixtures/bad_alloc.cpp", &program, flags);
        let report = out_of_memory(run("uncaught"));
        assert!(report.message().contains("bad_alloc"), "{}", report.message());
        if flags.is_empty() {
            report.frame("ask_for_too_much");
        }
        out_of_memory(run("handler"));
        for way in ["throw", "abort"] {
            assert_eq!(run(way).finish().report().kind(), "abort", "{way}");
        }
    }
}

#[test]
fn every_report_shows_what_is_resident() {
    let report = limited("-v", &build::fixture("glutton"), "take=100 segfault").finish().report();
    let memory = &report.json["memory"];
    let near_100 =
        |bytes: &serde_json::Value| (100..104).contains(&(bytes.as_u64().unwrap() / MIB));
    assert!(near_100(&memory["resident"]["anonymous"]), "{memory}");
    assert!(near_100(&memory["largest_mappings"][0]["size"]), "{memory}");
    assert!(memory["resident"]["file"].as_u64() > Some(0));
}
