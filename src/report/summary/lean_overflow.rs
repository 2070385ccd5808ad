//! The overflows in which Lean's own code recurses, so that the user has no recursion to rewrite.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::lean::deepest_recursion;
use super::overflow;
use crate::report::{Frame, Kind, instantiates_metavariables};

/// No term that a person wrote is nested this deep.
const ENDLESS: u64 = 1000;
/// Code with fewer calls on the stack than this did not fill it.
const MANY_CALLS: u64 = 100;

pub(super) fn on_metavariables(crash: &Crash<'_>) -> bool {
    let start = deepest_recursion(crash.frames).filter(|&it| crash.frames[it].repeat >= ENDLESS);
    crash.is(Kind::StackOverflow)
        && start.is_some_and(|start| {
            let (cycle, callers) = crash.frames[start..].split_at(
                crash.frames[start..].iter().take_while(|frame| frame.repeat > 1).count(),
            );
            let caller = callers.iter().find(|frame| frame.function.is_some());
            cycle.iter().chain(caller).any(instantiates_metavariables)
        })
}

pub(super) fn cyclic_metavariable(crash: &Crash<'_>) -> Diagnosis {
    let advice = format!(
        "Find the tactic or elaborator that assigned it: `assign` does no occurs check, `isDefEq` does. \
         For a deep term only, {}.",
        overflow::larger_stack(crash)
    );
    let cause =
        "Likely a cyclic metavariable, whose value contains itself; or else a term this deep.";
    with_size(crash, cause, advice)
}

/// Without a phase, or without the names of the interpreted calls, the recursion may be the user's.
pub(super) fn in_leans_code(crash: &Crash<'_>) -> bool {
    let users = calls(crash, |frame| frame.own_code);
    crash.is(Kind::StackOverflow)
        && crash.fact("phase").is_some()
        && crash.is_in_runtime()
        && !crash.report.message.contains("'interpreter'")
        && users < MANY_CALLS
        && 10 * calls(crash, |frame| !frame.machinery) > calls(crash, |_| true)
}

pub(super) fn deep_input(crash: &Crash<'_>) -> Diagnosis {
    let recurses_in = |starts: &[&str]| {
        let is_in = |name: &str| starts.iter().any(|start| name.starts_with(start));
        calls(crash, |frame| frame.function.as_deref().is_some_and(is_in)) >= MANY_CALLS
    };
    let (cause, first_step) = if recurses_in(&["Lean.Meta.Simp."]) {
        (
            "`simp` went this deep: likely a lemma that rewrites its own result.",
            "Take that lemma out; with the default `maxRecDepth` a loop is only an error. If nothing loops,",
        )
    } else if recurses_in(&["Lean.Meta.whnf", "Lean.Meta.isExprDefEq"]) {
        (
            "Lean was unfolding definitions, as `decide` and `rfl` make it do.",
            "Prove this with lemmas or `native_decide`, or",
        )
    } else {
        (
            "The recursion is in Lean's own code: its input is nested this deep, or it has a bug.",
            "Split a long term or `do` block into several definitions, or",
        )
    };
    with_size(crash, cause, format!("{first_step} {}.", overflow::larger_stack(crash)))
}

fn calls(crash: &Crash<'_>, counts: impl Fn(&Frame) -> bool) -> u64 {
    let counted = crash.frames.iter().filter(|frame| counts(frame));
    counted.fold(0, |sum, frame| sum + frame.repeat.min(u32::MAX.into()))
}

fn with_size(crash: &Crash<'_>, cause: &str, advice: String) -> Diagnosis {
    let size = overflow::diagnose(crash).cause;
    advise(advice).because(size.map_or(cause.to_owned(), |size| format!("{cause} {size}")))
}
