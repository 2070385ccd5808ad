//! Minidumps that lastgasp did not write.

use std::fs::File;
use std::process::Command;

use minidump_writer::CrashContextExt;
use minidump_writer::crash_context::CrashContext;
use minidump_writer::minidump_writer::MinidumpWriterConfig;
use object::{Object, ObjectSymbol};

use super::fake_dump::{ARM64, BASE, FakeDump, LINUX, MACOS, X86_64};
use super::*;

const SOURCE: &str = "tests/support/fixtures/dumped.c";

/// Builds `dir/dumped` and has minidump-writer dump it, as a crash or on request.
pub fn dump_by_minidump_writer(dir: &Path, as_crash: bool) -> PathBuf {
    build::compile(SOURCE, &dir.join("dumped"), &["-Wl,--build-id"]);
    let mut running = Run::new(dir.join("dumped")).start();
    running.wait_for_output("ready");
    let pid = running.child.id() as i32;
    let mut writer = MinidumpWriterConfig::new(pid, pid);
    if as_crash {
        writer.set_crash_context(crash_context(
            pid,
            &fs::read(running.scratch().join("context")).unwrap(),
        ));
    }
    let dump = dir.join("theirs.dmp");
    writer.write(&mut File::create(&dump).unwrap()).unwrap();
    running.child.kill().unwrap();
    running.child.wait().unwrap();
    dump
}

fn crash_context(pid: i32, saved: &[u8]) -> CrashContextExt {
    let word = |index: usize| u64::from_ne_bytes(saved[8 * index..][..8].try_into().unwrap());
    // SAFETY: the type is plain data, for which zero is valid.
    let mut inner: CrashContext = unsafe { std::mem::zeroed() };
    let context = &saved[24..][..size_of_val(&inner.context).min(saved.len() - 24)];
    // SAFETY: `context` is no longer than the field, which is laid out as the kernel's is.
    unsafe { (&raw mut inner.context).cast::<u8>().copy_from(context.as_ptr(), context.len()) };
    (inner.siginfo.ssi_signo, inner.siginfo.ssi_code) = (word(0) as u32, word(1) as i32);
    (inner.siginfo.ssi_addr, inner.pid, inner.tid) = (word(2), pid, pid);
    CrashContextExt { inner }
}

#[test]
fn a_crash_dumped_by_minidump_writer_is_unwound_and_named() {
    let dir = harness::tempdir().unwrap();
    let dump = dump_by_minidump_writer(dir.path(), true);
    let report = as_json(show(&dump));
    assert_eq!(report["kind"], "segfault");
    assert_eq!(functions(&report)[..3], ["store_cell", "fill_row", "main"]);
    assert_eq!(report["threads"].as_array().unwrap().len(), 2);
    assert_eq!(report["process"]["id"], report["threads"][0]["id"]);
    assert!(!report.to_string().contains("XDG_STATE_HOME"), "the environment stays in the dump");
    let text = succeed(show(&dump)).stdout;
    assert_has(
        &text,
        &[
            "access to 0x18, near null",
            "dumped.c:4",
            ">    4 |     return cells[6] = 1;",
            "     5 | }",
        ],
    );
    assert_fit_the_schema(&[report]);

    if let Some(stackwalk) = hosts::tool("minidump-stackwalk") {
        let theirs = build::succeed(Command::new(stackwalk).arg("--json").arg(&dump));
        let (theirs, ours): (Value, _) =
            (serde_json::from_str(&theirs).unwrap(), as_json(show(&dump)));
        let number =
            |value: &Value| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap();
        let registers = theirs["crashing_thread"]["frames"][0]["registers"].as_object().unwrap();
        for (name, value) in registers {
            assert_eq!(number(value), number(&ours["threads"][0]["registers"][name]), "{name}");
        }
    }
}

#[test]
fn symbols_are_found_by_build_id_and_a_wrong_file_is_refused_by_name() {
    let dir = harness::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    let dump = dump_by_minidump_writer(dir.path(), true);
    for name in ["right", "wrong"] {
        fs::create_dir(path(name)).unwrap();
    }
    fs::rename(path("dumped"), path("right/any name")).unwrap();
    build::compile(SOURCE, &path("wrong/dumped"), &["-O1", "-Wl,--build-id"]);

    let refused = as_json(show(&dump).arg("--symbols").arg(path("wrong")));
    assert_eq!(functions(&refused)[0], "?");
    assert_has(&refused["missing"].to_string(), &["wrong/dumped was not used", "build id"]);
    let found = as_json(show(&dump).env("HOME", dir.path()).arg("--symbols=~/right"));
    assert_eq!(functions(&found)[..3], ["store_cell", "fill_row", "main"]);
}

#[test]
fn a_dump_that_was_asked_for_is_a_snapshot() {
    let dir = harness::tempdir().unwrap();
    let report = as_json(show(dump_by_minidump_writer(dir.path(), false)));
    assert_eq!((&report["kind"], &report["signal"]), (&json!("snapshot"), &Value::Null));
    assert!(functions(&report).contains(&"fill_row"), "{:?}", functions(&report));
}

#[test]
fn both_systems_and_both_architectures_open_with_their_real_binaries() {
    let Some(clang) = hosts::tool("clang") else { return };
    let targets = [
        ("aarch64-linux-gnu", LINUX, ARM64),
        ("x86_64-apple-macos11", MACOS, X86_64),
        ("arm64-apple-macos11", MACOS, ARM64),
    ];
    for (target, os, cpu) in targets {
        let dir = harness::tempdir().unwrap();
        let library = dir.path().join("cells");
        let mut command = Command::new(&clang);
        command.args([
            "-target",
            target,
            "-O2",
            "-g",
            "-ffreestanding",
            "-funwind-tables",
            "-nostdlib",
        ]);
        command
            .args(["-fno-omit-frame-pointer", "-shared", "-fuse-ld=lld"])
            .args((os == LINUX).then_some("-Wl,--build-id"));
        command.args((os == MACOS).then_some("-mlinker-version=700"));
        build::succeed(command.arg(build::root().join(SOURCE)).arg("-o").arg(&library));

        let bytes = fs::read(&library).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let address = |name| {
            let is_it =
                |symbol: &object::Symbol| symbol.name().unwrap().trim_start_matches('_') == name;
            BASE + file.symbols().filter(ObjectSymbol::is_global).find(is_it).unwrap().address()
        };
        let uuid = file.mach_uuid().unwrap().map(Vec::from);
        let fake = FakeDump {
            pc: address("store_cell"),
            // Past the saving of the frame pointer, and the call.
            return_address: address("fill_row") + if cpu == ARM64 { 12 } else { 9 },
            build_id: uuid.or(file.build_id().unwrap().map(Vec::from)).unwrap(),
            ..FakeDump::segfault(os, cpu)
        };
        let dump = dir.path().join("crash.dmp");
        fs::write(&dump, fake.bytes()).unwrap();

        let report = as_json(show(dir.path()).arg("--symbols").arg(dir.path()));
        assert!(functions(&report).starts_with(&["store_cell", "fill_row"]), "{report:#}");
        assert_eq!(report["threads"][0]["frames"][0]["line"], 3, "{target}");
        assert_eq!(
            (&report["kind"], &report["signal"]["address"]),
            (&json!("segfault"), &json!("0x18"))
        );
    }
}

#[test]
fn mach_exceptions_become_kinds() {
    let dir = harness::tempdir().unwrap();
    let kinds = [
        ((1, 10), "bus_error"),
        ((2, 1), "illegal_instruction"),
        ((3, 1), "arithmetic"),
        ((5, 0x1_0002), "abort"),
        ((6, 1), "trap"),
        ((12, 0), "abort"),
        ((0x4350_7378, 0), "snapshot"),
    ];
    for ((exception, code), kind) in kinds {
        let fake =
            FakeDump { exception: (exception, code, BASE), ..FakeDump::segfault(MACOS, ARM64) };
        fs::write(dir.path().join("crash.dmp"), fake.bytes()).unwrap();
        assert_eq!(as_json(show(dir.path()))["kind"], kind, "{exception:#x}");
    }
}

fn shown(fake: &FakeDump) -> (Value, String) {
    let dir = harness::tempdir().unwrap();
    fs::write(dir.path().join("crash.dmp"), fake.bytes()).unwrap();
    (as_json(show(dir.path())), succeed(show(dir.path())).stdout)
}

#[test]
fn crashpads_annotations_without_keys_are_kept_in_order() {
    let notes = ["abort() called", "größe: 3", "abort() called"];
    let (report, text) =
        shown(&FakeDump { list_annotations: notes.into(), ..FakeDump::segfault(MACOS, ARM64) });
    let expected = json!({ "note 1": notes[0], "note 2": notes[1], "note 3": notes[2] });
    assert_eq!(report["annotations"], expected);
    assert_has(&text, &notes);
}

#[test]
fn apples_libraries_get_no_advice_for_linux() {
    let (for_linux, for_macos) = ("DEBUGINFOD_URLS", "that release of macOS");
    for (os, path, advice, other) in [
        (MACOS, "/usr/lib/system/libsystem_kernel.dylib", for_macos, for_linux),
        (MACOS, "/usr/lib/dyld", for_macos, for_linux),
        (MACOS, "/System/Library/Frameworks/AppKit.framework/AppKit", for_macos, for_linux),
        (LINUX, "/usr/lib/libgone.so.1", for_linux, for_macos),
    ] {
        let (report, text) = shown(&FakeDump { path: Some(path), ..FakeDump::segfault(os, ARM64) });
        assert_has(&report["missing"].to_string(), &[advice]);
        assert!(!text.contains(other), "{text}");
    }
}
