//! `LASTGASP_HEAP_PROFILE` weighs what guests hold.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use harness::beam::Beam;
use harness::{Cgroup, Report, Run, hosts};

use crate::bugs::{compile, plugin, profiled, with_nif};
use crate::{guest_library, honest_nif};

fn holding_nif() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        guest_library();
        compile("holders.cpp", "holders.so", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"])
    })
}

fn after(beam: &Beam, steps: &str) -> Run {
    let scene = format!("[heap_scenes:step(Step, 0) || Step <- [{steps}, snapshot]]");
    profiled(with_nif(beam, holding_nif(), &scene))
}

#[track_caller]
fn assert_near(bytes: u64, truth: u64, what: &str, report: &Report) {
    assert!(bytes.abs_diff(truth) < truth / 4, "{what}: {bytes} for {truth}\n{}", report.summary);
}

fn native(report: &Report, name: &str) -> u64 {
    let holders = report.json["memory"]["holders"].as_array().unwrap().iter();
    let named = holders.filter(|it| it["kind"] == "native" && it["name"] == name);
    named.map(|it| it["bytes"].as_u64().unwrap()).sum()
}

fn head(report: &Report) -> &str {
    report.summary.split("\n\n").next().unwrap()
}

#[test]
fn each_allocator_is_weighed_with_or_without_checks() {
    const EACH: u64 = 1000 << 14;
    let ways = "malloc calloc realloc strdup memalign new enif_alloc enif_realloc";
    for beam in Beam::oldest_and_newest() {
        for mode in ["off", "sample", "on"] {
            let report = after(&beam, "hold").env("LASTGASP_CHECK", mode).finish().report();
            for way in ways.split(' ') {
                assert_near(report.held_by(&format!("by_{way}")), EACH, way, &report);
            }
            let innermost = &report.json["memory"]["heap"][0]["frames"][0];
            assert_eq!(innermost["module"], "holders.so", "{}", report.summary);
            if mode != "on" {
                assert_near(native(&report, "holders.so"), 8 * EACH, mode, &report);
                assert!(native(&report, "enif_alloc and driver_alloc") < EACH, "counted twice");
            }
        }
    }
}

#[test]
fn a_block_that_anyone_gave_back_is_forgotten() {
    let Some(beam) = Beam::system() else { return };
    for mode in ["off", "on"] {
        let report = after(&beam, "give_back").env("LASTGASP_CHECK", mode).finish().report();
        assert_eq!(report.held_by("gives_back"), 0, "{}", report.summary);
    }
}

#[test]
fn it_is_off_by_default() {
    let Some(beam) = Beam::system() else { return };
    let report = after(&beam, "hold").env("LASTGASP_HEAP_PROFILE", "").finish().report();
    assert_eq!(report.held_by("by_malloc") + native(&report, "holders.so"), 0);
}

#[test]
fn honest_code_runs_as_before() {
    for beam in Beam::oldest_and_newest() {
        for mode in ["off", "sample", "on"] {
            let run = with_nif(&beam, honest_nif(), "heap_scenes:honest()");
            crate::honest::assert_clean(profiled(run).env("LASTGASP_CHECK", mode));
        }
    }
}

#[test]
fn a_stack_in_an_unloaded_library_is_not_misnamed() {
    let Some(beam) = Beam::system() else { return };
    let report = after(&beam, "leak_and_unload").finish().report();
    let innermost = &report.json["memory"]["heap"][0]["frames"][0];
    assert_eq!(innermost["note"], "in a library that has been unloaded", "{}", report.summary);
}

#[test]
fn the_head_names_the_library_and_the_line_that_leak() {
    let Some((beam, cgroup)) = Beam::system().zip(Cgroup::new(250)) else { return };
    let scene = "[begin heap_scenes:step(leak, 0), timer:sleep(5) end || _ <- lists:seq(1, 500)]";
    let report = cgroup.confine(profiled(with_nif(&beam, holding_nif(), scene))).finish().report();
    for part in ["native memory of holders.so", "from leak", "holders.cpp:"] {
        assert!(head(&report).contains(part), "no {part} in:\n{}", report.summary);
    }
}

#[test]
fn leans_ffi_is_blamed_only_for_what_it_holds() {
    let Some(lean) = hosts::installed("lean", "lean") else { return };
    let run = |commands: &str| {
        let run = Run::new(&lean).env("LASTGASP_HEAP_PROFILE", "on");
        let ffi = "@[extern \"guest_leak\", export guest_leak] opaque leak : Nat → Nat";
        std::fs::write(run.scratch().join("Test.lean"), format!("{ffi}\n{commands}\n")).unwrap();
        let library = format!("--load-dynlib={}", guest_library().display());
        let run = run.args([&library, &format!("--plugin={}", plugin().display()), "Test.lean"]);
        run.env("LASTGASP_MEMORY_LIMIT", "400M").finish().report()
    };
    let report = run("#eval leak 2000");
    assert!(head(&report).contains("from guest_make"), "{}", report.summary);
    assert!(native(&report, "libguest.so") > 150 << 20, "{}", report.summary);

    let report = run("#eval leak 8\n#eval (List.range 60000000).foldl (· + ·) 0");
    assert_near(report.held_by("guest_leak"), 8 << 20, "the FFI", &report);
    assert!(!head(&report).contains("guest"), "{}", report.summary);
}
