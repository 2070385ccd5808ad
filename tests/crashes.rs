//! The main job: each way to die leaves a report that says what happened and where.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use harness::Ending::{Exit, Signal};
use harness::victim::{executable, host, host_under};
use harness::{Report, build, hosts};
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

/// Step, signal, kind, part of the message, and frames from the innermost.
type Death = (&'static str, i32, &'static str, &'static str, &'static [&'static str]);

/// The signal for a page that is mapped without the right that was needed.
const PROTECTED: i32 = if cfg!(target_os = "macos") { SIGBUS } else { SIGSEGV };

const IN_RUST: &[Death] = &[
    (
        "null_write",
        SIGSEGV,
        "segfault",
        "write to 0x18, near null",
        &["store_cell", "update_table", "by_name"],
    ),
    (
        "wild_read",
        SIGSEGV,
        "segfault",
        "read from 0x123456789000, which is not mapped",
        &["read_at"],
    ),
    ("impossible_read", SIGSEGV, "segfault", "", &["read_at"]),
    (
        "call_null",
        SIGSEGV,
        "segfault",
        "jump to a bad address: execute at 0x0",
        &["call_at", "by_name"],
    ),
    ("call_data", PROTECTED, "segfault", "which is not code", &["call_at", "by_name"]),
    (
        "read_past_file",
        SIGBUS,
        "bus_error",
        "past the end of a mapped file: /",
        &["read_at", "read_past_file"],
    ),
    (
        "illegal_instruction",
        SIGILL,
        "illegal_instruction",
        "illegal instruction",
        &["illegal_instruction"],
    ),
    ("breakpoint", SIGTRAP, "trap", "breakpoint", &["breakpoint", "by_name"]),
    ("abort", SIGABRT, "abort", "aborted", &["give_up", "by_name"]),
    (
        "panic=out-of-range",
        SIGABRT,
        "panic",
        "out-of-range (at ",
        &["check_index", "cross_boundary", "by_name"],
    ),
    (
        "double_panic",
        SIGABRT,
        "panic",
        "while unwinding from: the first",
        &["check_index", "drop", "panic_twice"],
    ),
    ("caught_panic abort", SIGABRT, "abort", "aborted", &["give_up"]),
];

const IN_C: &[Death] = &[
    (
        "failed_assert",
        SIGABRT,
        "abort",
        "Assertion `strlen(argument) == 42' failed.",
        &["step_failed_assert", "main"],
    ),
    ("double_free", SIGABRT, "abort", "double free", &["step_double_free", "main"]),
    ("divide_by_zero", SIGFPE, "arithmetic", "", &["step_divide_by_zero"]),
    (
        "trap=getppid getppid",
        SIGSYS,
        "bad_syscall",
        "forbidden by a seccomp filter",
        &["step_getppid"],
    ),
    (
        "in_signal_handler=null_write",
        SIGSEGV,
        "segfault",
        "near null",
        &["store_cell", "take_inner", "step_in_signal_handler", "main"],
    ),
    (
        "load_plain plain_fault",
        SIGSEGV,
        "segfault",
        "write to 0x8",
        &["plain_fault", "victim_take", "main"],
    ),
];

/// Its `free` faults, and has no message.
const DOUBLE_FREE_IN_MUSL: &Death =
    &("double_free", SIGSEGV, "segfault", "", &["step_double_free", "main"]);

fn check(run: harness::Run, &(step, signal, kind, message, calls): &Death) {
    let outcome = run.finish();
    let report = outcome.report();
    assert_eq!((outcome.ending, report.kind()), (Signal(signal), kind), "{step}");
    assert!(report.message().contains(message), "{step}: {}", report.message());
    report.assert_calls(calls);
    let is_above_musl = hosts::is_musl() && report.frames()[0]["module"] == "libc.so";
    assert_eq!(report.frame(calls[0])["guess"], is_above_musl, "{step}");
    // There a guess can also be a frame that the caught panic left on the stack.
    if is_above_musl && step.starts_with("caught_panic") {
        return;
    }
    let first_lines: String = report.summary.lines().take(10).collect();
    assert!(
        first_lines.contains(message) && first_lines.contains(calls[0]),
        "{step}:\n{}",
        report.summary
    );
    assert!(
        outcome.stderr.contains(message) && outcome.stderr.contains(report.dir.to_str().unwrap()),
        "{}",
        outcome.stderr
    );
}

#[test]
fn each_death_in_an_executable_is_reported() {
    IN_RUST.iter().for_each(|death| check(executable(&format!("init {}", death.0)), death));
}

#[test]
fn each_death_in_a_library_is_reported() {
    let in_this_library = |death: &'static Death| match death.0 {
        "double_free" if hosts::is_musl() => DOUBLE_FREE_IN_MUSL,
        _ => death,
    };
    IN_RUST
        .iter()
        .chain(IN_C.iter().map(in_this_library))
        .for_each(|death| check(host(&format!("load init {}", death.0)), death));
}

#[test]
fn an_inlined_function_has_its_exact_line() {
    // The watcher's thread may be caught inside `clone`, which has no unwind table to walk it by.
    let outcome = host("load init null_write").env("LASTGASP_WATCH_MEMORY", "off").finish();
    let source = fs::read_to_string(build::root().join("tests/support/victim/src/deaths.rs"))
        .unwrap_or_default();
    let report = outcome.report();
    let top = &report.frames()[0];
    assert!(top["function"].as_str().unwrap().ends_with("store_cell"));
    assert_eq!((&top["inlined"], &top["module"]), (&true.into(), &"libvictim.so".into()));
    let line = include_str!("support/victim/src/deaths.rs")
        .lines()
        .position(|line| line.contains("The faulting line"));
    assert_eq!(top["line"], line.unwrap() + 1);
    assert_eq!(report.summary.contains("// The faulting line."), !source.is_empty());
    assert_eq!(report.json["written_by"], "exec");
    let is_stripped =
        |entry: &str| hosts::is_musl() && entry.starts_with("names and lines in libc.so");
    assert!(report.missing().lines().all(is_stripped), "{}", report.missing());
}

#[test]
fn overflow_is_caught_on_every_kind_of_thread() {
    let in_library = [
        "load init X",
        "old_thread load init on_old_thread=X",
        "load init new_thread=X",
        "load init tiny_thread=X",
        "load init on_thread=X",
    ];
    for (recursion, cycle) in
        [("overflow", ["descend"].as_slice()), ("mutual_overflow", &["ping", "pong"])]
    {
        let runs = in_library.iter().map(|steps| (host(&steps.replace('X', recursion)), SIGSEGV));
        // Rust's own handler gets its say, and aborts. With musl it knows no guard of the first thread.
        let on_first_thread = if hosts::is_musl() { SIGSEGV } else { SIGABRT };
        let in_executable = [("init X", on_first_thread), ("init on_thread=X", SIGABRT)]
            .map(|(steps, signal)| (executable(&steps.replace('X', recursion)), signal));
        for (run, signal) in runs.chain(in_executable) {
            let outcome = run.finish();
            let report = outcome.report();
            assert_eq!((outcome.ending, report.kind()), (Signal(signal), "stack_overflow"));
            assert_eq!(outcome.stderr.contains("has overflowed its stack"), signal == SIGABRT);
            let folded: Vec<_> = report
                .frames()
                .iter()
                .filter(|frame| frame["repeat"].as_u64() > Some(100))
                .collect();
            assert_eq!(folded.len(), cycle.len(), "{}", report.summary);
            cycle
                .iter()
                .for_each(|name| report.assert_calls(&[name, "enter_recursion", "by_name"]));
        }
    }
}

#[test]
fn overflow_is_caught_on_a_thread_of_a_library_loaded_later() {
    let outcome = host("load init load_plain plain_overflow").finish();
    assert_eq!((outcome.ending, outcome.report().kind()), (Signal(SIGSEGV), "stack_overflow"));
}

#[test]
fn a_caught_panic_leaves_nothing_and_reaches_the_earlier_hook() {
    let outcome = executable("panic_hook init init caught_panic").finish();
    assert_eq!(
        (outcome.ending, outcome.reports().len(), outcome.stderr.as_str()),
        (Exit(0), 0, "")
    );
    assert_eq!(outcome.stdout.matches("hook saw").count(), 1);
}

#[test]
fn every_thread_has_frames() {
    let outcome = host("idle_threads=5 load init null_write").finish();
    let report = outcome.report();
    let idle =
        report.threads().iter().filter(|thread| thread["frames"].to_string().contains("\"idle\""));
    assert_eq!((idle.count(), report.host_threads()), (5, 6));
    assert!(!(hosts::is_musl() && report.missing().contains("outer frames")), "{}", report.summary);
}

#[test]
fn annotations_keep_the_last_value_and_breadcrumbs_the_last_64() {
    let crumbs: String = (0..70).map(|index| format!("breadcrumb=step{index} ")).collect();
    let keys: String =
        (0..70).map(|index| format!("annotate=key{index}={} ", "é".repeat(200))).collect();
    let outcome =
        executable(&format!("annotate=tenant=old init annotate=tenant=acme {keys}{crumbs} abort"))
            .finish();
    let report = outcome.report();
    let (annotations, crumbs) =
        (&report.json["annotations"], report.json["breadcrumbs"].as_array().unwrap());
    assert_eq!(
        (&annotations["tenant"], &annotations["key0"]),
        (&"acme".into(), &"é".repeat(128).into())
    );
    assert_eq!(annotations.as_object().unwrap().len(), 64);
    assert!(report.missing().contains("some annotations"));
    assert_eq!(
        (crumbs.len(), &crumbs[0]["message"], &crumbs[63]["message"]),
        (64, &"step6".into(), &"step69".into())
    );
}

#[test]
fn a_snapshot_is_a_full_report_and_the_process_lives_on() {
    let outcome =
        host("idle_threads=2 load init snapshot=stuck? snapshot=again say=alive").finish();
    let reports = outcome.reports();
    assert_eq!((outcome.ending, reports.len(), outcome.stderr.as_str()), (Exit(0), 2, ""));
    assert_eq!(
        (reports[0].kind(), reports[0].message(), reports[0].host_threads()),
        ("snapshot", "stuck?", 3)
    );
    reports[0].assert_calls(&["victim_take", "main"]);
    assert!(
        outcome.stdout.contains(reports[1].dir.to_str().unwrap())
            && outcome.stdout.ends_with("alive\n")
    );
    assert!(executable("snapshot").finish().stdout.contains("init was not called"));
}

#[test]
fn the_signature_tells_bugs_apart_but_not_runs() {
    let signature = |steps| host(steps).finish().report().json["signature"].clone();
    assert_eq!(signature("load init null_write"), signature("load_plain load init null_write"));
    assert_ne!(signature("load init null_write"), signature("load init wild_read"));
}

#[test]
fn the_environment_redirects_or_disables() {
    let outcome = executable("init_in=elsewhere null_write").finish();
    assert!(outcome.reports().len() == 1 && !outcome.scratch.path().join("elsewhere").exists());
    for value in ["1", "TRUE", " Yes\r", "on"] {
        let outcome = executable("init null_write").env("LASTGASP_DISABLE", value).finish();
        assert!(
            outcome.ending == Signal(SIGSEGV)
                && !outcome.report_dir().exists()
                && outcome.stderr.is_empty()
        );
    }
    for (value, dir) in [("", "state/lastgasp"), ("~/my crashes/\r", "my crashes"), ("a/b", "a/b")]
    {
        let run = executable("init null_write").env("LASTGASP_DIR", value);
        let home = run.scratch().to_owned();
        let outcome = run.env("HOME", home).finish();
        assert_eq!(Report::all_in(&outcome.scratch.path().join(dir)).len(), 1, "{value}");
    }
}

#[test]
fn bad_settings_are_errors_that_name_the_cause() {
    let long = "x/".repeat(600);
    let cases = [
        ("LASTGASP_DIR", "stdout/reports", "stdout/reports: Not a directory"),
        ("LASTGASP_DIR", long.as_str(), "longer than 1000 bytes"),
        ("LASTGASP_DEADLINE", "soon", "LASTGASP_DEADLINE: \"soon\" is not a time"),
        ("LASTGASP_MAX_DUMP_SIZE", "1k", "LASTGASP_MAX_DUMP_SIZE: must be between"),
        ("LASTGASP_DISABLE", "maybe", "LASTGASP_DISABLE: \"maybe\""),
    ];
    for (name, value, complaint) in cases {
        let outcome = executable("init").env(name, value).finish();
        assert!(
            outcome.stdout.contains(complaint) && outcome.stderr.is_empty(),
            "{}",
            outcome.stdout
        );
    }
}

#[test]
fn directories_are_0700_and_files_0600_under_any_umask() {
    let outcome = host("close_umask load init null_write").finish();
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let dir = outcome.report().dir;
    assert_eq!([mode(&outcome.report_dir()), mode(&dir)], [0o700; 2]);
    let files: Vec<_> =
        fs::read_dir(dir).unwrap().map(|file| mode(&file.unwrap().path())).collect();
    assert_eq!(files, [0o600; 3]);
    assert_eq!(fs::read_dir(outcome.report_dir()).unwrap().count(), 1);
}

/// The function names of gdb's `bt`, without their paths.
fn gdb_frames(output: &str) -> Vec<&str> {
    let frames = output.lines().filter(|line| line.starts_with('#'));
    frames.map(|line| short(line.split(" (").next().unwrap().rsplit(' ').next().unwrap())).collect()
}

/// Without its path, and without the hash that gdb leaves on some Rust names.
fn short(function: &str) -> &str {
    function.rsplit("::").find(|part| !(part.len() == 17 && part.starts_with('h'))).unwrap()
}

#[test]
fn frames_and_lines_agree_with_gdb() {
    let Some(gdb) = hosts::tool("gdb") else { return };
    let wrapper =
        [gdb.to_str().unwrap(), "-q", "-nx", "-batch", "-ex", "run", "-ex", "bt", "--args"];
    for step in ["null_write", "illegal_instruction", "load_plain plain_fault"] {
        let steps = format!("load init {step}");
        let (theirs, outcome) =
            (host_under(&wrapper, &steps).finish().stdout, host(&steps).finish());
        let report = outcome.report();
        let ours: Vec<_> = report.functions().into_iter().map(short).collect();
        let up_to_main = ours.iter().position(|name| *name == "main").unwrap() + 1;
        assert_eq!(ours[..up_to_main], gdb_frames(&theirs), "{theirs}");
        for (frame, line) in
            report.frames().iter().zip(theirs.lines().filter(|line| line.starts_with('#')))
        {
            assert!(line.ends_with(&format!(":{}", frame["line"])), "{frame} against {line}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn without_exec_a_fork_writes_the_full_report() {
    let report = host("load init deny=execve null_write").finish().report();
    assert_eq!(report.json["written_by"], "fork", "{}", report.summary);
    report.frame("store_cell");
}

#[test]
fn other_readers_open_the_dump_of_either_stage() {
    let (Some(stackwalk), Some(lldb)) = (hosts::tool("minidump-stackwalk"), hosts::tool("lldb"))
    else {
        return;
    };
    for steps in ["idle_threads=2 load init null_write", "load init deny=clone null_write"] {
        let outcome = host(steps).finish();
        let report = outcome.report();
        let walked = build::succeed(Command::new(&stackwalk).arg("--json").arg(report.dump()));
        let walked: serde_json::Value = serde_json::from_str(&walked).unwrap();
        let number = |text: &serde_json::Value| {
            u64::from_str_radix(&text.as_str().unwrap()[2..], 16).unwrap()
        };
        let pc = number(&report.frames()[0]["address"]);
        assert_eq!(number(&walked["crash_info"]["address"]), 0x18);
        assert_eq!(walked["crashing_thread"]["thread_id"], report.crashed()["id"]);
        assert_eq!(number(&walked["crashing_thread"]["frames"][0]["offset"]), pc);
        assert_eq!(walked["crashing_thread"]["frames"][0]["module"], "libvictim.so");
        assert_eq!(walked["thread_count"], report.threads().len());

        let mut debugger = Command::new(&lldb);
        debugger.current_dir(outcome.scratch.path()).args([
            "-x",
            "-b",
            "-o",
            "thread list",
            "-o",
            "bt",
            "-c",
        ]);
        let listed = build::succeed(debugger.arg(report.dump()));
        let crashed = format!("tid = {}, {pc:#018x}", outcome.pid);
        assert!(
            listed.contains(&crashed)
                && listed.contains("SIGSEGV")
                && listed.contains("victim_take"),
            "{listed}"
        );
    }
}

#[test]
fn the_core_dump_is_the_one_there_would_have_been() {
    let Some(gdb) = hosts::tool("gdb") else { return };
    let read_core = |disable| {
        let outcome =
            host("allow_core load init null_write").env("LASTGASP_DISABLE", disable).finish();
        let files =
            fs::read_dir(outcome.scratch.path()).unwrap().map(|file| file.unwrap().file_name());
        // Where the system sends cores elsewhere, only the flag can be compared.
        let cores = files.filter(|name| name.to_string_lossy().starts_with("core")).map(|core| {
            let commands = [
                "-q",
                "-nx",
                "-batch",
                "-ex",
                "p $_siginfo.si_code",
                "-ex",
                "p $_siginfo._sifields._sigfault.si_addr",
                "-ex",
                "bt",
                "host",
            ];
            let seen = build::succeed(
                Command::new(&gdb).current_dir(outcome.scratch.path()).args(commands).arg(core),
            );
            let values = seen.lines().filter(|line| line.starts_with('$'));
            values.chain(gdb_frames(&seen)).collect::<Vec<_>>().join("\n")
        });
        (outcome.ending, outcome.dumped_core, cores.collect::<Vec<_>>())
    };
    assert_eq!(read_core("0"), read_core("1"));
}
