//! The text under snapshot. `UPDATE_SNAPSHOTS=1 cargo test --lib summary` rewrites the files.

use std::path::Path;

use crate::process::{Address, Arch};
use crate::report::samples::{at, crash, erlang, native, unnamed};
use crate::report::*;

const NIF: &str = "libmy_nif.so";

#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    let path = harness::build::root().join(format!("src/report/summary/snapshots/{name}.txt"));
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    let expected = std::fs::read_to_string(&path).unwrap_or_default();
    assert!(text == expected, "{} differs. The text is now:\n{text}", path.display());
}

fn null_write() -> Report {
    let store = at(native("my_nif::store_cell", NIF), "src/lib.rs", 14);
    let write = "/rustc/59807616e1fa/library/core/src/ptr/mod.rs";
    let frames = vec![
        Frame { inlined: true, ..at(native("core::ptr::write", NIF), write, 1939) },
        Frame { inlined: true, source: Some("    cell.write(value);".into()), ..store },
        at(native("my_nif::merge", NIF), "src/lib.rs", 31),
        native("std::panicking::catch_unwind", NIF),
        native(
            "beam_jit_call_nif(process*, unsigned long (*)(enif_environment_t*, int), void*)",
            "beam.smp",
        ),
        Frame { line: None, file: None, ..erlang("Elixir.MyApp.Native:merge/2", 0) },
        erlang("Elixir.MyApp.Index:merge/2", 12),
        Frame { guess: true, ..unnamed("beam.smp", 0x5a0f3) },
        native("start_thread", "libc.so.6"),
    ];
    let mut report = crash(Kind::Segfault, "write to 0x18, near null", frames);
    let address = Some(Address(0x18));
    report.signal = Some(Signal { name: "SIGSEGV".into(), number: 11, code: 1, address });
    let crashed = &mut report.threads[0];
    crashed.facts = vec![Fact::new("erlang_process", "<0.80.0>"), Fact::new("scheduler", "normal")];
    let names = Arch::X86_64.register_names().iter();
    crashed.registers = names.zip(0..).map(|(&name, n)| (name.into(), Address(n << 8))).collect();
    report.threads.extend((0..9).map(|n| Thread {
        id: 4712 + n,
        name: Some(format!("worker_{n}")),
        frames: vec![native(if n < 8 { "futex_wait" } else { "poll" }, "libc.so.6")],
        ..Thread::default()
    }));
    report.annotations.insert("tenant".into(), "acme".into());
    let time = "2026-03-04T05:06:06.000100Z".into();
    report.breadcrumbs.push(Breadcrumb { time, message: "opening index".into() });
    report
        .hosts
        .push(HostFacts { name: "beam".into(), facts: vec![Fact::new("otp_release", "29")] });
    report.memory.resident =
        [("anonymous".into(), 40 << 20), ("file".into(), 9 << 20)].into_iter().collect();
    report.modules.push(Module {
        name: NIF.into(),
        path: format!("/app/priv/{NIF}"),
        base: Address(0x7f00_0000_0000),
        size: 4096,
        build_id: Some("0123456789abcdef0123456789abcdef01234567".into()),
    });
    report.versions.insert("lastgasp".into(), "0.1.0".into());
    report.missing.push("names in beam.smp: it has no symbol table".into());
    report
}

#[test]
fn a_null_write_in_a_nif() {
    assert_snapshot("null_write", &summary(&null_write()));
}

#[test]
fn what_standard_error_gets() {
    let dir = Path::new("/var/crash/20260304T050607.123456Z-4700");
    assert_snapshot("standard_error", &super::brief(&null_write(), Some(dir)));
}

#[test]
fn a_mutual_recursion_in_lean() {
    let lean = |name: &str, repeat| Frame {
        language: Language::Lean,
        function: Some(name.into()),
        own_code: name.starts_with("My."),
        repeat,
        ..Frame::default()
    };
    let interpreter = native("lean::ir::interpreter::call", "libleanshared.so");
    let interpreter = |repeat| Frame { machinery: true, repeat, ..interpreter.clone() };
    let frames = vec![
        native("lean_alloc_small", "libleanshared.so"),
        interpreter(43_210),
        lean("My.even", 43_210),
        interpreter(43_210),
        lean("My.odd", 43_210),
        interpreter(1),
        lean("My.Tactic.parity", 1),
        lean("Lean.Elab.Tactic.evalTactic", 1),
    ];
    assert_snapshot("overflow", &summary(&crash(Kind::StackOverflow, "the stack is full", frames)));
}

#[test]
fn a_panic_in_a_stripped_library() {
    let libc = |name| native(name, "libc.so.6");
    let frames =
        vec![unnamed("libc.so.6", 0x8aeec), libc("raise"), libc("abort"), unnamed(NIF, 0x4d2a)];
    let message = "assertion `left == right` failed\n  left: 1\n right: 2";
    assert_snapshot("stripped_panic", &summary(&crash(Kind::Panic, message, frames)));
}

#[test]
fn memory_pressure_with_a_heap_profile() {
    let grow =
        || vec![native("memset", "libc.so.6"), at(native("my_nif::grow", NIF), "src/lib.rs", 7)];
    let mut report = crash(Kind::MemoryPressure, "the process is about to be killed", grow());
    let sample =
        |n: u64| MemorySample { milliseconds_before: (20 - n) * 150, bytes: (n * 12) << 20 };
    let holder = |n: u64| HeapStack {
        bytes: (200 << 20) / (n * n),
        allocations: n,
        frames: grow(),
        ..HeapStack::default()
    };
    let start = Address(0x7f00_0000_0000);
    report.memory = MemoryFacts {
        limit: Some(MemoryLimit {
            name: "cgroup /app".into(),
            bytes: 256 << 20,
            used: Some(240 << 20),
        }),
        largest_mappings: vec![LargeMapping {
            start,
            size: 1 << 30,
            resident: Some(1 << 27),
            name: None,
        }],
        growth: (1..=20).map(sample).collect(),
        heap: (1..=7).map(holder).collect(),
        ..MemoryFacts::default()
    };
    finish(&mut report);
    assert_snapshot("memory_pressure", &summary(&report));
}

#[test]
fn the_head_fits_in_ten_lines_and_a_long_stack_keeps_both_ends() {
    let mut frames = vec![native("memcpy", "libc.so.6")];
    frames.extend((0..500).map(|n| Frame { repeat: 2, ..native(&format!("step_{n}"), NIF) }));
    frames.push(erlang("app:main/0", 3));
    let mut report = crash(Kind::StackOverflow, &"long\n".repeat(500), frames);
    report.threads[0].facts = vec![Fact::new("fact", "a\nb"); 9];
    let text = summary(&report);
    let head: Vec<_> = text.lines().take_while(|line| !line.is_empty()).collect();
    assert!(head.len() == 10 && head[8].starts_with("  Try"), "{head:#?}");
    assert!(
        ["| step_0 ", "| step_499 ", "(382 frames not shown)"].iter().all(|s| text.contains(s))
    );
}
