//! Correct code runs as it would without the checks.

use harness::beam::{Beam, nif_path};
use harness::{Ending, Outcome, Run, hosts};

use crate::bugs::{checked, compile, plugin, vm, with_nif, workshop};
use crate::{buggy_nif, honest_nif};

#[track_caller]
pub fn assert_clean(run: Run) -> Outcome {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}\n{}", outcome.stdout, outcome.stderr);
    assert!(outcome.reports().is_empty());
    outcome
}

fn honest(beam: &Beam) -> Run {
    with_nif(beam, honest_nif(), "heap_scenes:honest()")
}

#[test]
fn memory_may_cross_every_border() {
    for beam in Beam::oldest_and_newest() {
        for mode in ["off", "sample", "on"] {
            assert_clean(checked(honest(&beam), mode));
        }
    }
}

#[test]
fn another_allocator_may_replace_malloc() {
    let Some(beam) = Beam::system() else { return };
    for allocator in ["libjemalloc.so.2", "libmimalloc.so.2"].into_iter().filter_map(hosts::library)
    {
        let both = format!("{}:{}", allocator.display(), plugin().display());
        let under = |run| checked(run, "on").env("LD_PRELOAD", &both).env("ALLOCATOR_ABORTS", "1");
        assert_clean(under(honest(&beam)));
        let buggy = with_nif(&beam, buggy_nif(), "heap_scenes:steps([overflow])");
        crate::assert_error(&under(buggy).finish().report(), "8 bytes past");
    }
}

#[test]
fn blocks_and_pointers_to_free_may_be_older_than_init() {
    let flags = ["-fno-plt", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"];
    let without_plt = compile("honest.cpp", "honest_without_plt.so", &flags);
    for beam in Beam::oldest_and_newest() {
        for library in [honest_nif(), &without_plt] {
            let run =
                with_nif(&beam, library, "heap_scenes:step(start_late, 0), heap_scenes:honest()");
            assert_clean(run.env("PLUGIN", plugin()).env("LASTGASP_CHECK", "on"));
        }
    }
}

#[test]
fn a_resource_outlives_upgrades() {
    let copy = workshop().join("upgraded.so");
    std::fs::copy(honest_nif(), &copy).unwrap();
    for beam in Beam::oldest_and_newest() {
        let scene = format!("heap_scenes:upgrade(\"{}\")", nif_path(&copy));
        assert_clean(checked(with_nif(&beam, honest_nif(), &scene), "on"));
    }
}

#[test]
fn the_host_keeps_its_share_of_mappings() {
    let Some(beam) = Beam::system() else { return };
    let scene = "io:format(\"~p\", [heap_scenes:step(spare_mappings, 0)])";
    assert_eq!(assert_clean(checked(with_nif(&beam, honest_nif(), scene), "on")).stdout, "40000");
}

#[test]
fn otps_own_nifs_run_clean() {
    for beam in Beam::oldest_and_newest() {
        assert_clean(checked(vm(&beam, "heap_scenes:otp(), crashy:ping()"), "on"));
    }
}

#[test]
fn debians_nifs_run_clean() {
    let Some(beam) = Beam::system() else { return };
    if vm(&beam, "{module, _} = code:ensure_loaded(mqtree)").finish().ending != Ending::Exit(0) {
        return hosts::skip("Debian's NIFs are not installed").unwrap_or(());
    }
    assert_clean(checked(vm(&beam, "heap_scenes:packaged()"), "on"));
}

#[test]
fn an_exception_passes_the_wrappers_after_lastgasp_is_unloaded() {
    let guest = crate::bugs::compile("refused.cpp", "refused.so", &[]);
    let program = guest.with_extension("program");
    harness::build::compile("tests/support/fixtures/heap/refused.cpp", &program, &[]);
    for variable in ["LASTGASP_HEAP_PROFILE", "LASTGASP_CHECK"] {
        let run = Run::new(&program).arg(harness::build::fixture("liblastgasp_plugin.so"));
        let outcome = run.arg(&guest).env(variable, "on").finish();
        assert_eq!(outcome.ending, Ending::Exit(7), "{variable}: {}", outcome.stderr);
    }
}
