//! A NIF can be unloaded, rebuilt at the same path, and loaded again.

use harness::Ending::Signal;
use harness::beam::{Beam, printed};
use harness::{build, hosts};

#[test]
fn a_rebuilt_nif_runs_and_crashes_as_itself_a_hundred_times_over() {
    if hosts::is_musl() {
        return;
    }
    let dir = harness::tempdir().unwrap();
    for (name, flags) in [("1.so", "--cfg=original"), ("2.so", "--cfg=rebuilt")] {
        let flags = [flags, "--crate-type=cdylib", "-g", "-Cdebug-assertions=off"];
        build::link_rust(
            "tests/support/fixtures/reloaded.rs",
            "lastgasp",
            &dir.path().join(name),
            &flags,
        );
    }
    let source = include_str!("../support/fixtures/reloaded.rs");
    let line = 1 + source.lines().position(|line| line.contains("The rebuilt line")).unwrap();
    // `file:copy` writes in place, unless the file is deleted first, as Rustler does.
    for (beam, remove) in
        Beam::oldest_and_newest().into_iter().zip(["ok", "file:delete(\"reloaded.so\")"])
    {
        let script = format!(
            r#"Count = fun(Dir) -> {{ok, Names}} = file:list_dir(Dir), length(Names) end,
            [begin
                code:delete(reloaded), code:purge(reloaded), timer:sleep(if N < 3 -> 100; true -> 2 end),
                {remove}, Version = 2 - N rem 2,
                {{ok, _}} = file:copy(io_lib:format("{}/~b.so", [Version]), "reloaded.so"),
                ok = reloaded:load(), Version = reloaded:version(),
                io:format("holds ~b ~b~n", [Count("/proc/self/task"), Count("/proc/self/fd")])
            end || N <- lists:seq(1, 100)],
            reloaded:crash()"#,
            dir.path().display()
        );
        let outcome = beam.eval(&script).finish();
        assert_eq!(outcome.ending, Signal(libc::SIGSEGV), "{outcome:?}");
        let holds = printed(&outcome, "holds ");
        assert!(holds.len() > 90 && holds.iter().all(|it| *it == holds[0]), "{outcome:?}");
        let [snapshot, crash] = &outcome.reports()[..] else { panic!("{outcome:?}") };
        for report in [snapshot, crash] {
            assert_eq!(report.json["written_by"], "exec", "{}", report.summary);
            assert_eq!(report.json["annotations"], serde_json::json!({ "build": "second" }));
            report.assert_calls(&["reloaded::crash", "init:do_boot/3"]);
            assert!(report.summary.contains("nif: reloaded:crash/0"), "{}", report.summary);
        }
        assert_eq!(crash.frame("reloaded::crash")["line"], line, "{}", crash.summary);
    }
}
