//! The VM's own deaths leave a report, and its own endings do not.

use std::fs;

use harness::beam::{Beam, erlang_frames, fact, foreign_nif, printed};
use harness::{Cgroup, Ending, Outcome, Run};
use libc::SIGABRT;

fn slogan(outcome: &Outcome) -> String {
    let dump = fs::read(outcome.scratch.path().join("erl_crash.dump")).unwrap();
    let dump = String::from_utf8_lossy(&dump);
    assert!(dump.ends_with("=end\n"));
    dump.lines().find_map(|line| line.strip_prefix("Slogan: ")).unwrap().to_owned()
}

#[test]
fn a_failed_assertion_gives_its_text_and_the_vms_frames() {
    for beam in Beam::oldest_and_newest() {
        let outcome = beam
            .eval(&format!("crashy:ping(), foreign:load({:?}, assert)", foreign_nif()))
            .finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Signal(SIGABRT), "abort"));
        let said = outcome.stderr.lines().next().unwrap().trim_end();
        assert!(
            said.contains("Assertion failed: !\"Invalid number of ErlNifResourceTypeInit"),
            "{said}"
        );
        assert!(report.message().ends_with(said), "{}", report.summary);
        report.assert_calls(&["erl_assert_error", "load", "erts_load_nif", "erl_eval:"]);
    }
}

#[test]
fn an_abort_through_erts_exit_gives_its_text() {
    for beam in Beam::oldest_and_newest() {
        let script = format!(
            "crashy:ping(), foreign:load({:?}, fine), foreign:misuse_a_thread()",
            foreign_nif()
        );
        let outcome = beam.eval(&script).finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Signal(SIGABRT), "abort"));
        let said = "enif_is_current_process_alive: called from non-scheduler thread";
        assert!(outcome.stderr.starts_with(said), "{}", outcome.stderr);
        assert!(report.message().ends_with(said), "{}", report.summary);
        report.assert_calls(&["erts_exit", "enif_is_current_process_alive", "ask_too_much"]);
        assert_eq!(fact(&report, "context"), Some("a NIF library's own thread"));
    }
}

#[test]
fn what_the_vm_printed_earlier_is_not_taken_for_a_nifs_last_words() {
    let Some(beam) = Beam::system() else { return };
    let script =
        "crashy:ping(), erlang:display_string(\"in passing\\n\"), crashy:die(abort, normal)";
    let outcome = beam.eval(script).finish();
    assert!(outcome.stderr.starts_with("in passing"));
    assert!(!outcome.report().message().contains("in passing"));
}

#[test]
fn erlang_code_that_prints_the_vms_words_causes_no_report() {
    let words = r#"binary_alloc: Cannot allocate 8 bytes of memory (of type \"binary\").~n"#;
    for beam in Beam::oldest_and_newest() {
        let outcome = beam
            .eval(&format!("crashy:ping(), io:format(standard_error, \"{words}\", [])"))
            .finish();
        assert!(outcome.stderr.starts_with("binary_alloc: Cannot allocate 8 bytes"), "{outcome:?}");
        assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(0), 0));
    }
}

#[test]
fn a_full_atom_table_names_the_process_that_filled_it() {
    let Some(beam) = Beam::otp(29) else { return };
    let fill = "crashy:ping(), [list_to_atom(integer_to_list(N)) || N <- lists:seq(1, 20000)]";
    let outcome = beam.eval(fill).args(["+t", "20000"]).env("ERL_CRASH_DUMP_SECONDS", "0").finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Ending::Exit(1), "abort"));
    assert_eq!(report.message(), "no more index entries in atom_tab (max=20000)");
    report.assert_calls(&["list_to_atom", "erl_eval:"]);
}

#[test]
fn a_failed_allocation_names_the_process_and_changes_nothing_else() {
    for beam in Beam::oldest_and_newest() {
        let hoard = || beam.eval("crashy:ping(), scenes:hoard(at_once)");
        let (with, without) = (hoard().finish(), hoard().env("LASTGASP_DISABLE", "1").finish());
        assert_eq!((with.ending, without.ending), (Ending::Exit(1), Ending::Exit(1)));
        assert_eq!(slogan(&with), slogan(&without));
        assert!(without.stderr.lines().all(|line| with.stderr.contains(line)), "{}", with.stderr);

        let report = with.report();
        assert_eq!(report.kind(), "out_of_memory");
        assert!(report.message().starts_with(&slogan(&with)), "{}", report.summary);
        let size = report.json["memory"]["failed_allocation"].as_u64().unwrap();
        assert!(size >= 1 << 50 && report.message().contains(&format!(" {size} bytes")));
        assert_eq!(fact(&report, "erlang_process"), Some(printed(&with, "pid ")[0]));
        assert_eq!(fact(&report, "registered_name"), Some("hoarder"));
        let calls: Vec<_> =
            report.functions().into_iter().filter(|name| name.starts_with("scenes:")).collect();
        match fact(&report, "flavor") {
            Some("jit") => assert_eq!(
                calls,
                ["scenes:take/2", "scenes:-hoard/1-fun-0-/1"],
                "{}",
                report.summary
            ),
            _ => assert!(
                erlang_frames(&report).is_empty() && report.missing().contains("Erlang callers")
            ),
        }
    }
}

#[test]
fn a_heap_that_cannot_grow_names_its_process() {
    for beam in Beam::oldest_and_newest() {
        let run = beam
            .eval("crashy:ping(), scenes:hoard(on_the_heap)")
            .env("ERL_CRASH_DUMP_SECONDS", "0");
        let outcome = run.args(["+MMscs", "96", "+MMsco", "true", "+Musac", "false"]).finish();
        let report = outcome.report();
        assert_eq!((outcome.ending, report.kind()), (Ending::Exit(1), "out_of_memory"));
        assert!(report.message().starts_with("eheap_alloc: Cannot"), "{}", report.summary);
        assert_eq!(fact(&report, "registered_name"), Some("hoarder"), "{}", report.summary);
    }
}

#[test]
fn heart_restarts_the_vm_as_before() {
    let Some(beam) = Beam::otp(29) else { return };
    let [with, without] = ["no", "yes"].map(|disabled| {
        let run = beam.eval("crashy:ping(), scenes:hoard(at_once)").arg("-heart");
        let run = run.env("HEART_COMMAND", "touch restarted").env("HEART_NO_KILL", "TRUE");
        let running = run.env("LASTGASP_DISABLE", disabled).start();
        running
            .wait_until("a restart", || running.scratch().join("restarted").exists().then_some(()));
        running.finish()
    });
    assert_eq!((with.ending, with.report().kind()), (without.ending, "out_of_memory"));
}

#[test]
fn an_ordinary_end_leaves_no_report() {
    let check = |outcome: Outcome, status| {
        assert_eq!(
            (outcome.ending, outcome.reports().len()),
            (Ending::Exit(status), 0),
            "{outcome:?}"
        );
    };
    let endings = [
        ("halt()", 0),
        ("halt(1)", 1),
        ("halt(1, [{flush, false}])", 1),
        ("halt(\"on purpose\")", 1),
        ("init:stop(), timer:sleep(infinity)", 0),
    ];
    for beam in Beam::oldest_and_newest() {
        let start = |ending: &str| {
            let run: Run = beam.eval(&format!("crashy:ping(), io:format(\"ready\"), {ending}"));
            run.env("ERL_CRASH_DUMP_SECONDS", "0").start()
        };
        // `init:stop` waits for a second, so they all run at once.
        let running = endings.map(|(ending, status)| (start(ending), status));
        let signalled = [libc::SIGTERM, libc::SIGINT].map(|signal| {
            let running = start("timer:sleep(infinity)");
            running.wait_for_output("ready");
            // SAFETY: the process is our child, and has not been reaped.
            unsafe { libc::kill(running.child.id() as i32, signal) };
            (running, 0)
        });
        running
            .into_iter()
            .chain(signalled)
            .for_each(|(running, status)| check(running.finish(), status));
    }
}

#[test]
fn memory_pressure_names_the_process_on_the_growing_thread() {
    for beam in Beam::oldest_and_newest() {
        let Some(cgroup) = Cgroup::new(400) else { return };
        let outcome = cgroup.confine(beam.eval("crashy:ping(), scenes:hoard(in_a_nif)")).finish();
        cgroup.wait_until_empty();
        let report = outcome.reports().pop().expect("a report");
        assert_eq!(
            (outcome.ending, report.kind()),
            (Ending::Signal(libc::SIGKILL), "memory_pressure")
        );
        assert_eq!(
            fact(&report, "erlang_process"),
            Some(printed(&outcome, "pid ")[0]),
            "{}",
            report.summary
        );
        report.assert_calls(&["crashy::ways::leak", "scenes:take/2"]);
    }
}
