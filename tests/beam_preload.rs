//! `LD_PRELOAD` of the plugin covers a VM that loads no NIF of ours, however it is started.

use std::fs;
use std::path::Path;

use harness::beam::{Beam, fact, foreign_nif};
use harness::{Ending, Run, build};

fn preloaded(run: Run) -> Run {
    run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so"))
}

#[track_caller]
fn assert_reports_the_foreign_nif(run: Run, caller: &str) {
    let outcome = preloaded(run).finish();
    let report = outcome.report();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV));
    assert!(report.frame("foreign_crash")["file"].as_str().unwrap().ends_with("foreign.c"));
    assert_eq!(fact(&report, "nif"), Some("foreign:crash/0"));
    report.assert_calls(&["foreign_crash", caller]);
}

#[test]
fn through_erl() {
    for beam in Beam::oldest_and_newest() {
        let script = format!("foreign:load({:?}, fine), foreign:crash()", foreign_nif());
        assert_reports_the_foreign_nif(beam.eval(&script), "erl_eval:");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_signal_that_the_vm_ignores_through_its_own_sigaction_is_reported() {
    for beam in Beam::oldest_and_newest() {
        let script = format!("foreign:load({:?}, fine), foreign:divide()", foreign_nif());
        let outcome = preloaded(beam.eval(&script)).finish();
        assert_eq!(outcome.ending, Ending::Signal(libc::SIGFPE));
        assert_eq!(outcome.report().kind(), "arithmetic");
    }
}

#[test]
fn a_death_of_the_vm_before_any_nif_loads_is_reported() {
    for beam in Beam::oldest_and_newest() {
        let outcome = preloaded(beam.eval("scenes:hoard(at_once)")).finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Exit(1), "out_of_memory"));
        assert_eq!(fact(&report, "nif_library"), None);
    }
}

#[test]
fn the_programs_that_inherit_the_variable_work_as_before() {
    let helpers = "io:format(\"~p\", [{os:cmd(\"echo port | cat\"), inet_gethost_native:gethostbyname(\"localhost\")}])";
    for beam in Beam::oldest_and_newest() {
        let (with, without) = (preloaded(beam.eval(helpers)).finish(), beam.eval(helpers).finish());
        assert!(
            with.stdout.starts_with("{\"port\\n\",") && with.stdout.contains("hostent"),
            "{with:?}"
        );
        assert_eq!(
            (with.ending, &with.stdout, &with.stderr),
            (without.ending, &without.stdout, &without.stderr)
        );
        assert!(with.reports().is_empty());
    }
}

#[test]
fn through_mix_and_a_releases_start_script() {
    let Some(beam) = Beam::otp(29) else { return };
    let (project, fixtures) =
        (harness::tempdir().unwrap(), build::root().join("tests/support/fixtures/beam"));
    for (file, dir) in [("mix.exs", ""), ("shop.ex", "lib"), ("foreign.erl", "src")] {
        fs::create_dir_all(project.path().join(dir)).unwrap();
        fs::copy(fixtures.join(file), project.path().join(dir).join(file)).unwrap();
    }
    let inside = |mut run: Run, dir: &Path| {
        run.command.current_dir(dir);
        run.env("FOREIGN_LIBRARY", foreign_nif()).env("MIX_HOME", project.path())
    };
    let mix = |task| Some(inside(beam.elixir("mix")?, project.path()).arg(task));
    let (Some(release), Some(run)) = (mix("release"), mix("run")) else { return };

    let built = preloaded(release).finish();
    assert_eq!((built.ending, built.reports().len()), (Ending::Exit(0), 0), "{built:?}");
    assert_reports_the_foreign_nif(run, "Elixir.Shop:start/2");
    let start = Run::new(project.path().join("_build/dev/rel/shop/bin/shop")).arg("start");
    let start = inside(start, project.path()).env("RELEASE_DISTRIBUTION", "none");
    assert_reports_the_foreign_nif(start, "Elixir.Shop:start/2");
}
