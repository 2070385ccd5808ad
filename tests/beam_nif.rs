//! A Rustler NIF dies on real VMs.

use std::fs;
use std::process::Command;

use harness::beam::{Beam, fact, nif_path};
use harness::{Ending, Outcome, Report, build, hosts};
use libc::{SIGABRT, SIGBUS, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

fn die(beam: &Beam, way: &str, place: &str) -> Outcome {
    beam.eval(&format!("crashy:die({way}, {place})")).finish()
}

fn line_of(text: &str) -> usize {
    let source = include_str!("../examples/nif/src/ways.rs");
    1 + source.lines().position(|line| line.contains(text)).unwrap()
}

#[test]
fn a_null_write_in_an_inlined_function_gives_its_line_and_callers() {
    for beam in Beam::oldest_and_newest() {
        let outcome = die(&beam, "null_write", "normal");
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Signal(SIGSEGV), "segfault"));
        assert_eq!(report.message(), "write to 0x18, near null");
        let expected = [
            ("store_cell", "(*row).cell = value", true),
            ("crashy::ways::null_write", "store_cell(row, 42)", false),
            ("crashy::ways::die", "=> null_write()", false),
        ];
        for (frame, (function, text, inlined)) in report.frames().iter().zip(expected) {
            assert!(frame["function"].as_str().unwrap().ends_with(function), "{}", report.summary);
            assert!(frame["file"].as_str().unwrap().ends_with("src/ways.rs"));
            assert_eq!(
                (&frame["line"], &frame["inlined"]),
                (&line_of(text).into(), &inlined.into())
            );
        }
        report.assert_calls(&["crashy::ways::die", "on_normal", "crashy:die/2"]);
        assert!(outcome.stderr.contains("store_cell"), "{}", outcome.stderr);
    }
}

#[test]
fn minidump_stackwalk_and_lldb_agree_on_the_thread_and_address() {
    let (Some(stackwalk), Some(lldb)) = (hosts::tool("minidump-stackwalk"), hosts::tool("lldb"))
    else {
        return;
    };
    for beam in Beam::oldest_and_newest() {
        let outcome = die(&beam, "null_write", "dirty_cpu");
        let report = outcome.report();
        let thread = report.crashed()["id"].as_u64().unwrap();
        let number = |text: &serde_json::Value| {
            u64::from_str_radix(&text.as_str().unwrap()[2..], 16).unwrap()
        };
        let pc = number(&report.frames()[0]["address"]);

        let walked = build::succeed(Command::new(&stackwalk).arg("--json").arg(report.dump()));
        let walked: serde_json::Value = serde_json::from_str(&walked).unwrap();
        assert_eq!(number(&walked["crash_info"]["address"]), 0x18);
        assert_eq!(walked["crashing_thread"]["thread_id"], thread);
        assert_eq!(number(&walked["crashing_thread"]["frames"][0]["offset"]), pc);

        let mut debugger = Command::new(&lldb);
        debugger
            .args(["--batch", "--no-lldbinit", "-o", "thread info", "--core"])
            .arg(report.dump());
        let seen = build::succeed(&mut debugger);
        assert!(seen.contains(&format!("tid = {thread}, {pc:#018x}")), "{seen}");
    }
}

#[test]
fn overflow_is_reported_on_every_scheduler_and_on_a_spawned_thread() {
    for beam in Beam::oldest_and_newest() {
        for place in ["normal", "dirty_cpu", "dirty_io", "own_thread"] {
            let outcome = die(&beam, "overflow", place);
            let report = outcome.report();
            assert_eq!(
                (outcome.ending, report.kind()),
                (Ending::Signal(SIGSEGV), "stack_overflow")
            );
            let repeats = report.frames().iter().filter_map(|frame| frame["repeat"].as_u64());
            assert!(repeats.max() > Some(500), "{}", report.summary);
            report.assert_calls(&["crashy::ways::overflow", "crashy::ways::die"]);
            assert_eq!(report.functions().contains(&"crashy:die/2"), place != "own_thread");
        }
    }
}

#[test]
fn each_other_way_to_die_is_named() {
    let Some(beam) = Beam::otp(29) else { return };
    let ways = [
        ("null_call", "dirty_io", SIGSEGV, "segfault", "0x0", "null_call"),
        ("past_end_of_file", "normal", SIGBUS, "bus_error", "past the end", "past_end_of_file"),
        ("double_free", "dirty_cpu", SIGABRT, "abort", "double free", "double_free"),
        ("illegal_instruction", "normal", SIGILL, "illegal_instruction", "", "illegal_instruction"),
        ("breakpoint", "dirty_cpu", SIGTRAP, "trap", "", "raise"),
        ("forbidden_call", "dirty_io", SIGSYS, "bad_syscall", "", "raise"),
        #[cfg(target_arch = "x86_64")]
        ("division_by_zero", "normal", libc::SIGFPE, "arithmetic", "", "division_by_zero"),
        ("failed_assert", "normal", SIGABRT, "abort", "rows > 0", "failed_assert"),
        ("abort", "normal", SIGABRT, "abort", "", "die"),
        ("fatal_panic", "normal", SIGABRT, "panic", "the index is out of date", "fatal_panic"),
        ("huge_allocation", "dirty_io", SIGABRT, "out_of_memory", "", "die"),
    ];
    for (way, place, signal, kind, message, function) in ways {
        let outcome = die(&beam, way, place);
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Signal(signal), kind), "{way}");
        assert!(report.message().contains(message), "{}", report.summary);
        report.assert_calls(&[&format!("crashy::ways::{function}"), "crashy:die/2"]);
    }
}

#[test]
fn a_panic_that_rustler_catches_leaves_no_report() {
    for beam in Beam::oldest_and_newest() {
        let caught = "[{'EXIT', {nif_panicked, _}} = (catch crashy:die(caught_panic, Place)) \
            || Place <- [normal, dirty_cpu, dirty_io]]";
        let outcome = beam.eval(caught).finish();
        assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(0), 0), "{outcome:?}");
        assert_eq!(outcome.stderr.matches("Rustler catches this").count(), 3);
    }
}

/// Runs `script` with `Library` bound to the second NIF's path, and `Copy` to that of a copy.
fn with_second(beam: &Beam, script: &str) -> Outcome {
    let library = nif_path(&build::fixture("libsecond_nif.so"));
    let copy = "Copy = \"./copy\", {ok, _} = file:copy(Library ++ \".so\", \"copy.so\")";
    let outcome = beam.eval(&format!("Library = {library:?}, {copy}, {script}")).finish();
    assert_eq!(outcome.ending, Ending::Signal(SIGSEGV), "{outcome:?}");
    outcome
}

#[track_caller]
fn assert_whole(report: &Report, function: &str, nif: &str) {
    assert!(report.frame(function)["line"].is_u64(), "{}", report.summary);
    assert_eq!(fact(report, "nif"), Some(nif), "{}", report.summary);
}

#[test]
fn the_vms_allocator_as_global_allocator_changes_nothing() {
    for beam in Beam::oldest_and_newest() {
        let report = with_second(&beam, "ok = second:load(Library), second:crash(0)").report();
        assert_whole(&report, "second_nif::crash", "second:crash/1");
    }
}

#[test]
fn two_nifs_leave_one_report_with_the_annotations_of_both() {
    for beam in Beam::oldest_and_newest() {
        let first = "crashy:ping(), ok = second:load(Library), second:crash(0)";
        let second = "ok = second:load(Library), crashy:die(null_write, dirty_io)";
        let orders = [
            (first, "second_nif::crash", "second:crash/1"),
            (second, "store_cell", "crashy:on_dirty_io/1"),
        ];
        for (script, function, nif) in orders {
            let report = with_second(&beam, script).report();
            assert_whole(&report, function, nif);
            assert_eq!(report.json["annotations"]["example"], "crashy");
            assert_eq!(report.json["annotations"]["second"], "loaded");
        }
    }
}

#[test]
fn purging_the_nif_that_installed_the_handlers_leaves_them_working() {
    for beam in Beam::oldest_and_newest() {
        let purge =
            "crashy:ping(), true = code:delete(crashy), code:purge(crashy), timer:sleep(50)";
        let report =
            with_second(&beam, &format!("{purge}, ok = second:load(Library), second:crash(0)"))
                .report();
        assert_whole(&report, "second_nif::crash", "second:crash/1");
        let report =
            with_second(&beam, &format!("{purge}, crashy:die(overflow, dirty_cpu)")).report();
        assert_whole(&report, "overflow", "crashy:on_dirty_cpu/1");
    }
}

#[test]
fn a_hot_upgrade_to_another_file_is_reported_with_that_files_names() {
    for beam in Beam::oldest_and_newest() {
        let upgrade = "ok = second:load(Library), {module, _} = code:load_file(second), \
            ok = second:load(Copy), code:purge(second), timer:sleep(50), second:crash(0)";
        let report = with_second(&beam, upgrade).report();
        assert_whole(&report, "second_nif::crash", "second:crash/1");
        assert_eq!(report.frame("second_nif::crash")["module"], "copy.so");
        assert_eq!(report.json["annotations"]["upgraded"], "yes");
    }
}

#[test]
fn the_cookie_is_in_no_file_of_a_report_unless_the_command_line_is_asked_for() {
    for beam in Beam::oldest_and_newest() {
        let files_with_cookie = |keep| {
            let run =
                beam.eval("crashy:die(null_write, normal)").args(["-setcookie", "OATMEALRAISIN"]);
            let run = run.args([
                "-sname",
                "named@localhost",
                "-start_epmd",
                "false",
                "-dist_listen",
                "false",
            ]);
            let run =
                run.env("RELEASE_COOKIE", "OATMEALRAISIN").env("LASTGASP_KEEP_COMMAND_LINE", keep);
            let outcome = run.finish();
            let files = fs::read_dir(outcome.report().dir).unwrap().flatten();
            let has_cookie = |mut bytes: Vec<u8>| {
                // A minidump's strings are UTF-16.
                bytes.retain(|&byte| byte != 0);
                bytes.windows(7).any(|text| text == b"OATMEAL")
            };
            files.filter(|file| has_cookie(fs::read(file.path()).unwrap())).count()
        };
        assert_eq!(files_with_cookie("no"), 0);
        assert!(files_with_cookie("yes") >= 2);
    }
}
