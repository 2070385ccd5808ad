//! A C program's stuck threads, as a snapshot and a kill from outside show them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use harness::{Ending, Report, Run, Running, build, hosts};

use crate::{PLUGIN, assert_head, holders, nth_report, signal};

fn program() -> &'static PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let program = build::target_dir().join("stuck_threads");
        let (headers, plugin) = (build::root().join("plugin/include"), build::fixture(PLUGIN));
        let flags = ["-I", headers.to_str().unwrap(), plugin.to_str().unwrap()];
        build::compile("tests/support/fixtures/hangs/threads.c", &program, &flags);
        program
    })
}

fn start(mutexes: &str, ways: &str) -> Running {
    start_program(program(), mutexes, ways)
}

/// Returns once each thread spins, or sleeps for good.
fn start_program(program: &Path, mutexes: &str, ways: &str) -> Running {
    let run = Run::new(program).arg(mutexes).args(ways.split(' '));
    let running = run.env("LASTGASP_SNAPSHOT_SIGNAL", "usr1").start();
    running.wait_for_output("started");
    let sleepers = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", running.child.id())).unwrap().flatten();
        let files = |task: fs::DirEntry| {
            ["comm", "syscall", "schedstat"]
                .map(|name| fs::read_to_string(task.path().join(name)).unwrap_or_default())
        };
        let hosts = tasks.map(files).filter(|[name, ..]| !name.starts_with("lastgasp-"));
        let (busy, asleep): (Vec<_>, Vec<_>) = hosts.partition(|[_, call, _]| call == "running\n");
        (busy.len() == ways.matches("spin").count()).then_some(asleep)
    };
    running.wait_until("the threads settle", || {
        let before = sleepers()?;
        std::thread::sleep(Duration::from_millis(20));
        (sleepers()? == before).then_some(())
    });
    running
}

/// Judges a snapshot by signal, one that the idle main thread asks for, and a death by SIGABRT.
fn each_report(mutexes: &str, ways: &str, judge: impl Fn(&Report)) {
    let running = start(mutexes, ways);
    signal(&running, libc::SIGUSR1);
    let by_signal = nth_report(&running, 0);
    signal(&running, libc::SIGUSR2);
    let asked = nth_report(&running, 1);
    assert_eq!(asked.crashed()["id"], running.child.id());
    let killed = start(mutexes, ways);
    signal(&killed, libc::SIGABRT);
    let outcome = killed.finish();
    assert_eq!(outcome.ending, Ending::Signal(libc::SIGABRT));
    let killed = outcome.report();
    for report in [&by_signal, &killed] {
        let stuck = &report.json["stuck"]["chain"][0]["thread"];
        assert!(stuck.is_null() || *stuck == report.crashed()["id"], "{}", report.summary);
    }
    [by_signal, asked, killed].iter().for_each(judge);
}

/// musl's plain mutex records no owner.
fn owned() -> &'static str {
    if hosts::is_musl() { "robust" } else { "plain" }
}

#[test]
fn a_deadlock_is_stated_as_its_cycle_and_not_the_busy_thread() {
    for mutexes in [owned(), "robust"] {
        each_report(mutexes, "spin debit credit", |report| {
            let sides = ["deadlock of 2 threads", "debit at ways.h:", "credit at ways.h:"];
            assert_head(report, &sides, &["spin", "Stuck?"]);
            assert!(["debit", "credit"].iter().all(|side| holders(report).contains(side)));
        });
    }
    each_report(owned(), "rock paper scissors", |report| {
        assert_head(report, &["deadlock of 3 threads", "rock", "paper", "scissors"], &[]);
    });
    each_report(owned(), "spin lock_twice", |report| {
        assert_head(report, &["with itself", "lock_twice", "which it holds itself"], &["spin"]);
    });
}

#[test]
fn owners_are_followed_to_the_end() {
    each_report(owned(), "spin hold_and_read queue_up queue_up queue_up", |report| {
        let expected =
            ["queue_up", "held by thread", "waits to read from a pipe", "as does 1 more"];
        assert_head(report, &expected, &["deadlock", "spin"]);
        assert!(holders(report).contains(&"hold_and_read"), "{}", report.summary);
    });
    if hosts::is_musl() {
        return;
    }
    each_report("plain", "spin hold_and_leave queue_up", |report| {
        assert_head(report, &["queue_up", "has exited"], &["deadlock", "Stuck?"]);
    });
    each_report("plain", "hold_and_join", |report| {
        assert_head(report, &["deadlock of 2 threads", "waits to join", "queue_up"], &[]);
    });
    for waiter in ["read_table", "rewrite_table"] {
        each_report("plain", &format!("write_table {waiter}"), |report| {
            assert_head(report, &[waiter, "read-write lock", "held by", "in a sleep"], &[]);
            assert!(holders(report).contains(&"write_table"), "{}", report.summary);
        });
    }
    each_report("plain", "upgrade_table", |report| {
        assert_head(report, &["upgrade_table", "holders are not recorded"], &["deadlock"]);
    });
}

#[test]
fn an_idle_thread_is_not_blamed() {
    each_report("plain", "await_news doze spin", |report| {
        assert_head(report, &["Stuck?", "in spin at", "it spins"], &["await_news", "doze"]);
    });
    each_report("plain", "await_news read_socket", |report| {
        assert_head(report, &["Stuck?", "waits to read from a socket"], &["await_news"]);
    });
    each_report("plain", "await_news doze", |report| {
        assert_head(report, &["no thread looks stuck"], &[]);
    });
}

#[test]
#[cfg(feature = "cli")]
fn the_dump_alone_gives_the_same() {
    let running = start(owned(), "spin debit credit");
    signal(&running, libc::SIGUSR1);
    let report = nth_report(&running, 0);
    let dump = running.scratch().join("alone.dmp");
    fs::copy(report.dump(), &dump).unwrap();
    let show = || Run::new(env!("CARGO_BIN_EXE_lastgasp")).arg("show").arg(&dump);
    // The command may add the lines of the C library, which the rows after these show.
    let stuck_rows = crate::head(&report).split("\n  In ").next().unwrap();
    assert!(show().finish().stdout.starts_with(stuck_rows));
    let shown: serde_json::Value = show().arg("--json").finish().stdout.parse().unwrap();
    assert_eq!(shown["stuck"], report.json["stuck"]);
    assert_eq!(shown["related"].as_array().map(Vec::len), Some(2));
}

#[test]
fn the_limit_starts_no_thread_in_a_program_that_is_neither_host() {
    let run = Run::new(program()).arg("plain").env("LASTGASP_WATCH_MEMORY", "off");
    let running = run.env("LASTGASP_HANG", "1s").start();
    running.wait_for_output("started");
    assert_eq!(fs::read_dir(format!("/proc/{}/task", running.child.id())).unwrap().count(), 1);
}

#[test]
#[cfg(feature = "cli")]
fn attach_follows_the_owners_that_musl_records_and_invents_no_other() {
    let Some(compiler) = hosts::tool("musl-gcc") else { return };
    let program = build::target_dir().join("stuck_threads_musl");
    let mut compiler = std::process::Command::new(compiler);
    compiler.current_dir(build::root()).args(["-O2", "-g", "-DWITHOUT_LASTGASP", "-o"]);
    build::succeed(compiler.arg(&program).arg("tests/support/fixtures/hangs/threads.c"));
    for (mutexes, present, absent) in
        [("robust", "deadlock of 2", "no owner"), ("plain", "records no owner", "deadlock")]
    {
        let running = start_program(&program, mutexes, "spin debit credit");
        let attach = Run::new(env!("CARGO_BIN_EXE_lastgasp")).arg("attach");
        let report = attach.arg(running.child.id().to_string()).finish().report();
        assert_head(&report, &[present, "debit", "credit"], &[absent, "spin"]);
    }
}
