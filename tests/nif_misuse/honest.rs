//! Code that keeps the rules runs to its end.

use harness::beam::Beam;
use harness::{Ending, Run};

use crate::{checked, compile_module, library};

/// OTP 29 cannot load the oldest compiler's code for binaries, so each release compiles its own.
pub(crate) fn module_for(beam: &Beam) -> harness::TempDir {
    let dir = harness::tempdir().unwrap();
    compile_module(beam, "honest", dir.path());
    dir
}

#[track_caller]
pub(crate) fn assert_clean(run: Run) {
    let outcome = run.finish();
    let summaries: Vec<_> = outcome.reports().into_iter().map(|report| report.summary).collect();
    let said = format!("{}{}{}", outcome.stdout, outcome.stderr, summaries.concat());
    assert!(outcome.ending == Ending::Exit(0) && summaries.is_empty(), "{said}");
}

#[test]
fn what_the_manual_allows_and_otps_own_nifs() {
    let path = library("honest");
    let upgrade = format!("honest:upgrade({path}), code:purge(honest), honest:play()");
    let unload = "garbage_collect(), code:delete(honest), code:purge(honest), timer:sleep(50)";
    let script = format!("honest:load({path}), honest:play(), honest:otp(), {upgrade}, {unload}");
    for beam in Beam::all() {
        let dir = module_for(&beam);
        assert_clean(checked(&beam, &script).arg("-pa").arg(dir.path()));
    }
}
