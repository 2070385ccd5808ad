//! A small lookalike stands in for the official builds of Lean, which use clang and libc++.

use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Run, build, hosts};

use crate::heads::assert_head;
use crate::{PLUGIN, call_count, own_calls};

fn lookalike(dir: &Path, flag: &str) -> Option<PathBuf> {
    let clang = hosts::tool("clang++")?;
    let (library, program) = (dir.join("libleanshared.so"), dir.join("lean"));
    let mut compile = Command::new(&clang);
    compile.args(["-stdlib=libc++", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", flag]);
    compile.args(["-static-libstdc++", "-l:libc++abi.a", "-Wl,-Bsymbolic", "-pthread"]);
    compile.arg(build::root().join("tests/support/fixtures/lean/lookalike.cpp"));
    build::succeed(compile.arg("-o").arg(&library));
    build::succeed(Command::new("cc").arg(library).arg("-o").arg(&program));
    Some(program)
}

fn is_read(flag: &str) {
    let dir = harness::tempdir().unwrap();
    let Some(lean) = lookalike(dir.path(), flag) else { return };
    for (ending, kind, row) in [
        ("null", "segfault", ("Inside", "Array.get! [Lean]")),
        ("panic", "abort", ("Cause", "INTERNAL PANIC: Nat.pow exponent is too big")),
        ("deep", "stack_overflow", ("Cycle", "ping -> pong")),
        ("cyclic", "stack_overflow", ("Likely", "cyclic metavariable")),
    ] {
        let run = Run::new(&lean).arg(ending).env("LD_PRELOAD", build::fixture(PLUGIN));
        let report = run.finish().report();
        assert_eq!(report.kind(), kind);
        assert_head(&report, &[row, ("phase", "tactic")]);
        // `inner` runs in an interpreter of its own.
        let calls = ["inner", "forM", "helper", "tactic"];
        assert!(own_calls(&report).ends_with(&calls), "{}", report.summary);
        assert_eq!(call_count(&report, "ping"), if ending == "deep" { 1000 } else { 0 });
        assert!(!report.missing().contains("Lean frames"), "{}", report.missing());
        for plumbing in ["lean::ir::", "std::__1::", "terminate", "__cxa_throw"] {
            assert!(!report.summary.contains(plumbing), "{}", report.summary);
        }
    }
}

#[test]
fn with_symbols_and_the_interpreters_methods_apart() {
    is_read("-DKEEP_METHODS");
}

#[test]
fn stripped_and_with_the_interpreters_methods_inlined() {
    is_read("-s");
}
