//! What reporting an overflowed 1 GiB stack adds to the life of a process, beside libgcc's unwinder.

use std::time::Duration;

use harness::{Outcome, Run, build};

fn main() {
    let dir = harness::tempdir().expect("a scratch directory");
    let program = dir.path().join("overflow");
    build::compile("tests/support/fixtures/unwind/overflow.c", &program, &[]);
    let plugin = build::fixture("liblastgasp_plugin.so");
    let quickest = |run: &dyn Fn() -> Run| -> Outcome {
        (0..3).map(|_| run().finish()).min_by_key(|outcome| outcome.elapsed).expect("three runs")
    };

    println!("{:<10} {:>11} {:>10} {:>10}", "recursion", "frames", "lastgasp", "libgcc");
    for shape in ["simple", "mutual", "irregular"] {
        let run = || Run::new(&program).args([shape, "1024"]);
        let alone = quickest(&run).elapsed;
        let ours = quickest(&|| run().env("LD_PRELOAD", &plugin));
        let theirs = run().arg("libgcc").finish();
        let report = ours.report();
        report.assert_calls(&["way_in"]);
        assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);

        let added = |elapsed: Duration| elapsed.saturating_sub(alone).as_millis();
        let (frames, ours, theirs) =
            (theirs.stdout.trim(), added(ours.elapsed), added(theirs.elapsed));
        println!("{shape:<10} {frames:>11} {ours:>7} ms {theirs:>7} ms");
    }
}
