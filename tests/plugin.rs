//! liblastgasp_plugin.so as a C library and under `LD_PRELOAD`. Its use by Lean is in tests/lean.

use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Run, build};

fn plugin() -> PathBuf {
    build::fixture("liblastgasp_plugin.so")
}

fn compile_user(dir: &Path, compiler: &str, language: &[&str]) -> PathBuf {
    let (program, root) = (dir.join("user"), build::root());
    let mut command = Command::new(compiler);
    command
        .args(["-g", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I"])
        .arg(root.join("plugin/include"));
    command
        .args(language)
        .arg(root.join("tests/support/fixtures/plugin_user.c"))
        .args(["-x", "none"]);
    build::succeed(command.arg(plugin()).arg("-o").arg(&program));
    program
}

#[test]
fn c_and_cpp_use_the_header() {
    for (compiler, language) in [("cc", &["-std=c99"][..]), ("c++", &["-x", "c++"])] {
        let dir = harness::tempdir().unwrap();
        let run = Run::new(compile_user(dir.path(), compiler, language));
        let reports = run.scratch().join("reports");
        let outcome = run.arg(reports).env("LASTGASP_DIR", "").finish();
        assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV));
        let [snapshot, _, crash] = &outcome.reports()[..] else { panic!("not three reports") };
        let path = snapshot.dir.to_str().unwrap();
        assert_eq!(outcome.stdout, format!("{path}\n{}\n", &path[..3]));
        assert!(snapshot.message().contains("stuck?"));
        crash.assert_calls(&["store", "main"]);
        assert_eq!(crash.json["annotations"]["tenant"], "caf\u{fffd}");
        assert_eq!(crash.json["breadcrumbs"][0]["message"], "opening index");
    }
}

#[test]
fn c_hears_once_of_each_earlier_report() {
    let dir = harness::tempdir().unwrap();
    let (user, reports) = (compile_user(dir.path(), "cc", &[]), dir.path().join("reports"));
    let run = || Run::new(&user).arg(&reports).env("LASTGASP_DIR", "");
    run().finish();
    let told = run().arg("unseen").finish();
    assert_eq!(told.ending, Ending::Exit(3));
    let crash = harness::Report::all_in(&reports).pop().unwrap();
    let [signature, time, message] =
        ["signature", "time", "message"].map(|field| crash.json[field].as_str().unwrap());
    let path = crash.dir.display();
    let expected =
        format!("unseen segfault 1 0 {path} {signature} {time} {message} Segmentation fault");
    assert_eq!(told.stdout.lines().last(), Some(&*expected));
    assert!(told.stdout.starts_with("unseen snapshot 0 0 "), "{}", told.stdout);
    assert_eq!(run().arg("unseen").finish().ending, Ending::Exit(0));
}

#[test]
fn it_starts_by_itself_only_when_preloaded_and_a_bad_setting_is_named() {
    let dir = harness::tempdir().unwrap();
    let user = compile_user(dir.path(), "cc", &[]);
    assert!(Run::new(&user).finish().reports().is_empty());
    let preloaded =
        || Run::new(&user).env("LD_PRELOAD", format!("libm.so.6:{}", plugin().display()));
    preloaded().finish().report().assert_calls(&["store", "main"]);

    let outcome = preloaded().env("LASTGASP_DEADLINE", "soon").finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV));
    assert!(outcome.stderr.contains("LASTGASP_DEADLINE"), "{}", outcome.stderr);
    let outcome = Run::new(&user).arg("reports").env("LASTGASP_DEADLINE", "soon").finish();
    assert_eq!(outcome.ending, Ending::Exit(3));
    assert!(outcome.stdout.contains("LASTGASP_DEADLINE"));
}

#[test]
fn programs_that_inherit_the_variable_run_as_they_would_without_it() {
    // The shell reads its own status itself, since it blocks every signal while it starts a child.
    let script = "ls /proc/$$/fd; grep -E 'Threads|SigBlk|SigIgn' /proc/self/status
        while read -r l; do case $l in Threads*|SigBlk*|SigIgn*) echo $l; esac; done </proc/$$/status
        exec 3>kept; echo three >&3; cat kept; false; echo $?; kill -SEGV $$";
    let shell = || Run::new("sh").args(["-c", script]);
    let (plain, preloaded) = (shell().finish(), shell().env("LD_PRELOAD", plugin()).finish());
    assert!(plain.stdout.contains("three"));
    assert_eq!((&preloaded.stdout, &preloaded.stderr), (&plain.stdout, &plain.stderr));
    assert_eq!(preloaded.ending, plain.ending);
    assert!(preloaded.reports().is_empty());
}
