//! Reports name the Erlang process and its stack just as the VM itself does.

use std::fs;
use std::process::Command;

use harness::beam::{Beam, erlang_frames, fact, nif_path, printed};
use harness::{Ending, Outcome, Report, Run, build};

const SCHEDULERS: [(&str, &str); 3] =
    [("on_normal", "normal"), ("on_dirty_cpu", "dirty CPU"), ("on_dirty_io", "dirty IO")];

/// The report of a run that printed `current_stacktrace` and then called the NIF.
#[track_caller]
fn compared(outcome: &Outcome, nif: &str, scheduler: &str) -> Report {
    let (report, expected) = (outcome.report(), printed(outcome, "frame "));
    assert!(expected.len() >= 4, "{outcome:?}");
    assert_eq!(erlang_frames(&report), expected, "{}", report.summary);
    assert_eq!(fact(&report, "nif"), Some(&*format!("crashy:{nif}/1")));
    assert_eq!(fact(&report, "scheduler"), Some(scheduler));
    assert!(!report.missing().contains("Erlang"), "{}", report.missing());

    // The NIF's frames, then Erlang's, then the scheduler's, and none of them a guess.
    let is_erlang = |frame: &serde_json::Value| frame["language"] == "erlang";
    let parts: Vec<_> = report.frames().chunk_by(|a, b| is_erlang(a) == is_erlang(b)).collect();
    let [inner, _, outer] = parts[..] else { panic!("{}", report.summary) };
    assert_eq!(inner[0]["module"], "libcrashy.so");
    assert_eq!(outer[0]["module"], "beam.smp");
    assert!(
        outer.iter().all(|frame| frame["module"] != "libcrashy.so" || frame["machinery"] == true)
    );
    assert_eq!(outer.last().unwrap()["module"], "libc.so.6", "{}", report.summary);
    assert!(report.frames().iter().all(|frame| frame["guess"] == false), "{}", report.summary);
    report
}

fn compare_on_each_scheduler(beam: &Beam) -> Vec<Report> {
    let compare = |(nif, scheduler)| {
        let outcome = beam.eval(&format!("scenes:compared({nif}, null_write)")).finish();
        assert_eq!(outcome.ending, Ending::Signal(libc::SIGSEGV));
        let report = compared(&outcome, nif, scheduler);
        assert_eq!(fact(&report, "erlang_process"), Some(printed(&outcome, "pid ")[0]));
        assert_eq!(fact(&report, "registered_name"), Some("the_caller"));
        assert_eq!(fact(&report, "initial_call"), Some("proc_lib:init_p/3"));
        assert!(fact(&report, "started_as").unwrap().starts_with("scenes:-compared/2-fun-"));
        assert_eq!(fact(&report, "node"), Some("nonode@nohost"));
        assert_eq!(fact(&report, "arguments"), None);
        report
    };
    SCHEDULERS.map(compare).into()
}

#[test]
fn frames_equal_current_stacktrace_on_every_release_and_scheduler() {
    for beam in Beam::all() {
        let normal = &compare_on_each_scheduler(&beam)[0];
        let marked = normal.frames().iter().any(|frame| frame["note"] == "JIT code");
        assert_eq!(marked, fact(normal, "flavor") == Some("jit"));
    }
}

#[test]
fn frames_equal_current_stacktrace_from_elixir() {
    let script = build::root().join("tests/support/fixtures/beam/compared.exs");
    for beam in Beam::oldest_and_newest() {
        for (nif, scheduler) in SCHEDULERS {
            let Some(elixir) = beam.elixir("elixir") else { continue };
            let report = compared(&elixir.arg(&script).arg(nif).finish(), nif, scheduler);
            report.frame("Elixir.MyApp.Compared:");
            assert!(report.summary.contains("in MyApp.Compared.run/1"), "{}", report.summary);
        }
    }
}

#[test]
fn a_gen_server_is_named_as_elixir_names_it() {
    let Some(elixir) = Beam::otp(29).and_then(|beam| beam.elixir("elixir")) else { return };
    let report = elixir.arg(build::root().join("examples/nif/demo.exs")).finish().report();
    assert_eq!(fact(&report, "registered_name"), Some("Elixir.MyApp.Index"));
    assert_eq!(fact(&report, "started_as"), Some("Elixir.MyApp.Index:init/1"));
    assert!(report.summary.contains("MyApp.Index.merge/2"), "{}", report.summary);
    assert!(!report.summary.contains("Elixir.MyApp"), "{}", report.summary);
}

#[test]
fn a_vm_without_any_symbol_gives_the_same_frames() {
    let Some(beam) = Beam::otp(29) else { return };
    let dir = harness::tempdir().unwrap();
    let stripped = dir.path().join("stripped");
    build::succeed(Command::new("strip").arg(beam.emulator()).arg("-o").arg(&stripped));
    compare_on_each_scheduler(&beam.with_emulator(&fs::read(stripped).unwrap(), dir.path()));
}

#[test]
fn flags_that_change_the_stack_or_the_pids_change_no_frame() {
    for beam in Beam::oldest_and_newest() {
        compared(&beam.eval("scenes:traced()").finish(), "on_normal", "normal");
        let flagged = |flags| {
            beam.eval("scenes:compared(on_normal, null_write)").env("ERL_ZFLAGS", flags).finish()
        };
        let outcome = flagged("+P 1048576");
        let report = compared(&outcome, "on_normal", "normal");
        assert_eq!(fact(&report, "erlang_process"), Some(printed(&outcome, "pid ")[0]));
        if fact(&report, "otp") == Some("29") {
            compared(&flagged("+JPperf fp"), "on_normal", "normal");
        }
    }
}

#[test]
fn the_frames_need_no_ptrace() {
    let (Some(beam), Some(strace)) = (Beam::otp(29), harness::hosts::tool("strace")) else {
        return;
    };
    // A process has one tracer at most.
    let inner = beam.eval("scenes:compared(on_dirty_io, null_write)");
    let mut traced =
        Run::new(strace).args(["-f", "--seccomp-bpf", "-e", "trace=none", "-o", "trace"]);
    let settings = inner.command.get_envs().filter(|(name, _)| *name != "LASTGASP_DIR");
    traced.command.envs(settings.filter_map(|(name, value)| Some((name, value?))));
    let outcome = traced.arg(inner.command.get_program()).args(inner.command.get_args()).finish();
    let report = compared(&outcome, "on_dirty_io", "dirty IO");
    assert!(report.missing().contains("ptrace"), "{}", report.missing());
}

#[test]
fn a_recursion_is_folded_and_both_ends_of_a_huge_stack_are_kept() {
    for beam in Beam::oldest_and_newest() {
        let report = beam.eval("scenes:deep(1000)").finish().report();
        assert_eq!(erlang_frames(&report).len(), 4, "{}", report.summary);
        assert_eq!(report.frame("scenes:across/1")["repeat"], 1000);

        let report = beam.eval("scenes:deep(2000000)").finish().report();
        report.assert_calls(&["store_cell", "scenes:down/1", "scenes:-deep/1-fun-0-/1"]);
        assert!(report.summary.contains("words of the stack are left out"), "{}", report.summary);
    }
}

#[test]
fn a_jit_address_is_resolved_to_its_erlang_function() {
    let Some(beam) = Beam::otp(29) else { return };
    // The spinning process is in shared code or the scheduler now and then, so look several times.
    let outcome = beam.eval("scenes:busy(8)").finish();
    let reports = outcome.reports();
    let threads = reports.iter().flat_map(Report::threads);
    let mut spinning = threads.filter(|thread| thread["frames"][0]["function"] == "scenes:spin/1");
    let thread = spinning.next().unwrap_or_else(|| panic!("{}", reports[0].summary));
    assert_eq!(thread["frames"].as_array().unwrap().len(), 1, "{thread}");
}

#[test]
fn a_crash_outside_a_nif_call_says_where_it_was() {
    for beam in Beam::oldest_and_newest() {
        let report =
            beam.eval("crashy:ping()").env("CRASHY_IN_LOAD", "null_write").finish().report();
        assert_eq!(fact(&report, "context"), Some("a NIF library's load or upgrade callback"));
        report.assert_calls(&["store_cell", "crashy::load", "code_server:"]);

        for (place, context) in
            [("destructor", "a resource destructor"), ("own_thread", "own thread")]
        {
            let report = beam.eval(&format!("crashy:die(null_write, {place})")).finish().report();
            assert!(
                fact(&report, "context").unwrap_or_default().ends_with(context),
                "{}",
                report.summary
            );
            assert_eq!((fact(&report, "nif"), erlang_frames(&report)), (None, vec![]));
        }
    }
}

#[test]
fn the_vm_its_node_and_its_nif_libraries_are_named() {
    for beam in Beam::oldest_and_newest() {
        let versions = "[scenes:say(\"is ~s~n\", [Text]) || Text <- \
            [erlang:system_info(otp_release), erlang:system_info(version), atom_to_list(node())]]";
        let run = beam.eval(&format!("{versions}, crashy:die(null_write, normal)"));
        let offline = ["-start_epmd", "false", "-dist_listen", "false", "-setcookie", "none"];
        let outcome = run.args(["-sname", "named@localhost"]).args(offline).finish();
        let report = outcome.report();
        let facts = ["otp", "erts", "node"].map(|name| fact(&report, name).unwrap());
        assert_eq!(printed(&outcome, "is "), facts);
        assert_eq!(facts[2], "named@localhost");
        assert!(fact(&report, "nif_library").unwrap().ends_with("/libcrashy.so"));
    }
}

#[test]
fn arguments_are_shown_only_on_request() {
    let library = nif_path(&build::fixture("libsecond_nif.so"));
    let large = "binary:copy(<<\"x\">>, 100)";
    let term = format!(
        "{{hush, [-1, 2.5 | self()], <<\"hunter\", $2>>, binary:part({large}, 1, 70), #{{}}}}"
    );
    for beam in Beam::all() {
        let script =
            format!("second:load({library:?}), scenes:say(\"~p\", [self()]), second:crash({term})");
        let outcome = beam.eval(&script).env("LASTGASP_KEEP_NIF_ARGUMENTS", "1").finish();
        let (pid, part) = (&outcome.stdout, "x".repeat(64));
        let expected = format!(
            "[{{hush, [-1, 2.5 | {pid}], <<\"hunter2\">>, <<\"{part}\"... 70 bytes>>, #{{...}}}}]"
        );
        assert_eq!(fact(&outcome.report(), "arguments"), Some(&*expected));
    }
}

#[test]
fn an_unknown_release_gives_the_native_report_and_says_why() {
    let Some(beam) = Beam::system() else { return };
    let mut emulator = fs::read(beam.emulator()).unwrap();
    let banner = emulator.windows(10).position(|text| text == b"%s [erts-1").unwrap();
    emulator[banner - 2..banner].copy_from_slice(b"99");
    let dir = harness::tempdir().unwrap();
    let future = beam.with_emulator(&emulator, dir.path());
    let report = future.eval("crashy:die(null_write, normal)").finish().report();
    report.frame("store_cell");
    assert_eq!((fact(&report, "nif"), erlang_frames(&report)), (None, vec![]));
    assert!(report.missing().contains("this is OTP 99"), "{}", report.missing());
}

#[test]
#[cfg(feature = "cli")]
fn the_dump_alone_gives_the_same_frames() {
    let Some(beam) = Beam::otp(29) else { return };
    let outcome = beam.eval("scenes:compared(on_normal, null_write)").finish();
    let (mut report, elsewhere) = (outcome.report(), harness::tempdir().unwrap());
    let (frames, dump) = (erlang_frames(&report), elsewhere.path().join("moved.dmp"));
    fs::copy(report.dump(), &dump).unwrap();
    let mut show = Command::new(env!("CARGO_BIN_EXE_lastgasp"));
    report.json =
        serde_json::from_str(&build::succeed(show.args(["show", "--json"]).arg(dump))).unwrap();
    assert_eq!(erlang_frames(&report), frames);
    assert_eq!(fact(&report, "registered_name"), Some("the_caller"));
}
