//! A Rustler NIF under the plugin, with lastgasp linked in, and both.

use harness::beam::{Beam, fact, nif_path};
use harness::{Run, build};

use crate::guilty::script;
use crate::honest::{assert_clean, module_for};
use crate::{bare, checked, library, related};

/// Loads it and does honest work, which leaves a resource in `Counter`.
fn prelude(wants_init: bool) -> String {
    let path = nif_path(&build::fixture("libchecked_nif.so"));
    let work = "{Pair, Counter} = checked:honest([self()]), receive Pair -> ok end";
    format!("checked:load({path:?}, {wants_init}), {work}")
}

#[test]
fn however_lastgasp_comes_in() {
    type Start = fn(&Beam, &str) -> Run;
    for beam in Beam::oldest_and_newest() {
        for (start, wants_init) in [(checked as Start, false), (bare, true), (checked, true)] {
            let run = |call| start(&beam, &format!("{}, checked:{call}", prelude(wants_init)));
            let report = run("freed()").finish().report();
            assert!(report.message().contains("that was freed (element 2)"), "{}", report.summary);
            assert_eq!(fact(&report, "nif"), Some("checked:freed/0"));
            assert!(related(&report, "freed").concat().contains("freed"), "{}", report.summary);
            assert!(!report.missing().contains("checks of the"), "{}", report.summary);
            let report = run("released(Counter)").finish().report();
            assert!(report.message().contains("already released"), "{}", report.summary);
        }
    }
}

#[test]
fn a_library_loaded_before_init_is_not_blamed_and_is_said_to_be_unchecked() {
    for beam in Beam::oldest_and_newest() {
        let (module, early) =
            (module_for(&beam), format!("honest:load({}), crypto:info_lib()", library("honest")));
        let run = |rest: &str| {
            bare(&beam, &format!("{early}, {}, {rest}", prelude(true)))
                .arg("-pa")
                .arg(module.path())
        };
        assert_clean(run("honest:play(), honest:otp()"));
        let report = run(&script("run(freed_copied, 0)")).finish().report();
        assert_eq!(report.kind(), "nif_misuse", "{}", report.summary);
        assert!(report.missing().contains("loaded before the checks began"), "{}", report.summary);
    }
}
