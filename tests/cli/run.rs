//! `lastgasp run`: what passes through it, and what it prints.

use std::io::Write;
use std::process::Stdio;
use std::sync::OnceLock;

use harness::{Running, beam};

use super::*;

/// A debug build of the command wants the plugin beside it. scripts/test-package tries a release build alone.
fn command() -> &'static Path {
    static PLACED: OnceLock<PathBuf> = OnceLock::new();
    PLACED.get_or_init(|| {
        let (dir, plugin) = (build::target_dir().join("run"), "liblastgasp_plugin.so");
        fs::remove_dir_all(&dir).ok();
        fs::create_dir_all(&dir).unwrap();
        fs::hard_link(LASTGASP, dir.join("lastgasp")).unwrap();
        fs::hard_link(build::fixture(plugin), dir.join(plugin)).unwrap();
        dir.join("lastgasp")
    })
}

const MODES: [&[&str]; 2] = [&[], &["--hang", " 1 H"]];

fn shell(options: &[&str], script: &str) -> Run {
    Run::new(command()).arg("run").args(options).args(["--", "sh", "-c", script])
}

fn send(signal: i32, to: i32) {
    // SAFETY: it takes no pointer, and `to` is a child of ours or its group.
    assert_eq!(unsafe { libc::kill(to, signal) }, 0);
}

fn state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

fn written_pid(running: &Running) -> String {
    let read = || fs::read_to_string(running.scratch().join("pid")).ok();
    running.wait_until("a pid", || read().filter(|pid| pid.ends_with('\n')))
}

#[test]
fn input_output_and_status_pass_through() {
    for mode in MODES {
        let mut run = shell(mode, "cat; echo trouble >&2; exit 42");
        run.command.stdin(Stdio::piped());
        let mut running = run.start();
        running.child.stdin.as_mut().unwrap().write_all(b"a\0b\r\n").unwrap();
        let outcome = running.finish();
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("a\0b\r\n", "trouble\n"));
        assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(42), 0));
        for signal in [libc::SIGKILL, libc::SIGPIPE, libc::SIGSEGV, 40] {
            let outcome = shell(mode, &format!("ulimit -c 0; kill -{signal} $$")).finish();
            assert_eq!((outcome.ending, outcome.dumped_core), (Ending::Signal(signal), false));
        }
    }
}

#[test]
fn the_command_inherits_our_signal_mask_and_what_we_ignore() {
    let signals = |wrapper: &[&str]| {
        let run = Run::new("env").args(["--ignore-signal=HUP,CHLD,PIPE", "--block-signal=USR2"]);
        succeed(run.args(wrapper).args(["env", "-i", "grep", "^Sig[BI]", "/proc/self/status"]))
            .stdout
    };
    assert_eq!(signals(&[command().to_str().unwrap(), "run"]), signals(&[]));
}

#[test]
fn signals_reach_the_command_which_decides_the_status() {
    for mode in MODES {
        let script =
            "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo $$ >pid; while :; do sleep .05; done";
        let running = shell(mode, script).start();
        written_pid(&running);
        send(libc::SIGUSR1, running.child.id() as i32);
        running.wait_for_output("usr1");
        send(libc::SIGTERM, running.child.id() as i32);
        assert_eq!(running.finish().ending, Ending::Exit(7));
    }
}

#[test]
fn a_sigkill_for_the_job_leaves_no_descendant() {
    for mode in MODES {
        let running = shell(mode, "sleep 100 & echo $! >pid; wait").start();
        let pid = written_pid(&running);
        send(libc::SIGKILL, -(running.child.id() as i32));
        running.wait_until("its end", || state(&pid).is_none().then_some(()));
    }
}

#[test]
fn a_terminal_is_read_and_its_keys_stop_resume_and_end_the_command() {
    for mode in ["", "--hang 1h"] {
        let mut run = Run::new("script").args(["-qec", "bash --norc -i", "/dev/null"]);
        run.command.stdin(Stdio::piped()).env("HISTFILE", "");
        let mut running = run.start();
        let mut keys = running.child.stdin.take().unwrap();
        let mut press = |text: &str| keys.write_all(text.as_bytes()).unwrap();
        let reader = "sh -c 'echo $$ >pid; while read line; do echo got-$line; done'";
        press(&format!("{} run {mode} -- {reader} | cat\n", command().display()));
        let pid = written_pid(&running);
        press("one\n");
        running.wait_for_output("got-one");
        press("\x1a");
        running.wait_for_output("Stopped");
        assert_eq!(state(&pid), Some('T'));
        press("fg\n");
        running.wait_until("its return", || (state(&pid) == Some('S')).then_some(()));
        press("two\n");
        running.wait_for_output("got-two");
        press("\x03");
        running.wait_until("its end", || state(&pid).is_none().then_some(()));
        press("echo status-${PIPESTATUS[0]}; exit\n");
        running.wait_for_output("status-130");
        running.finish();
    }
}

#[test]
fn a_crash_whose_output_is_swallowed_is_printed_and_anothers_is_not() {
    let Some(erl) = hosts::tool("erl") else { return };
    let nif = beam::foreign_nif();
    let erl_flags = beam::Beam::system().unwrap().eval("ok");
    let flags = erl_flags.command.get_envs().find(|(name, _)| *name == "ERL_AFLAGS").unwrap().1;
    let crash = format!(
        "{} -noshell -eval 'foreign:load(\"{nif}\", fine), foreign:crash()'",
        erl.display()
    );
    let script =
        format!("cd /; HOME=/; exec >/dev/null 2>&1; {crash}; LASTGASP_RUN=other {crash}; exit 3");
    let run = shell(&[], &script).env("ERL_AFLAGS", flags.unwrap()).env("LASTGASP_DIR", "reports");
    let outcome = run.finish();
    assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(3), 2));
    let ours = outcome.reports().remove(0);
    let head = ours.summary.split("\n\n").next().unwrap();
    let expected =
        format!("\nlastgasp: this run left 1 report\n\n{head}\n  Report  {}\n", ours.dir.display());
    assert_eq!(outcome.stderr, expected);
}

#[test]
fn timeout_gets_a_report_of_the_stuck_program_and_none_of_its_shell() {
    let script = "sh -c 'echo $$ >pid; exec sleep 100'; echo unreachable";
    let run = Run::new("timeout").arg("100").arg(command());
    let running = run.args(["run", "--hang", "1h", "--", "sh", "-c", script]).start();
    let pid = written_pid(&running);
    let is_asleep =
        || fs::read_to_string(format!("/proc/{}/wchan", pid.trim())).unwrap().contains("sleep");
    running.wait_until("its sleep", || is_asleep().then_some(()));
    send(libc::SIGALRM, running.child.id() as i32);
    let outcome = running.finish();
    assert_eq!((outcome.ending, &*outcome.stdout), (Ending::Exit(124), ""));
    let report = outcome.report();
    assert_eq!(report.json["process"]["id"].to_string(), pid.trim());
    assert_eq!(report.kind(), "hang");
    assert_has(&outcome.stderr, &["still running when the run got SIGTERM", "nanosleep"]);
    assert!(!outcome.stderr.contains("who sent it"), "{}", outcome.stderr);
}

#[test]
fn the_heads_are_printed_though_the_command_outlives_the_signal() {
    let script = "trap 'echo deaf' TERM; echo $$ >pid; while :; do read line; done";
    let mut run = shell(&["--hang", "1h"], script);
    run.command.stdin(Stdio::piped());
    let running = run.start();
    written_pid(&running);
    send(libc::SIGTERM, running.child.id() as i32);
    running.wait_for_output("deaf");
    send(libc::SIGKILL, running.child.id() as i32);
    assert_has(&running.finish().stderr, &["this run left 1 report", "got SIGTERM"]);
}

#[test]
fn a_program_built_with_asan_still_starts() {
    let run = shell(&[], "echo 'int main(){return 5;}' | cc -fsanitize=address -xc - && ./a.out");
    let outcome = run.finish();
    assert_eq!((outcome.ending, &*outcome.stderr), (Ending::Exit(5), ""));
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    let run = |arguments: &[&str]| Run::new(command()).arg("run").args(arguments);
    for (run, status, cause) in [
        (run(&["--", "no-such-program"]), 127, "no-such-program: command not found"),
        (run(&["--hang", "1h", "/etc/passwd"]), 126, "Permission denied"),
        (run(&["--hang", "soon", "echo"]), 2, "not a time"),
        (run(&[]), 2, "<COMMAND>"),
        (run(&["echo"]).env("LASTGASP_DEADLINE", "x"), 1, "LASTGASP_DEADLINE"),
        (run(&["echo"]).env("LASTGASP_DIR", "/etc/passwd"), 1, "/etc/passwd"),
    ] {
        let outcome = run.finish();
        assert_eq!((outcome.ending, &*outcome.stdout), (Ending::Exit(status), ""));
        assert_has(&outcome.stderr, &[cause]);
    }
}
