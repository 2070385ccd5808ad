//! Judges what `init` left in an arm64 guest. scripts/test-aarch64 boots that, and then runs this.

use std::path::{Path, PathBuf};
use std::{env, fs};

use harness::{Ending, Report, Run, build, hosts};
use serde_json::Value;

/// A path in the directory that the script works in.
fn guest(path: &str) -> PathBuf {
    let dir = env::var_os("LASTGASP_TEST_GUEST_DIR").expect("scripts/test-aarch64 runs this test");
    Path::new(&dir).join(path)
}

fn text(case: &str, file: &str) -> String {
    fs::read_to_string(guest("out").join(case).join(file)).expect(case)
}

/// The one report of a case, whose status is as the guest's shell saw it.
#[track_caller]
fn report(case: &str, signal: i32) -> Report {
    let (status, errors) = (text(case, "status"), text(case, "stderr"));
    assert_eq!(status.trim(), (128 + signal).to_string(), "{case}: {errors}");
    let mut reports = Report::all_in(&guest("out").join(case).join("reports"));
    assert_eq!(reports.len(), 1, "{case}: {errors}");
    reports.remove(0)
}

fn segfault(case: &str) -> Report {
    report(case, libc::SIGSEGV)
}

fn output(run: Run) -> String {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    outcome.stdout
}

#[test]
fn the_guest_has_what_the_cases_need() {
    let (facts, pages) = (text("kernel", "stdout"), env::var("LASTGASP_TEST_PAGES").unwrap());
    for wanted in [" paca ", " sve ", " mte ", &format!(" {} kB", pages.trim_end_matches('k'))] {
        assert!(facts.contains(wanted), "no{wanted} in {facts}");
    }
}

#[test]
fn signed_frames_are_exact_wherever_the_fault_is() {
    let cases = [
        ("leaf", "in_leaf", "write to 0x18, near null"),
        ("body", "in_body", "write to 0x18, near null"),
        ("prologue", "in_prologue", "write to 0x18, near null"),
        ("epilogue", "in_epilogue", "read from 0x18, near null"),
        ("tagged", "in_leaf", "write to 0x18, near null"),
        ("tag_mismatch", "in_leaf", "whose memory tag is not the pointer's"),
        ("null_call", "", "execute at 0x0"),
        ("forged_return", "", "failed authentication"),
    ];
    for (case, innermost, message) in cases {
        let report = segfault(case);
        assert_eq!(report.functions()[..4], [innermost, "caller", case, "main"]);
        assert!(report.message().contains(message), "{}", report.summary);
        assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);
    }
}

#[test]
fn a_signal_frame_is_crossed_in_the_vdso() {
    let report = segfault("in_handler");
    report.assert_calls(&["in_leaf", "caller", "on_signal", "interrupted", "main"]);
    assert_eq!(report.frames()[3]["module"], "[vdso]", "{}", report.summary);
    assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);
}

#[test]
fn the_largest_sve_signal_frame_fits() {
    let overflow = segfault("sve_overflow");
    assert_eq!(overflow.kind(), "stack_overflow");
    overflow.assert_calls(&["recurse", "caller", "overflow_thread"]);
    assert_eq!(text("sve_recovery", "status"), "0\n");
    assert!(Report::all_in(&guest("out/sve_recovery/reports")).is_empty());
}

#[test]
fn running_out_of_memory_is_reported() {
    let refused = report("refused", libc::SIGABRT);
    assert_eq!(refused.kind(), "out_of_memory");
    refused.frame("ask_for");
    let killed = report("killed", libc::SIGKILL);
    assert_eq!(killed.kind(), "memory_pressure");
    killed.frame("grow_without_end");
}

#[test]
#[ignore = "needs scripts/test-aarch64 --full"]
fn a_nif_crash_has_the_frames_that_the_beam_itself_gives() {
    for nif in ["on_normal", "on_dirty_cpu", "on_dirty_io"] {
        let (report, printed) = (segfault(nif), text(nif, "stdout"));
        let expected: Vec<_> = printed.lines().filter_map(|it| it.strip_prefix("frame ")).collect();
        assert!(expected.len() >= 4, "{printed}");
        assert_eq!(harness::beam::erlang_frames(&report), expected, "{}", report.summary);
        assert_eq!(report.frames()[0]["module"], "libcrashy.so");
        assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);
    }
    for place in ["normal", "dirty_cpu", "dirty_io"] {
        assert_eq!(segfault(&format!("overflow_{place}")).kind(), "stack_overflow");
    }
}

/// `deaths.c` fills the registers of two threads: one faults, and ptrace stops the other.
#[test]
fn other_readers_see_the_same_registers() {
    let (Some(stackwalk), Some(lldb)) = (hosts::tool("minidump-stackwalk"), hosts::tool("lldb"))
    else {
        return;
    };
    let report = segfault("registers");
    let walked = output(Run::new(stackwalk).arg(report.dump()));
    assert!(walked.contains("Crash address: 0x0000000000000018"), "{walked}");
    let each_thread = (1..=report.threads().len()).flat_map(|number| {
        ["-o", &format!("thread select {number}"), "-o", "register read"].map(String::from)
    });
    let debugged = output(Run::new(lldb).args(["-b", "-c"]).arg(report.dump()).args(each_thread));
    for (reader, listing) in [("minidump-stackwalk", walked), ("lldb", debugged)] {
        for number in (1..=28).filter(|number| ![8, 18].contains(number)) {
            let line = format!("x{number} = {:#018x}", 0x1000 + number);
            assert!(listing.matches(&line).count() >= 2, "{reader} lacks {line}:\n{listing}");
        }
        for thread in report.threads() {
            let pc = thread["frames"][0]["address"].as_str().unwrap().trim_start_matches("0x");
            assert!(listing.contains(&format!("pc = 0x{pc:0>16}")), "{reader}:\n{listing}");
        }
    }
}

/// Containers of another architecture run this way. It has no ptrace.
#[test]
fn qemu_user_is_unharmed_and_gets_a_report() {
    let Some(emulator) = hosts::tool("qemu-aarch64") else { return };
    let run = |steps: &[&str]| {
        let run = Run::new(&emulator).arg("-L").arg(hosts::prefixes().join("aarch64/root"));
        run.arg(guest("files/fixtures/victim")).args(steps).finish()
    };
    assert_eq!(run(&["init"]).ending, Ending::Exit(0));
    let outcome = run(&["init", "null_write"]);
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV), "{}", outcome.stderr);
    assert_eq!(outcome.report().kind(), "segfault");
}

/// A copy of the dump without our own streams, so that a reader has to unwind it.
fn bare_dump(report: &Report) -> PathBuf {
    let mut bytes = fs::read(report.dump()).unwrap();
    let word = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
    let (count, directory) = (word(8), word(12));
    let entries = bytes[directory..].chunks_exact_mut(12).take(count);
    let ours = entries.filter(|entry| entry[2..4] == [0x47, 0x4c]);
    assert_ne!(ours.map(|entry| entry.fill(0)).count(), 0);
    let path = report.dir.with_file_name("bare.dmp");
    fs::write(&path, bytes).unwrap();
    path
}

#[track_caller]
fn assert_unwinds_alike(report: &Report, show: Run) {
    let shown: Value =
        serde_json::from_str(&output(show.arg("--json").arg(bare_dump(report)))).unwrap();
    let threads = shown["threads"].as_array().unwrap();
    let crashed = threads.iter().find(|thread| thread["crashed"] == true).unwrap();
    let essentials = |frames: &[Value]| -> Vec<_> {
        let calls = frames.iter().filter(|frame| frame["inlined"] == false);
        calls.map(|frame| ["address", "module", "guess"].map(|key| frame[key].clone())).collect()
    };
    let frames = crashed["frames"].as_array().unwrap();
    assert_eq!(essentials(frames), essentials(report.frames()));
    assert_eq!(frames[0]["function"], report.frames()[0]["function"]);
}

#[test]
fn this_machine_unwinds_an_aarch64_dump() {
    for case in ["leaf", "prologue", "epilogue", "null_call", "in_handler", "null_write"] {
        let show = Run::new(env!("CARGO_BIN_EXE_lastgasp")).arg("show");
        let show = show.arg("--symbols").arg(guest("files"));
        let libraries = hosts::prefixes().join("aarch64/root/lib");
        assert_unwinds_alike(&segfault(case), show.arg("--symbols").arg(libraries));
    }
}

#[test]
#[ignore = "needs scripts/test-aarch64 --full"]
fn an_aarch64_machine_unwinds_a_dump_from_this_one() {
    let Some(emulator) = hosts::tool("qemu-aarch64") else { return };
    let outcome = Run::new(build::fixture("victim")).args(["init", "null_write"]).finish();
    let show = Run::new(emulator).arg("-L").arg(hosts::prefixes().join("aarch64/root"));
    assert_unwinds_alike(
        &outcome.report(),
        show.arg(guest("build/aarch64-unknown-linux-gnu/release/lastgasp")).arg("show"),
    );
}
