//! Reports of real crashes, read here and as if on another machine.

use std::process::Command;

use harness::{Report, victim};

use super::*;

/// The frames outside system libraries, whose debug files this machine may or may not have.
fn own_frames(report: &Value) -> Vec<&Value> {
    let threads = report["threads"].as_array().unwrap();
    let frames = threads.iter().flat_map(|thread| thread["frames"].as_array().unwrap());
    frames.filter(|frame| frame["module"] == "libvictim.so" || frame["module"] == "host").collect()
}

/// The C host, with a library that has neither names nor lines.
fn stripped_host(steps: &str) -> Run {
    let run = victim::host(steps);
    let library = run.scratch().join("libvictim.so");
    fs::remove_file(&library).unwrap();
    build::succeed(
        Command::new("strip").arg(build::fixture("libvictim.so")).arg("-o").arg(library),
    );
    run
}

/// Leaves only `crash.dmp`, and none of the binaries.
fn ship_elsewhere(outcome: &Outcome, report: &Report) {
    let binaries = ["host", "libvictim.so"].map(|name| outcome.scratch.path().join(name));
    let files = ["report.json", "summary.txt"].map(|name| report.dir.join(name));
    binaries.iter().chain(&files).for_each(|file| fs::remove_file(file).unwrap());
}

/// A directory with the unstripped library, under another name.
fn symbols() -> harness::TempDir {
    let dir = harness::tempdir().unwrap();
    std::os::unix::fs::symlink(build::fixture("libvictim.so"), dir.path().join("kept")).unwrap();
    dir
}

#[test]
fn a_dump_alone_gives_the_same_report_without_the_binaries() {
    let mut reports = Vec::new();
    for death in
        ["null_write", "new_thread=mutual_overflow", "double_panic", "call_null", "snapshot=why"]
    {
        let steps = format!("load init annotate=a=b breadcrumb=c idle_threads=2 {death}");
        let outcome = victim::host(&steps).finish();
        let report = outcome.report();
        ship_elsewhere(&outcome, &report);
        let shown = as_json(show(&report.dir));
        assert_eq!(own_frames(&shown), own_frames(&report.json), "{death}");
        for field in
            ["kind", "message", "signature", "annotations", "breadcrumbs", "modules", "process"]
        {
            assert_eq!(shown[field], report.json[field], "{death}");
        }
        assert!(!shown["missing"].to_string().contains("not found"), "{}", shown["missing"]);
        reports.extend([shown, report.json]);
    }
    assert_fit_the_schema(&reports);
}

#[test]
fn symbols_name_a_stripped_build_from_the_dump_alone() {
    let outcome = stripped_host("load init null_write").finish();
    let report = outcome.report();
    assert_has(&report.summary, &["  In      libvictim.so+0x", "--symbols DIR"]);
    ship_elsewhere(&outcome, &report);

    let wrong = harness::tempdir().unwrap();
    fs::copy(victim::c_fixture("libplain.so"), wrong.path().join("libvictim.so")).unwrap();
    let refused = as_json(show(report.dump()).arg("--symbols").arg(wrong.path()));
    assert_eq!(functions(&refused)[0], "?");
    assert_has(
        &refused["missing"].to_string(),
        &["libvictim.so was not used, because its build id"],
    );

    let symbols = symbols();
    let named = as_json(show(report.dump()).arg("--symbols").arg(symbols.path()));
    let names = functions(&named).join(" ");
    // `take` is in the host, which is not here: its name is the one stored at the crash.
    assert_has(&names, &["store_cell victim::deaths::update_table", " take "]);
    assert_has(
        named["threads"][0]["frames"][0]["source"].as_str().unwrap(),
        &["The faulting line"],
    );
    assert!(!named["missing"].to_string().contains("libvictim"), "{}", named["missing"]);
    assert_eq!(named["signature"], report.json["signature"]);
}

#[test]
fn symbols_fold_the_panic_plumbing_that_a_stripped_build_could_not() {
    let outcome = stripped_host("load init panic=boom").finish();
    let text = succeed(show(outcome.report().dir).arg("--symbols").arg(symbols().path())).stdout;
    assert_has(&text, &["  In      victim::deaths::check_index at "]);
    assert!(!text.contains("panic_fmt"), "{text}");
}

#[test]
fn a_raw_record_is_finished_and_show_says_so() {
    let mut reports = Vec::new();
    for (death, function) in [("null_write", "update_table"), ("overflow", "descend")] {
        let host = victim::host("");
        let load = format!("load={}/libvictim.so", host.scratch().display());
        let outcome = host.args([&load, "init", "annotate=a=b", "deny=clone", death]).finish();
        let raw = outcome.report();
        assert_eq!(raw.json["written_by"], "handler");
        let shown = succeed(show(&raw.dir));
        assert_has(&shown.stderr, &["raw record"]);
        assert_has(&shown.stdout, &[function, "raw record", "a  b", "libvictim.so"]);
        assert_eq!(shown.stdout.contains("recursion, "), death == "overflow", "{}", shown.stdout);
        if death == "overflow" {
            assert_has(&shown.stdout, &["descend, at least ", "enter_recursion", "not counted"]);
        }
        let listed = as_json(lastgasp("list").arg(outcome.report_dir()));
        assert!(listed[0]["frame"]["function"].is_string(), "{listed}");

        fs::remove_file(outcome.scratch.path().join("libvictim.so")).unwrap();
        let elsewhere = as_json(show(&raw.dir));
        assert_eq!(
            elsewhere["threads"][0]["frames"][1]["guess"], false,
            "the handler's walk stands"
        );
        reports.extend([elsewhere, raw.json]);
    }
    assert_fit_the_schema(&reports);
}

#[test]
fn one_bug_has_one_signature_and_a_crash_loop_keeps_the_first_of_each() {
    let dir = harness::tempdir().unwrap();
    let crash = |steps: &str, padding: usize| {
        let run = victim::executable(steps).env("LASTGASP_DIR", dir.path());
        // The size of the environment moves the place in the cycle where the stack runs out.
        run.env("LASTGASP_MAX_REPORTS", "4").env("PADDING", "-".repeat(8 * padding)).finish().pid
    };
    let first = crash("init mutual_overflow", 0);
    let rare = crash("init null_write", 0);
    let repeats: Vec<_> = (1..6).map(|round| crash("init mutual_overflow", round)).collect();
    let last = crash("init on_thread=mutual_overflow", 0);

    let listed = as_json(lastgasp("list").arg(dir.path()));
    let column = |name| {
        listed.as_array().unwrap().iter().map(|entry| entry[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(column("pid"), [last, repeats[4], rare, first]);
    assert_eq!(column("count"), [3, 3, 1, 3]);
}

#[test]
fn list_tells_a_live_process_from_one_that_is_gone() {
    let mut run = victim::host("load init snapshot=why await_end_of_input");
    run.command.stdin(std::process::Stdio::piped());
    let running = run.start();
    running.wait_for_output("snapshot in");
    let dir = running.scratch().join("reports");
    let mut report = Report::all_in(&dir).remove(0).json;
    report["kind"] = json!("memory_pressure");
    store(&dir, 2, report.clone());
    report["process"]["instance"] = json!("an earlier process with the same id");
    store(&dir, 1, report);

    let states = || {
        let listed = as_json(lastgasp("list").arg(&dir));
        listed.as_array().unwrap().iter().map(|entry| entry["state"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(states(), ["running", "running", "killed"]);
    assert_has(&succeed(lastgasp("list").arg(&dir)).stdout, &["still running", "killed"]);
    let _ended = running.finish();
    assert_eq!(states(), ["ended", "killed", "killed"]);
}

#[test]
fn list_and_show_look_where_the_library_writes_by_default() {
    let home = harness::tempdir().unwrap();
    let by_default = |mut run: Run| {
        run.command.env_remove("LASTGASP_DIR").env_remove("XDG_STATE_HOME");
        run.env("HOME", home.path())
    };
    let pid = by_default(victim::executable("init abort")).finish().pid;
    let listed = as_json(by_default(lastgasp("list")));
    let ours =
        listed.as_array().unwrap().iter().find(|entry| entry["pid"] == pid).expect("a report");
    assert_eq!(as_json(by_default(show(ours["id"].as_str().unwrap())))["kind"], "abort");
}

#[test]
fn each_line_starts_at_the_margin_of_a_terminal_even_in_the_raw_mode_of_iex() {
    let Some(script) = hosts::tool("script") else { return };
    for mode in ["sane", "raw", "-onlcr"] {
        let command = format!("stty {mode} -echo; exec \"$VICTIM\" init null_write");
        let run = Run::new(&script).args(["-qec", &command, "/dev/null"]);
        let screen = run.env("VICTIM", build::fixture("victim")).finish().stdout;
        assert_has(&screen, &["near null\r\n  In ", "\r\n  Report "]);
    }
}

#[test]
fn one_damaged_file_of_a_report_is_named_and_the_other_is_shown() {
    for damaged in ["report.json", "crash.dmp"] {
        let outcome = victim::executable("init abort").finish();
        let dir = outcome.report().dir;
        fs::File::options().write(true).open(dir.join(damaged)).unwrap().set_len(100).unwrap();
        let shown = succeed(show(&dir));
        assert_has(&shown.stderr, &[damaged, "cut off"]);
        assert_has(&shown.stdout, &["give_up"]);
    }
}

/// Written by version 0.1.0 when a C NIF crashed on OTP 25. It is never to be made again: it stands for
/// the reports that users have kept.
#[test]
fn a_stored_report_of_format_1_still_opens() {
    let dir = build::root().join("tests/cli/format-1");
    let stored = Report::open(&dir);
    let wanted = ["store_cell", "merge", "index:update/1"];
    for path in [dir.clone(), stored.dump(), dir.join("report.json")] {
        let shown = as_json(show(&path));
        let found: Vec<_> =
            functions(&shown).into_iter().filter(|name| wanted.contains(name)).collect();
        assert_eq!(found, wanted, "{}", path.display());
        assert_eq!(shown["signature"], stored.json["signature"]);
    }
    let text = succeed(show(stored.dump())).stdout;
    assert_has(&text, &["write to 0x18, near null", "cells.c:", "index.erl:", "erlang process"]);
    assert_fit_the_schema(&[stored.json]);
}
