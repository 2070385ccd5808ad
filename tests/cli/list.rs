//! `lastgasp list`, and how `show` picks a report.

use super::*;

#[test]
fn reports_are_grouped_by_signature_with_the_newest_group_first() {
    let dir = harness::tempdir().unwrap();
    for (second, function) in (1..).zip(["often", "often", "once", "often", "often"]) {
        store(dir.path(), second, minimal_report("segfault", function));
    }
    let list = || lastgasp("list").env("LASTGASP_DIR", dir.path());
    let expected = "\
segfault: trouble in often
  in often at src/lib.rs:14 [libmy_nif.so]
  4 reports, first 2026-03-04 05:06:01, last 2026-03-04 05:06:05 UTC, signature often
  20260304T050605.000000Z-4711
  20260304T050604.000000Z-4711
  20260304T050602.000000Z-4711
  (1 older: see --all)

segfault: trouble in once
  in once at src/lib.rs:14 [libmy_nif.so]
  1 report, at 2026-03-04 05:06:03 UTC, signature once
  20260304T050603.000000Z-4711
";
    assert_eq!(succeed(list()).stdout, expected);
    assert_has(&succeed(list().arg("--all")).stdout, &["20260304T050601"]);
    let entries = as_json(list());
    let counts: Vec<_> = entries.as_array().unwrap().iter().map(|entry| &entry["count"]).collect();
    assert_eq!(counts, [4, 4, 1, 4, 4]);
    assert_eq!(entries[0]["first_seen"], entries[4]["time"]);
    assert_eq!(entries[2]["frame"]["function"], "once");

    let shown = |run: Run| as_json(run.env("LASTGASP_DIR", dir.path()))["time"].clone();
    assert_eq!(shown(lastgasp("show")), entries[0]["time"]);
    assert_eq!(shown(show(dir.path())), entries[0]["time"]);
    assert_eq!(shown(show(entries[2]["id"].as_str().unwrap())), entries[2]["time"]);
}

#[test]
fn a_bad_report_does_not_hide_the_others() {
    let dir = harness::tempdir().unwrap();
    let reports =
        [1, 2, 3, 4].map(|second| store(dir.path(), second, minimal_report("panic", "fine")));
    fs::write(reports[1].join("report.json"), "{\"format\":").unwrap();
    fs::write(reports[2].join("report.json"), "{\"format\": 9}").unwrap();
    fs::remove_file(reports[3].join("report.json")).unwrap();
    fs::write(dir.path().join("notes.txt"), "not a report").unwrap();
    let outcome = succeed(lastgasp("list").arg(dir.path()));
    assert_has(&outcome.stdout, &["1 report", "trouble in fine"]);
    assert_has(&outcome.stderr, &["cut off", "format 9", "T050604"]);
    assert_eq!(outcome.stderr.lines().count(), 3);
}

#[test]
fn the_directory_of_one_report_lists_that_report() {
    let dir = harness::tempdir().unwrap();
    let report = store(dir.path(), 1, minimal_report("abort", "f"));
    let mut run = lastgasp("list").arg(".");
    run.command.current_dir(report);
    assert_eq!(as_json(run)[0]["id"], "20260304T050601.000000Z-4711");
}

#[test]
fn having_no_reports_is_no_failure() {
    assert_has(&succeed(lastgasp("list")).stderr, &["no reports in"]);
    assert_eq!(as_json(lastgasp("list")), json!([]));
}
