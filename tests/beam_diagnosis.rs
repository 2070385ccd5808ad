//! The head names the true cause of a real crash of the VM, and its advice cures it.
#![cfg(backend = "linux")]

use std::path::Path;
use std::process::Command;

use harness::beam::{Beam, nif_path};
use harness::{Ending, Report, Run, build, hosts};

/// Builds misled.c and its module into `dir`.
fn build_nif(dir: &Path, flags: &[&str]) -> Option<()> {
    let headers = format!("-I{}", Beam::system()?.root().join("usr/include").display());
    let common = ["-shared", "-fPIC", "-fno-stack-clash-protection", &headers];
    let source = "tests/support/fixtures/beam/misled";
    build::compile(&format!("{source}.c"), &dir.join("misled.so"), &[&common, flags].concat());
    let module = build::root().join(format!("{source}.erl"));
    build::succeed(Command::new(hosts::tool("erlc")?).arg("-o").arg(dir).arg(module));
    Some(())
}

fn each_beam(test: impl Fn(&Beam, &Path)) {
    let dir = harness::tempdir().unwrap();
    let Some(()) = build_nif(dir.path(), &[]) else { return };
    Beam::oldest_and_newest().iter().for_each(|beam| test(beam, dir.path()));
}

fn eval(beam: &Beam, dir: &Path, script: &str) -> Run {
    let run = beam.eval(&format!("misled:load({:?}), {script}", nif_path(&dir.join("misled.so"))));
    run.arg("-pa").arg(dir).env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"))
}

fn head(report: &Report) -> &str {
    report.summary.split("\n\n").next().unwrap()
}

#[track_caller]
fn assert_head(report: &Report, texts: &[&str]) {
    for text in texts {
        assert!(head(report).contains(text), "no {text:?} in\n{}", report.summary);
    }
    assert!(head(report).lines().count() <= 10, "{}", report.summary);
}

#[test]
fn a_null_or_wild_call_is_the_nifs() {
    each_beam(|beam, dir| {
        for address in [0, 0x1234_5678] {
            let report =
                eval(beam, dir, &format!("misled:run({{call, {address}}})")).finish().report();
            assert_head(&report, &["In      dispatch", "From    misled:run/1", "function pointer"]);
            report.assert_calls(&["dispatch", "call", "misled:run/1", "erl_eval:"]);
        }
    });
}

#[test]
fn a_frame_that_jumps_the_guard_gets_the_flag_that_cures_it() {
    each_beam(|beam, dir| {
        for (nif, flag) in [("normal", "+sss"), ("dirty_cpu", "+sssdcpu"), ("dirty_io", "+sssdio")]
        {
            let run = |size| eval(beam, dir, &format!("misled:run({nif})")).args([flag, size]);
            let report = run("40").finish().report();
            assert_eq!(report.kind(), "stack_overflow", "{}", report.summary);
            let advice = format!("`erl {flag} 256`");
            assert_head(&report, &["The stack is 32", "workspace takes at least ", &advice]);
            assert_eq!(run("256").finish().ending, Ending::Exit(0));
        }
    });
}

#[test]
fn a_fault_in_the_vm_lists_the_nifs_that_are_not_otps() {
    each_beam(|beam, dir| {
        let ways = [
            ("collect", "garbage collector"),
            ("send", "copying a term"),
            ("use_after_free", "allocator"),
        ];
        for (way, part) in ways {
            let script =
                format!("{{module, _}} = code:ensure_loaded(asn1rt_nif), misled:run({way})");
            let report = eval(beam, dir, &script).finish().report();
            assert_head(
                &report,
                &[part, "damaged earlier", "not OTP's: misled.so.", "LASTGASP_CHECK=on"],
            );
            assert!(!head(&report).contains("In      misled:"), "{}", report.summary);
        }
    });
}

#[test]
fn the_advised_checks_find_the_damage() {
    each_beam(|beam, dir| {
        let run = eval(beam, dir, "misled:run(use_after_free)").env("LASTGASP_CHECK", "on");
        assert_head(&run.finish().report(), &["Memory error", "In      use_after_free"]);
    });
}

#[test]
fn asan_finds_the_damage_with_the_advised_flag() {
    let (Some(beam), dir) = (Beam::system(), harness::tempdir().unwrap()) else { return };
    build_nif(dir.path(), &["-fsanitize=address"]);
    let asan = build::succeed(Command::new("cc").arg("-print-file-name=libasan.so"));
    let run = eval(&beam, dir.path(), "misled:run(use_after_free)").env("LD_PRELOAD", asan.trim());
    let said = run.args(["+Mea", "min"]).finish().stderr;
    assert!(
        said.contains("AddressSanitizer: heap-") && said.contains("in use_after_free"),
        "{said}"
    );
}

#[test]
fn a_nif_overwritten_by_cp_is_the_cause_and_install_cures_it() {
    let (Some(beam), dir) = (Beam::system(), harness::tempdir().unwrap()) else { return };
    build_nif(dir.path(), &[]);
    let replace = |command| {
        let shell =
            format!("cd '{}'; cp misled.so new; {command} new misled.so", dir.path().display());
        eval(&beam, dir.path(), &format!("os:cmd({shell:?}), misled:run(normal)")).finish()
    };
    assert_eq!([replace("install").ending, replace("mv").ending], [Ending::Exit(0); 2]);
    let report = replace("cp").report();
    assert_head(&report, &["misled.so was overwritten while it was loaded", "`install`"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_build_for_another_cpu_is_cured_by_a_plain_one() {
    let (Some(beam), dir) = (Beam::system(), harness::tempdir().unwrap()) else { return };
    let run = |flags| {
        build_nif(dir.path(), flags);
        eval(&beam, dir.path(), "misled:run(fused)").finish()
    };
    assert_eq!(run(&[]).ending, Ending::Exit(0));
    let outcome = run(&["-march=bdver1"]);
    if outcome.ending == Ending::Exit(0) {
        return eprintln!("this CPU runs FMA4");
    }
    assert_head(&outcome.report(), &["needs FMA4", "lacks", "-march=native"]);
}

#[test]
fn one_absurd_allocation_is_not_a_leak() {
    each_beam(|beam, dir| {
        let run =
            eval(beam, dir, "binary:copy(<<0>>, 1 bsl 50)").env("ERL_CRASH_DUMP_SECONDS", "0");
        assert_head(&run.finish().report(), &["One request was for 1 PiB", "not a leak"]);
    });
}

#[test]
fn a_call_typed_into_iex_is_from_iex() {
    each_beam(|beam, dir| {
        let Some(iex) = beam.elixir("iex") else { return };
        let script = dir.join("typed.exs");
        let library = nif_path(&dir.join("misled.so"));
        std::fs::write(&script, format!(":misled.load(~c{library:?}); :misled.call(0)")).unwrap();
        let run = iex.arg("-pa").arg(dir).arg("--dot-iex").arg(&script);
        let run = run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"));
        assert_head(&run.finish().report(), &["In      dispatch", "From    code run by iex"]);
    });
}
