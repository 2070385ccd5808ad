//! A table of misuses, and what the report of each must say.

use harness::beam::{Beam, fact};
use harness::{Ending, Report, build};

use crate::{FIXTURES, checked, head, library, related};

/// What to run, with `T` a fresh list and `B` a fresh binary of a megabyte; how the message begins and what it
/// holds; the function whose marked line is blamed; and a related stack's role and function.
type Row = (&'static str, &'static str, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const TERMS: &[Row] = &[
    ("run(freed_in_tuple, 0)", "enif_make_tuple was", "that was freed (element 2)", "scene_freed_in_tuple", "freed free_it"),
    ("dirty(freed_returned, 0)", "the NIF returned", "that was freed", "", "freed free_it"),
    ("run(freed_copied, 0)", "enif_make_copy", "that was freed", "scene_freed_copied", "freed free_it"),
    ("run(freed_ninth, 0)", "enif_make_list was", "(element 9)", "scene_freed_ninth", ""),
    ("run(cleared_read, 0)", "enif_is_list", "that was cleared", "scene_cleared_read", "cleared clear_it"),
    ("run(sent_returned, 0)", "the NIF returned", "that was sent", "", "sent send_it"),
    ("dirty(foreign_in_array, T)", "enif_make_list_from_array", "from enif_alloc_env (element 3)", "scene_foreign_in_array", ""),
    ("run(foreign_in_map, 0)", "enif_make_map_put", "another environment", "scene_foreign_in_map", ""),
    ("run(foreign_scheduled, 0)", "enif_schedule_nif", "another environment", "scene_foreign_scheduled", ""),
    ("run(foreign_raised, 0)", "enif_raise_exception", "another environment", "scene_foreign_raised", ""),
    ("run(argument_sent, T)", "enif_send", "the call's own", "scene_argument_sent", ""),
    ("run(argument_in_own, T)", "enif_make_list_cell", "the call's own (the head)", "scene_argument_in_own", ""),
];

#[rustfmt::skip]
const KEPT: &[Row] = &[
    ("run(keep, T), guilty:run(kept_in_tuple, 0)", "enif_make_tuple", "kept from another call", "scene_kept_in_tuple", ""),
    ("run(keep, T), guilty:dirty(kept_read, 0)", "enif_is_list", "kept from another call", "scene_kept_read", ""),
    ("run(from_load, 0)", "the NIF returned", "kept from another call", "", ""),
    ("run(kept_over_yield, 0)", "the NIF returned", "kept from another call", "", ""),
    ("run(kept_for_thread, T), timer:sleep(60000)", "enif_make_copy", "kept from another call", "copy_kept", ""),
    ("run(exception_in_tuple, 0)", "enif_make_tuple", "an exception", "scene_exception_in_tuple", ""),
    ("run(nothing_returned, 0)", "the NIF returned", "no term", "", ""),
    ("run(pointer_as_term, 0)", "enif_make_tuple", "a word that is no term", "scene_pointer_as_term", ""),
    ("run(schedule_ignored, 0)", "the NIF returned", "after it called enif_schedule_nif", "", ""),
];

#[rustfmt::skip]
const ENVIRONMENTS: &[Row] = &[
    ("run(keep, 0), guilty:run(env_kept, 0)", "enif_make_string", "a call that has returned", "scene_env_kept", ""),
    ("run(env_of_load, 0)", "enif_make_double", "a call that has returned", "scene_env_of_load", ""),
    ("run(env_on_thread, 0)", "enif_make_string", "on another thread", "make_text", ""),
    ("run(env_sent, 0)", "enif_make_string", "sent, and not cleared", "scene_env_sent", "sent send_it"),
    ("run(env_freed_twice, 0)", "enif_free_env", "has been freed", "scene_env_freed_twice", "freed free_it"),
    ("run(call_env_freed, 0)", "enif_free_env", "not from enif_alloc_env", "scene_call_env_freed", ""),
    ("run(call_env_sent, 0)", "enif_send", "not from enif_alloc_env", "scene_call_env_sent", ""),
    ("run(private_data, 0)", "enif_priv_data", "needs a call's", "scene_private_data", ""),
    ("run(late_type, 0)", "enif_open_resource_type", "load or upgrade", "scene_late_type", ""),
];

#[rustfmt::skip]
const OBJECTS: &[Row] = &[
    ("run(released_twice, 0)", "enif_release_resource", "already released", "scene_released_twice", "released let_go"),
    ("run(keep_row, 0), garbage_collect(), timer:sleep(50), guilty:run(dead_kept, 0)", "enif_keep_resource", "last reference is gone", "scene_dead_kept", "allocated scene_keep_row"),
    ("run(dead_made, 0)", "enif_make_resource", "last reference is gone", "scene_dead_made", "released let_go"),
    ("dirty(inspected_written, B)", "while the NIF ran", "only inspected", "", "inspected scene_inspected_written"),
    ("run(iolist_written, T)", "while the NIF ran", "only inspected was changed (9 bytes)", "", "inspected look_at"),
    ("run(made_written, 0)", "while the NIF ran", "after enif_make_binary", "", "made scene_made_written"),
    ("run(binary_released_twice, 0)", "enif_make_binary", "no longer owns", "scene_binary_released_twice", "released drop"),
    ("run(beyond_binary, <<1, 2, 3>>)", "enif_make_sub_binary", "(2 bytes at 2, of 3)", "scene_beyond_binary", ""),
    ("run(beyond_binary, T)", "enif_make_sub_binary", "no binary", "scene_beyond_binary", ""),
];

pub(crate) fn script(call: &str) -> String {
    let values = "T = lists:seq(1, 9), B = binary:copy(<<1>>, 1 bsl 20)";
    format!(
        "guilty:load({}, 0), register(culprit, self()), {values}, guilty:{call}",
        library("guilty")
    )
}

#[track_caller]
fn assert_blames(report: &Report, function: &str) {
    let source = std::fs::read_to_string(build::root().join(FIXTURES).join("guilty.c")).unwrap();
    let line = report.frame(function)["line"].as_u64().unwrap();
    assert!(
        source.lines().nth(line as usize - 1).unwrap().ends_with("// here"),
        "{}",
        report.summary
    );
    assert!(head(report).contains(&format!("In      {function}")), "{}", report.summary);
}

fn judge(beam: &Beam, &(call, lead, problem, function, explained): &Row) {
    let outcome = checked(beam, &script(call)).finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGABRT), "{call} on {beam:?}");
    let report = outcome.report();
    let (message, summary) = (report.message(), &report.summary);
    assert_eq!(report.kind(), "nif_misuse", "{summary}");
    assert!(message.starts_with(lead) && message.contains(problem), "{call}: {summary}");
    assert!(!head(&report).contains("does not decide"), "{summary}");
    assert!(!report.missing().contains("checks of"), "{summary}");
    match function {
        "" => assert!(
            head(&report).contains("  NIF     ") && !head(&report).contains("  In  "),
            "{summary}"
        ),
        _ => assert_blames(&report, function),
    }
    if function.is_empty() || function.starts_with("scene_") {
        assert_eq!(fact(&report, "registered_name"), Some("culprit"), "{summary}");
        assert!(head(&report).contains("nif: guilty:"), "{summary}");
    }
    if let Some((role, function)) = explained.split_once(' ') {
        assert!(related(&report, role).contains(&function), "{summary}");
    }
}

fn judge_all(rows: &[Row]) {
    Beam::oldest_and_newest().iter().for_each(|beam| rows.iter().for_each(|row| judge(beam, row)));
}

#[test]
fn terms_of_other_environments() {
    judge_all(TERMS);
}

#[test]
fn terms_that_were_kept_or_are_none() {
    judge_all(KEPT);
}

#[test]
fn environments() {
    judge_all(ENVIRONMENTS);
}

#[test]
fn resources_and_binaries() {
    judge_all(OBJECTS);
}

#[test]
fn the_releases_in_between() {
    for beam in (26..=28).filter_map(Beam::otp) {
        [KEPT[0], OBJECTS[1]].iter().for_each(|row| judge(&beam, row));
    }
}

#[test]
fn other_crashes_are_reported_as_without_the_checks() {
    let in_load = format!("guilty:load({}, crash)", library("guilty"));
    for beam in Beam::oldest_and_newest() {
        for script in [script("run(null_write, 0)"), in_load.clone()] {
            let [on, off] = ["on", "off"].map(|mode| {
                let report = checked(&beam, &script).env("LASTGASP_CHECK", mode).finish().report();
                assert_blames(&report, "scene_null_write");
                let shown = report.frames().iter().filter(|frame| frame["machinery"] != true);
                let shown: Vec<_> = shown.map(|frame| frame["function"].clone()).collect();
                let facts = ["nif", "context"].map(|name| fact(&report, name).map(str::to_owned));
                (shown, facts, report.json["signature"].clone())
            });
            assert_eq!(on, off);
        }
    }
}

#[test]
fn a_sample_checks_no_calls() {
    let Some(beam) = Beam::system() else { return };
    let run = checked(&beam, &script("run(keep, 0), catch guilty:run(exception_in_tuple, 0)"));
    assert_eq!(run.env("LASTGASP_CHECK", "sample").finish().ending, Ending::Exit(0));
}
