//! Nothing of ours depends on the process's `_Unwind_*` functions.

use std::process::Command;

use harness::Ending::Exit;
use harness::{Run, build, hosts};

#[test]
fn a_failed_proof_keeps_its_status_beside_half_of_another_unwinder() {
    let Some(lean) = hosts::installed("lean", "lean").filter(|_| !hosts::is_musl()) else { return };
    let mut llvm = std::fs::read_dir("/usr/lib")
        .unwrap()
        .flatten()
        .map(|it| it.path().join("lib/libunwind.a"));
    let Some(archive) = llvm
        .find(|path| path.exists())
        .or_else(|| hosts::skip("LLVM's libunwind is not installed"))
    else {
        return;
    };
    // Lean's official build exports these and not `_Unwind_Backtrace`.
    let exported = "DeleteException ForcedUnwind GetGR GetIP GetLanguageSpecificData GetRegionStart \
        RaiseException Resume SetGR SetIP";
    let exported: String = exported.split(' ').map(|name| format!("_Unwind_{name};")).collect();
    let run = Run::new(lean)
        .arg(format!("--plugin={}", build::fixture("liblastgasp_plugin.so").display()));
    std::fs::write(run.scratch().join("exports"), format!("{{ global: {exported} local: *; }};"))
        .unwrap();
    std::fs::write(run.scratch().join("A.lean"), "theorem t : 1 = 2 := rfl").unwrap();
    let mut link = Command::new("cc");
    link.args(["-shared", "-o", "libhalf.so", "-Wl,--version-script=exports,--whole-archive"])
        .arg(archive);
    build::succeed(link.arg("-Wl,--no-whole-archive").current_dir(run.scratch()));
    let outcome = run.arg("A.lean").env("LD_PRELOAD", "./libhalf.so").finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Exit(1), 0), "{outcome:?}");
}

#[test]
fn no_code_of_ours_names_the_unwinder() {
    let mut search = Command::new("grep");
    search.args(["-rlE", r"backtrace::(trace|Backtrace)|fn _Unwind_", "src", "plugin/src"]);
    let found = search.current_dir(build::root()).output().unwrap();
    assert_eq!((found.status.code(), String::from_utf8_lossy(&found.stdout)), (Some(1), "".into()));
}
