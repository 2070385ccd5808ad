//! What the reporter makes of stripped, compressed and replaced files, and what `show` adds.

use std::fs;
use std::path::Path;

use harness::{Ending, Outcome, Run, build};
use serde_json::Value;

use super::{Workshop, debuginfod, lastgasp};

const FAULTING: &str = "victim::deaths::store_cell";

/// A copy of the victim, as `script` leaves it.
fn victim(script: &str) -> Workshop {
    let shop = Workshop::empty();
    shop.sh(&format!("cp '{}' victim; mkdir kept\n{script}", build::fixture("victim").display()));
    shop
}

fn crash(shop: &Workshop) -> Run {
    Run::new(shop.path("victim")).args(["init", "null_write"])
}

fn show(dump: &Path) -> Run {
    lastgasp("show").arg("--json").arg(dump)
}

fn json(run: Run) -> Value {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[track_caller]
fn assert_has_the_line(report: &Value) {
    let source =
        fs::read_to_string(build::root().join("tests/support/victim/src/deaths.rs")).unwrap();
    let line = source.lines().position(|line| line.ends_with("The faulting line.")).unwrap() + 1;
    let top = &report["threads"][0]["frames"][0];
    assert_eq!(
        (&top["function"], &top["line"]),
        (&FAULTING.into(), &line.into()),
        "{}",
        report["missing"]
    );
    assert!(!report["missing"].to_string().contains("in victim"), "{}", report["missing"]);
}

#[track_caller]
fn assert_unnamed(outcome: &Outcome, reason: &str) {
    let report = outcome.report();
    assert_eq!(report.frames()[0]["function"], Value::Null);
    assert_eq!(report.frames()[0]["module"], "victim");
    assert!(report.missing().contains(reason), "{}", report.missing());
}

#[test]
fn a_stripped_build_is_named_afterwards_from_its_own_debug_file_only() {
    let shop = victim("objcopy --only-keep-debug victim kept/victim.debug; strip victim");
    let (url, requests) =
        debuginfod::serve("200 OK", fs::read(shop.path("kept/victim.debug")).unwrap());
    let outcome = crash(&shop).env("DEBUGINFOD_URLS", &url).finish();
    assert_unnamed(&outcome, r#"debug = "line-tables-only""#);
    assert_eq!(requests.try_iter().count(), 0, "the reporter used the network");

    // As on another machine: the dump alone, and something else at the executable's path.
    let dump = shop.path("alone.dmp");
    fs::copy(outcome.report().dump(), &dump).unwrap();
    shop.sh("mkdir wrong; cp /bin/true victim; cp /bin/true wrong/victim.debug");
    assert_has_the_line(&json(show(&dump).arg("--symbols").arg(shop.path("kept"))));
    let fetching = show(&dump).env("DEBUGINFOD_CACHE_PATH", shop.path("cache"));
    assert_has_the_line(&json(fetching.env("DEBUGINFOD_URLS", &url)));

    let refused = json(show(&dump).arg("--symbols").arg(shop.path("wrong")));
    assert_eq!(refused["threads"][0]["frames"][0]["function"], Value::Null);
    let missing = refused["missing"].to_string();
    assert!(missing.contains("wrong/victim.debug was not used, because its build id"), "{missing}");
}

#[test]
fn the_reporter_follows_a_debug_link_to_a_compressed_file() {
    let shop = victim(
        "objcopy --only-keep-debug --compress-debug-sections=zlib victim linked
         objcopy -S --add-gnu-debuglink=linked victim",
    );
    assert_has_the_line(&crash(&shop).finish().report().json);
}

#[test]
fn zstd_is_left_to_show_and_the_report_says_so() {
    let outcome = crash(&victim("objcopy --compress-debug-sections=zstd victim")).finish();
    let report = outcome.report();
    assert_eq!(report.functions()[0], "victim::deaths::update_table");
    assert!(report.missing().contains("only `lastgasp show` reads"), "{}", report.missing());
}

#[test]
fn without_a_build_id_only_the_mapped_file_is_believed() {
    let shop = victim("objcopy -R .note.gnu.build-id victim");
    let report = crash(&shop).finish();
    assert_has_the_line(&report.report().json);

    let shop =
        victim("objcopy -R .note.gnu.build-id victim kept/victim; strip kept/victim -o victim");
    let outcome = crash(&shop).finish();
    let shown = json(show(&outcome.report().dump()).arg("--symbols").arg(shop.path("kept")));
    assert_eq!(shown["threads"][0]["frames"][0]["function"], Value::Null);
    assert!(shown["missing"].to_string().contains("no build id"), "{}", shown["missing"]);
}

#[test]
fn glibcs_names_come_at_once_and_its_lines_from_show() {
    let Some(_) = super::agreement::glibc() else { return };
    let shop = victim("");
    let outcome = crash(&shop).finish();
    let start = |report: &Value| {
        let mut frames = report["threads"][0]["frames"].as_array().unwrap().iter();
        frames.find(|frame| frame["function"] == "__libc_start_call_main").unwrap()["line"].clone()
    };
    assert_eq!(start(&outcome.report().json), Value::Null);
    assert!(!outcome.report().missing().contains("libc"), "{}", outcome.report().missing());
    assert!(start(&json(show(&outcome.report().dir))).is_u64());
}
