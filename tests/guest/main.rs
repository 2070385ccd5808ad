//! The rules of a guest (docs/contributing/guest.md), one file for each. `tests/differential.rs` holds
//! the stand-ins to theirs.
#![cfg(target_os = "linux")]

mod changing;
mod handlers;
mod looking;
mod reloading;
mod sharing;
mod twice;
mod unwinders;

use harness::Outcome;
use harness::victim::host;

/// Runs with and without lastgasp, checks that both end alike, and returns the run with it.
#[track_caller]
fn ends_as_without_us(steps: &str) -> Outcome {
    let (with, without) = (host(steps).finish(), host(steps).env("LASTGASP_DISABLE", "1").finish());
    assert_eq!(with.ending, without.ending, "{steps}\n{}\n{}", with.stdout, with.stderr);
    assert_ne!(with.ending, harness::Ending::Exit(99), "{steps}: {}", with.stderr);
    with
}

#[track_caller]
fn assert_unnoticed(outcome: &Outcome) {
    let is_quiet = !outcome.stdout.contains("noticed") && !outcome.stdout.contains("failed");
    assert!(is_quiet && outcome.stdout.contains("the work ended"), "{outcome:?}");
}
