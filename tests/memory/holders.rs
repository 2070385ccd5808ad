//! Who holds an Erlang node's memory.

use std::fs;

use harness::beam::{Beam, printed};
use harness::leaks::{self, FAST, LIMIT, Pace, WAYS};
use serde_json::Value;

use super::*;

/// How many `leaks:hold/0` prints.
const FIGURES: usize = 23;

fn holders(report: &Report) -> &[Value] {
    report.json["memory"]["holders"].as_array().expect(&report.summary)
}

/// Each figure that the VM printed is in the report, within a tenth.
#[track_caller]
fn assert_agrees(report: &Report, vm: &Outcome, count: usize) {
    let figures = printed(vm, "own ");
    assert_eq!(figures.len(), count, "{vm:?}");
    for figure in figures {
        let [kind, name, own] = figure.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{figure}")
        };
        let is_it =
            |it: &&Value| it["kind"] == kind && it["name"].as_str().unwrap().starts_with(name);
        let ours = match kind {
            "total" => &report.json["memory"]["totals"][name],
            _ => holders(report).iter().find(is_it).map_or(&Value::Null, |it| &it["bytes"]),
        };
        let (ours, own) = (ours.as_u64().unwrap_or(0), own.parse::<u64>().unwrap());
        // These two also have what the VM itself keeps there: its stacks, and its modules' literals.
        let vms_part = match name {
            "malloc" => 12 * MIB,
            "persistent" => 3 * MIB,
            _ => 0,
        };
        let is_near = (own - own / 10..=own + own / 10 + vms_part).contains(&ours);
        assert!(is_near, "{figure}, but we say {ours}\n{}", report.summary);
    }
}

#[test]
fn a_snapshot_agrees_with_the_vm_on_every_release() {
    for beam in Beam::all() {
        let run = beam.eval("crashy:ping(), leaks:hold(), crashy:on_dirty_io(snapshot)");
        let outcome = leaks::with_module(run).finish();
        let report = outcome.report();
        assert_agrees(&report, &outcome, FIGURES);
        let sizes: Vec<_> = holders(&report).iter().map(|it| it["bytes"].as_u64()).collect();
        assert!(sizes.iter().rev().is_sorted(), "{sizes:?}");
        for line in [
            "Holders (seen once, so their growth is not known)",
            "5,000 messages, in timer:sleep/1",
            "5,000 messages, in leaks:block/0",
            "many ETS tables named session",
            "owned by process keeper <0.",
            "the binaries of process appender",
        ] {
            assert!(report.summary.contains(line), "no {line:?} in {}", report.summary);
        }
        assert!(!report.json.to_string().contains("secret"), "{}", report.summary);
    }
}

#[test]
fn the_totals_of_an_empty_node_agree_too() {
    for beam in Beam::all() {
        let script = r#"crashy:ping(), io:format("~s ~b~n", [loaded, 0]), timer:sleep(100),
            Own = erlang:memory([total, processes, system, atom, code, ets]), crashy:on_dirty_io(snapshot),
            [io:format("own total ~s ~b~n", [Name, Bytes]) || {Name, Bytes} <- Own]"#;
        let outcome = beam.eval(script).finish();
        assert_agrees(&outcome.report(), &outcome, 6);
    }
}

#[test]
fn attach_reads_them_from_a_node_without_lastgasp() {
    for beam in Beam::all() {
        let script = r#"leaks:hold(), io:format("ready~n"), io:get_line("")"#;
        let mut run = leaks::with_module(beam.plain(script));
        run.command.stdin(Stdio::piped());
        let mut running = run.start();
        running.wait_for_output("ready");
        let dir = harness::tempdir().unwrap();
        lastgasp(dir.path(), &["attach", &running.child.id().to_string()]);
        proceed(&mut running);
        assert_agrees(&Report::all_in(dir.path())[0], &running.finish(), FIGURES);
    }
}

#[test]
fn a_crowd_is_counted_while_the_node_keeps_changing() {
    for beam in Beam::oldest_and_newest() {
        let script = "crashy:ping(), leaks:crowd(20000), leaks:churn(), \
            [crashy:on_dirty_io(snapshot) || _ <- lists:seq(1, 5)]";
        let outcome = leaks::with_module(beam.eval(script)).finish();
        assert_eq!(outcome.reports().len(), 5, "{outcome:?}");
        for report in outcome.reports() {
            let [crowd, next, ..] = holders(&report) else { panic!("{}", report.summary) };
            assert_eq!(crowd["name"], "leaks:init/1", "{}", report.summary);
            assert!(crowd["count"].as_u64().unwrap().abs_diff(20_000) < 50, "{}", report.summary);
            assert!(next["bytes"].as_u64() < Some(32 * MIB), "{}", report.summary);
        }
    }
}

#[test]
fn a_leak_is_told_from_hard_work_and_from_a_larger_cache() {
    let beams = Beam::oldest_and_newest();
    let ways =
        WAYS.into_iter().filter(|(way, _)| ["ets", "mailbox", "state", "malloc"].contains(way));
    for (way, beam) in ways.zip(beams.iter().cycle()) {
        let Some(cgroup) = lone_cgroup(LIMIT) else { return };
        let verdict = leaks::judge(beam, &cgroup, way, Pace { cache: 100, rate: FAST.rate / 2 });
        assert!(verdict.is_right && !verdict.blames_innocent, "{way:?}: {}", verdict.summary);
    }
}

#[test]
fn the_vms_failed_allocation_is_laid_to_the_holder() {
    let Some(beam) = Beam::system() else { return };
    let run = leaks::with_module(beam.eval("crashy:ping(), leaks:leak(off_heap, 0, 400)"));
    let run = run.args(["+MMscs", "192", "+MMsco", "true", "+Musac", "false"]);
    let report = run.env("ERL_CRASH_DUMP_SECONDS", "0").finish().report();
    let head = report.summary.split("\n\n").next().unwrap();
    assert_eq!(report.kind(), "out_of_memory");
    assert!(head.contains("Holder  the mailbox of process slow_consumer"), "{}", report.summary);
    assert!(head.contains("growth is not known") && !head.contains("honest"), "{}", report.summary);
}

#[test]
fn a_secret_in_a_name_is_blanked_and_without_allocators_the_rest_is_still_read() {
    let Some(beam) = Beam::system() else { return };
    let script = "crashy:ping(), Name = list_to_atom(os:getenv(\"API_TOKEN\")), register(Name, self()), \
        ets:insert(ets:new(Name, []), {1, lists:seq(1, 99999)}), crashy:on_dirty_io(snapshot)";
    let token = "kq7Zr2VxW9pLm4Tn";
    let outcome = beam.eval(script).args(["+Mea", "min"]).env("API_TOKEN", token).finish();
    let report = outcome.report();
    assert!(holders(&report).iter().any(|it| it["kind"] == "ets"), "{}", report.summary);
    assert!(report.missing().contains("allocators are turned off"), "{}", report.summary);
    let dump = String::from_utf8_lossy(&fs::read(report.dump()).unwrap()).into_owned();
    assert!([dump, report.json.to_string(), report.summary].iter().all(|it| !it.contains(token)));
}

#[test]
fn a_native_thread_that_keeps_nothing_is_not_blamed() {
    let Some(cgroup) = lone_cgroup(256) else { return };
    let report = pressure_report(&finish_in(&cgroup, glutton("take=120 churn leak=30")));
    let head = report.summary.split("\n\n").next().unwrap();
    assert!(!head.contains("work_and_keep_nothing"), "{head}");
    assert!(head.contains("gave most of them back") && head.contains("a heap profile"), "{head}");
}
