//! What is found, and what the report says of it.

use std::path::PathBuf;

use harness::beam::{Beam, fact};
use harness::{Ending, Run, build, hosts};

use crate::bugs::{BUGS, FIXTURES, RETURN, checked, compile, plugin, with_nif, workshop};
use crate::{assert_error, assert_related, buggy_nif, honest_nif, related};

fn each_bug_is_found(beam: Option<Beam>) {
    let Some(beam) = beam else { return };
    for bug in BUGS {
        let outcome = checked(bug.run(&beam, buggy_nif()), "on").finish();
        assert!(matches!(outcome.ending, Ending::Signal(_)), "{}: {outcome:?}", bug.kind);
        let report = outcome.report();
        assert_error(&report, bug.message);
        let head = report.summary.split("\n\n").next().unwrap();
        assert!(head.contains(bug.stops_in) && head.contains(RETURN), "{}", report.summary);
        assert_related(&report, "allocated", "bugs.cpp");
        assert_related(&report, "allocated", "erlang_process");
        if report.message().contains(" that ") {
            assert_related(&report, "freed", "bugs.cpp");
        }
        assert!(!head.contains("related stacks") && head.lines().count() <= 14, "{head}");
        let is_crowded = bug.steps.starts_with("crowded");
        assert_eq!(report.missing().contains("no guard page"), is_crowded, "{}", report.summary);
    }
}

#[test]
fn each_bug_is_found_on_the_oldest_vm() {
    each_bug_is_found(Beam::system());
}

#[test]
fn each_bug_is_found_on_the_newest_vm() {
    each_bug_is_found(Beam::otp(29));
}

#[test]
fn each_stack_has_its_own_process() {
    for beam in Beam::oldest_and_newest() {
        let scene = "heap_scenes:steps([allocate, release]), \
            io:format(\"~p ~p\", [whereis(allocate), whereis(release)]), heap_scenes:steps([write])";
        let outcome = checked(with_nif(&beam, buggy_nif(), scene), "on").finish();
        let (report, (maker, dropper)) =
            (outcome.report(), outcome.stdout.split_once(' ').unwrap());
        for (role, function, pid) in [("allocated", "make", maker), ("freed", "drop", dropper)] {
            assert_related(&report, role, pid);
            let innermost = related(&report, role)["frames"][0]["function"].as_str().unwrap();
            assert!(innermost.starts_with(function), "{}", report.summary);
        }
        let head = report.summary.split("\n\n").next().unwrap();
        for process in [format!("by {maker} allocate"), format!("by {dropper} release")] {
            assert!(head.contains(&process), "{}", report.summary);
        }
        assert_eq!(fact(&report, "registered_name"), Some("write"));
    }
}

#[test]
fn off_finds_nothing_and_a_sample_finds_a_frequent_bug() {
    for beam in Beam::oldest_and_newest() {
        let run = |mode| {
            checked(with_nif(&beam, buggy_nif(), "heap_scenes:steps([overflow_often])"), mode)
                .finish()
        };
        assert_eq!(run("Off").ending, Ending::Exit(0));
        let report = run(" Sample\r").report();
        assert_error(&report, "read 0 bytes past a block of 256 bytes");
        assert_related(&report, "allocated", "erlang_process");
    }
}

#[test]
fn a_stack_in_an_unloaded_library_is_not_misnamed() {
    let Some(beam) = Beam::system() else { return };
    let run = with_nif(&beam, honest_nif(), "heap_scenes:step(load_and_unload, 1)");
    let report = checked(run, "on").finish().report();
    assert_error(&report, "use after free");
    assert_related(&report, "allocated", "in a library that has been unloaded");
}

#[test]
fn a_rust_nif_checks_itself() {
    let library = workshop().join("rust_nif.so");
    let flags = ["--crate-type=cdylib", "-O", "-Cdebuginfo=line-tables-only"];
    build::link_rust(&format!("{FIXTURES}/rust_nif.rs"), "lastgasp", &library, &flags);
    let preloads = [PathBuf::new(), compile("old_loader.c", "old_loader.so", &[])];
    for (beam, preload) in Beam::oldest_and_newest().into_iter().zip(preloads.iter().rev()) {
        let scene = "heap_scenes:step(read, 0), erlang:display(fine), heap_scenes:step(read, 1)";
        let outcome = with_nif(&beam, &library, scene).env("LD_PRELOAD", preload).finish();
        let report = outcome.report();
        assert!(outcome.stdout.contains("fine"), "{}", report.summary);
        assert_error(&report, "stale pointer: read 0 bytes into a block of 256 bytes");
        assert_related(&report, "allocated", "make");
        assert_related(&report, "freed", "reserve");
    }
}

#[test]
fn an_overflow_in_leans_ffi_is_found() {
    let Some(lean) = hosts::installed("lean", "lean") else { return };
    let run = Run::new(lean).env("LASTGASP_CHECK", "on");
    let source = "@[extern \"guest_overflow\", export guest_overflow] opaque ffi : Nat → Nat\n\
        #eval ffi 255\n#eval ffi 264\n";
    std::fs::write(run.scratch().join("Test.lean"), source).unwrap();
    let library = format!("--load-dynlib={}", compile("guest.c", "libffi.so", &[]).display());
    let run = run.args([&library, &format!("--plugin={}", plugin().display()), "Test.lean"]);
    let report = run.finish().report();
    assert_error(&report, "write 8 bytes past a block of 256 bytes");
    report.assert_calls(&["guest_overflow"]);
    assert_related(&report, "allocated", "guest_make");
}
