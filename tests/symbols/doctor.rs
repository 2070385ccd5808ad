//! `lastgasp doctor` on libraries with one fault each, and on machines with one.

use std::fs;

use harness::{Cgroup, Ending, Outcome, Run, build, hosts};

use super::{LASTGASP, Workshop, lastgasp};

/// The subjects of the lines that say FIX, checked against the exit status.
pub fn faults(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.stdout.lines().filter_map(|line| line.strip_prefix("  FIX  "));
    let faults: Vec<_> = lines.map(|line| line[..15].trim()).collect();
    assert_eq!(outcome.ending, Ending::Exit((!faults.is_empty()).into()), "{outcome:?}");
    faults
}

pub fn examine(shop: &Workshop, arguments: &[&str]) -> Outcome {
    let mut run = lastgasp("doctor").args(arguments);
    run.command.current_dir(&shop.dir);
    run.finish()
}

#[test]
fn a_library_built_as_the_readme_says_passes_and_nothing_is_left_behind() {
    let outcome = lastgasp("doctor").arg(build::fixture("libvictim.so")).finish();
    assert_eq!(faults(&outcome), [""; 0], "{}", outcome.stdout);
    for subject in ["lastgasp", "directory", "reporter", "ptrace", "memory"] {
        assert!(outcome.stdout.contains(&format!("  ok   {subject}")), "{}", outcome.stdout);
    }
    assert!(!outcome.report_dir().exists());
}

#[test]
fn each_fault_of_a_c_library_comes_with_its_fix() {
    for (flags, expected, fix) in [
        ("", &["lastgasp"][..], "LD_PRELOAD"),
        ("-Wl,--build-id=none", &["build id", "lastgasp"], "-Wl,--build-id"),
        ("-g0", &["line tables", "lastgasp"], "-g"),
        ("-s", &["symbol table", "line tables", "lastgasp"], "--symbols"),
        (
            "-g0 -fno-asynchronous-unwind-tables -fno-unwind-tables",
            &["unwind tables", "line tables", "lastgasp"],
            "-fasynchronous-unwind-tables",
        ),
    ] {
        let outcome = examine(&Workshop::new_unaimed("gcc", flags), &["lib.so"]);
        assert_eq!(faults(&outcome), expected, "{flags}: {}", outcome.stdout);
        assert!(outcome.stdout.contains(fix), "{}", outcome.stdout);
    }
}

#[test]
fn the_standard_librarys_tables_do_not_vouch_for_a_rust_library() {
    let shop = Workshop::empty();
    shop.sh(
        r#"rustc --edition 2024 -O --crate-type cdylib "$ROOT"/tests/support/fixtures/symbols.rs -o lib.so \
        -C panic=abort -C force-unwind-tables=no"#,
    );
    let outcome = examine(&shop, &["lib.so"]);
    assert_eq!(faults(&outcome), ["unwind tables", "line tables", "lastgasp"]);
    for fix in [
        "[profile.release]",
        r#"debug = "line-tables-only""#,
        "force-unwind-tables=yes",
        "cargo add",
    ] {
        assert!(outcome.stdout.contains(fix), "{}", outcome.stdout);
    }
}

#[test]
fn a_debug_file_makes_up_for_stripping_and_is_not_itself_a_library() {
    let shop = super::finding::stripped("");
    let outcome = examine(&shop, &["lib.so", "--symbols", "kept/debug"]);
    assert_eq!(faults(&outcome), ["lastgasp"]);
    let outcome = examine(&shop, &["kept/debug"]);
    assert_eq!(outcome.ending, Ending::Exit(1));
    assert!(outcome.stderr.contains("kept/debug: it is a debug file"), "{}", outcome.stderr);
}

#[test]
fn a_bad_directory_or_setting_is_named() {
    let shop = Workshop::empty();
    fs::write(shop.path("file"), "").unwrap();
    let below_file = shop.path("file/reports").display().to_string();
    for (name, value, subject, said) in [
        ("LASTGASP_DIR", below_file.as_str(), "directory", "Not a directory"),
        ("LASTGASP_DISABLE", "Yes", "settings", "LASTGASP_DISABLE is on"),
        ("LASTGASP_DEADLINE", "soon", "settings", "LASTGASP_DEADLINE"),
    ] {
        let outcome = lastgasp("doctor").env(name, value).finish();
        assert_eq!(faults(&outcome), [subject]);
        assert!(outcome.stdout.contains(said), "{}", outcome.stdout);
    }
}

#[test]
fn the_trial_notices_when_ptrace_is_taken() {
    let Some(strace) = hosts::tool("strace") else { return };
    let outcome = Run::new(strace).args(["-fo", "trace", LASTGASP, "doctor"]).finish();
    assert_eq!(faults(&outcome), [""; 0]);
    assert!(outcome.stdout.contains("  note ptrace"), "{}", outcome.stdout);
    assert!(outcome.stdout.contains("without the debugger"), "{}", outcome.stdout);
}

#[test]
fn memory_limits_are_named() {
    let limited =
        Run::new("sh").args(["-c", "ulimit -v 524288; exec \"$0\" doctor", LASTGASP]).finish();
    assert!(limited.stdout.contains("RLIMIT_AS (ulimit -v), 512"), "{limited:?}");
    let unwatched = lastgasp("doctor").env("LASTGASP_WATCH_MEMORY", "off").finish();
    assert!(unwatched.stdout.contains("Unset LASTGASP_WATCH_MEMORY"), "{unwatched:?}");
    let capped = lastgasp("doctor").env("LASTGASP_MEMORY_LIMIT", "500m").finish();
    assert!(capped.stdout.contains("LASTGASP_MEMORY_LIMIT, 500 MiB"), "{capped:?}");

    let Some(cgroup) = Cgroup::new(256) else { return };
    let confined = cgroup.confine(lastgasp("doctor")).finish();
    let line = confined.stdout.lines().find(|line| line.starts_with("  ok   memory")).unwrap();
    assert!(line.contains("cgroup") && line.contains(", 256"), "{line}");
}
