//! C++ exceptions that nothing catches.

use std::process::Command;

use harness::hosts;

use super::*;

fn assert_exceptions_are_read(library: &Path) {
    for (cause, expected) in [
        ("standard", "std::invalid_argument: rank 3 is not rank 2"),
        ("literal", "Literal: a literal"),
        ("mixed", "Mixed: second base"),
        ("computed", "Computed, whose what() could not be read"),
        ("int", "int"),
        ("text", "char const*: plain text"),
        ("rethrown", "std::out_of_range: thrown twice"),
    ] {
        let outcome = loading(library, cause).finish();
        assert_eq!(outcome.ending, Ending::Signal(libc::SIGABRT));
        let report = outcome.report();
        let expected = format!("uncaught C++ exception {expected}");
        assert_eq!(report.message(), expected, "{}", report.summary);
        assert_head_has(&report, &["Catch it"]);
    }
    let report = loading(library, "caught").finish().report();
    assert!(!report.message().contains("uncaught"), "{}", report.summary);
}

#[test]
fn under_libstdcxx() {
    library().into_iter().for_each(assert_exceptions_are_read);
}

#[test]
fn under_libcxx() {
    let (Some(clang), Some(headers)) = (hosts::tool("clang++"), headers()) else { return };
    let dir = harness::tempdir().unwrap();
    let library = dir.path().join("causes.so");
    let mut command = Command::new(clang);
    command.args(["-stdlib=libc++", "-O2", "-g", "-shared", "-fPIC", &headers]);
    // The VM has libstdc++, whose functions would take the place of a shared libc++'s.
    command.args(["-static-libstdc++", "-l:libc++abi.a", "-Wl,-Bsymbolic"]);
    build::succeed(command.arg(build::root().join(SOURCE)).arg("-o").arg(&library));
    assert_exceptions_are_read(&library);
}

#[test]
fn a_secret_in_the_text_is_blanked() {
    const SECRET: &str = "k7Qw2Zr9Xv4Lm8Tn3Bp6";
    let Some(library) = library() else { return };
    let report = loading(library, "secret").env("API_TOKEN", SECRET).finish().report();
    assert!(report.message().contains("bad key") && !report.summary.contains(SECRET));
}
