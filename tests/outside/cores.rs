//! `lastgasp show` with the core files of the kernel, gdb and qemu-user.

use std::fs;
use std::process::Command;

use harness::{Run, build, hosts};
use serde_json::Value;

use crate::*;

fn missing(report: &Value) -> String {
    report["missing"].to_string()
}

/// A copy of the fixture that the test may delete or replace.
fn own_copy(way: &str) -> Run {
    Run::new("sh").args(["-c", "cp $0 app && exec ./app $1"]).arg(fixture()).arg(way)
}

#[test]
fn each_death_reads_as_it_does_from_inside() {
    let ways =
        "null_write null_read null_call on_thread divide trap assert double_free handled overflow";
    for way in ways.split(' ') {
        let Some((_outcome, core)) = kernel_core(program(way)) else { return };
        let with_us = preloaded(program(way)).finish();
        let (outside, inside) = (shown(&core), with_us.report());
        let words = |message: &str| {
            let is_address = |word: &&str| word.starts_with("0x") && word.len() > 10;
            message.split(' ').filter(|word| !is_address(word)).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(outside["kind"], inside.kind(), "{way}");
        assert_eq!(words(outside["message"].as_str().unwrap()), words(inside.message()));
        assert_eq!(outside["signature"], inside.json["signature"], "{way}");
        // Which instruction of a frame meets the guard page depends on where the stack began.
        if way != "overflow" {
            assert_eq!(frames(&outside["threads"][0]), frames(&shown(&inside.dir)["threads"][0]));
        }
    }
}

#[test]
fn gdb_writes_one_of_a_crash_too() {
    let Some(gdb) = hosts::tool("gdb") else { return };
    for (way, kind, function) in
        [("on_thread", "segfault", "store_cell"), ("overflow", "stack_overflow", "descend")]
    {
        let run =
            Run::new(&gdb).args(["-batch", "-nx", "-ex", "run", "-ex", "gcore core", "--args"]);
        let outcome = succeed(run.arg(fixture()).arg(way).env("DEBUGINFOD_URLS", ""));
        let report = shown(&outcome.scratch.path().join("core"));
        assert_eq!(report["kind"], kind);
        assert_eq!(thread_in(&report, function)["crashed"], true);
    }
}

#[test]
fn a_deadlock_is_found_in_a_core_of_a_live_process_and_of_a_killed_one() {
    let (running, pid) = start_asleep(with_cores(program("deadlock")));
    let Some(core) = gcore(&running, pid) else { return };
    let report = shown(&core);
    assert_eq!(report["kind"], "snapshot");
    assert_deadlock(&report);
    fs::remove_file(core).unwrap();
    settle(&running, pid, "S");
    build::succeed(Command::new("kill").args(["-QUIT", &pid.to_string()]));
    settle(&running, pid, "Z");
    let outcome = running.finish();
    let Some(core) = outcome.core() else { return };
    let report = shown(&core);
    assert!(report["message"].as_str().unwrap().starts_with("SIGQUIT sent by process"));
    assert_deadlock(&report);
}

#[test]
fn secrets_stay_in_the_core() {
    let Some((_outcome, core)) = kernel_core(program("fail_with_secrets")) else { return };
    for form in ["--json", "--all-threads"] {
        let text = succeed(lastgasp("show").arg(&core).arg(form)).stdout;
        assert!(text.contains("Assertion `***"), "{text}");
        assert_no_secret(text.as_bytes());
    }
    let kept = succeed(lastgasp("show").arg(&core).env("LASTGASP_KEEP_COMMAND_LINE", "1"));
    assert!(kept.stdout.contains(&format!("outside fail_with_secrets {}", SECRETS[1])));

    // The end of the core is what tells which texts are secret.
    let file = fs::OpenOptions::new().write(true).open(&core).unwrap();
    file.set_len(file.metadata().unwrap().len() - 65536).unwrap();
    let report = shown(&core);
    assert_eq!(report["message"], "(withheld)");
    assert_no_secret(report.to_string().as_bytes());
}

#[test]
fn a_compressed_core_reads_as_the_plain_one_and_leaves_no_file() {
    let Some((outcome, core)) = kernel_core(program("on_thread")) else { return };
    let (plain, packed) = (shown(&core), outcome.scratch.path().join("packed"));
    for tool in ["zstd", "xz", "lz4"].into_iter().filter_map(hosts::tool) {
        let bytes = Command::new(tool).args(["-1", "-c"]).arg(&core).output().unwrap().stdout;
        harness::rewrite(&packed, &bytes);
        let whole = succeed(lastgasp("show").arg(&packed).arg("--json"));
        assert_eq!(serde_json::from_str::<Value>(&whole.stdout).unwrap(), plain);
        assert_eq!(fs::read_dir(whole.scratch.path()).unwrap().count(), 2, "beside its output");
        harness::rewrite(&packed, &bytes[..bytes.len() - 1000]);
        assert!(missing(&shown(&packed)).contains("the core file is cut off at"));
    }
    let no_room = lastgasp("show").arg(&packed).env("TMPDIR", "absent");
    assert_refused(no_room, &["cannot be unpacked in absent", "TMPDIR"]);
    let Some(zstd) = hosts::tool("zstd") else { return };
    harness::rewrite(&packed, Command::new(zstd).arg("-c").arg(fixture()).output().unwrap().stdout);
    assert_refused(lastgasp("show").arg(&packed), &["is not a core file"]);
}

#[test]
fn a_cut_off_core_gives_what_it_holds() {
    let Some((_outcome, core)) = kernel_core(program("on_thread")) else { return };
    let file = fs::OpenOptions::new().write(true).open(&core).unwrap();
    // The main thread's stack comes last, and the notes first.
    for (size, function) in
        [(file.metadata().unwrap().len() - 65536, "store_on_thread"), (65536, "store_cell")]
    {
        file.set_len(size).unwrap();
        let report = shown(&core);
        assert_eq!(report["message"], "write to 0x18, near null");
        assert_eq!(thread_in(&report, function)["crashed"], true);
        assert!(missing(&report).contains("the core file is cut off at"));
    }
    file.set_len(100).unwrap();
    assert_refused(lastgasp("show").arg(&core), &["cut off"]);
}

#[test]
fn a_lost_or_rebuilt_binary_is_named_and_can_be_supplied() {
    let Some((outcome, core)) = kernel_core(own_copy("null_write")) else { return };
    let (app, kept) = (outcome.scratch.path().join("app"), harness::tempdir().unwrap());
    fs::copy(&app, kept.path().join("any-name")).unwrap();
    let assert_named = |cause: &str| {
        let without = succeed(lastgasp("show").arg(&core));
        assert!(without.stderr.contains(&format!("/app: {cause}")), "{}", without.stderr);
        assert!(!without.stdout.contains("store_cell") && without.stdout.contains("app+0x"));
        let with = succeed(lastgasp("show").arg(&core).arg("--symbols").arg(kept.path()));
        assert!(with.stdout.contains("store_cell at ") && with.stderr.is_empty(), "{with:?}");
    };
    fs::remove_file(&app).unwrap();
    assert_named("not found on this machine");
    build::compile(SOURCE, &app, &["-O1"]);
    assert_named("the file here is another build");
}

#[test]
fn a_binary_without_a_build_id_is_known_by_its_first_page() {
    let run = Run::new("./app").arg("null_write");
    let app = run.scratch().join("app");
    build::compile(SOURCE, &app, &["-Wl,--build-id=none"]);
    let Some((_outcome, core)) = kernel_core(run) else { return };
    thread_in(&shown(&core), "store_cell");
    build::compile(SOURCE, &app, &["-Wl,--build-id=none", "-O1"]);
    assert!(missing(&shown(&core)).contains("another build"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn an_aarch64_core_is_read_on_this_machine() {
    const SYSTEM: &str = "/usr/aarch64-linux-gnu";
    let tools = hosts::tool("aarch64-linux-gnu-gcc").zip(hosts::tool("qemu-aarch64"));
    let Some((compiler, qemu)) = tools else { return };
    let dir = harness::tempdir().unwrap();
    let app = dir.path().join("app");
    let source = build::root().join(SOURCE);
    build::succeed(Command::new(compiler).args(["-O2", "-g"]).arg(source).arg("-o").arg(&app));
    for (way, message, function) in [
        ("on_thread", "write to 0x18, near null", "store_on_thread"),
        ("assert", "Assertion `balance > 0' failed", "check"),
        ("handled", "write to 0x18, near null", "store_cell"),
        ("overflow", "stack overflow", "descend"),
    ] {
        // With this filter, the kernel's core of qemu itself is small.
        let script = "echo 0 >/proc/self/coredump_filter && exec \"$@\"";
        let run = Run::new("sh").args(["-c", script, "sh"]).arg(&qemu).args(["-L", SYSTEM]);
        let outcome = with_cores(run.arg(&app).arg(way)).finish();
        let core = file_starting("qemu_app", outcome.scratch.path()).expect("qemu's core");
        let text = succeed(lastgasp("show").arg(core).args(["--json", "--symbols", SYSTEM])).stdout;
        let report: Value = serde_json::from_str(&text).unwrap();
        assert!(report["message"].as_str().unwrap().contains(message), "{way}: {text}");
        assert_eq!(thread_in(&report, function)["crashed"], true);
        assert_eq!(report["versions"]["cpu"], "aarch64");
    }
}

#[test]
fn a_damaged_core_gives_a_report_or_a_reason() {
    // With small stacks, and no debug info to read in each round.
    let run = Run::new("sh").args(["-c", "ulimit -s 64 && exec $0 on_thread"]).arg(fixture());
    let Some((_outcome, core)) = kernel_core(run) else { return };
    let mut whole = fs::read(&core).unwrap();
    for at in memchr::memmem::find_iter(&whole.clone(), b"GNU\0")
        .chain(memchr::memmem::find_iter(&whole.clone(), b"libc.so"))
    {
        whole[at] = b'X';
    }
    let mut reports = 0;
    harness::fuzz(60, |random| {
        let mut bytes = whole.clone();
        for _ in 0..=random.below(24) {
            // The headers and the notes come first.
            let end = *random.pick(&[64, 2048, 2048, 4096, 16 << 10, bytes.len()]);
            random.damage(&mut bytes[..end]);
        }
        let cut = random.below(4 * bytes.len()).max(1);
        bytes.truncate(cut);
        harness::rewrite(&core, bytes);
        let outcome = lastgasp("show").arg(&core).finish();
        let is_orderly = matches!(outcome.ending, Ending::Exit(0 | 1));
        assert!(is_orderly && !outcome.stderr.contains("panicked"), "{}", outcome.stderr);
        reports += usize::from(outcome.ending == Ending::Exit(0));
    });
    assert!(reports > 10, "only {reports} cores got past their headers");
}
